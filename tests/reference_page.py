"""Makes docs/reference.md from the public names' signatures and docstrings."""

import ast
import inspect
import re
import textwrap
from itertools import pairwise

import audoformer
import audoformer_kernels
from audoformer.jobs.both_stages import RunSummary
from audoformer.jobs.monitor import Drift
from audoformer.reports.checking import Check
from audoformer.runs.predictions import Prediction
from audoformer.runs.results import Summary
from audoformer.runs.scores import Scores
from audoformer.training.methods.base import Step

HEAD = """# Python reference

Made from the docstrings by `python -m tests.test_docs`. A function's `**settings` are those of the
[settings table](usage.md#settings). Names that are not on this page may change in any release. An argument
that several functions share is described once.
"""
HANDED_OUT = (Summary, RunSummary, Scores, Prediction, Check, Drift, Step)
WIDTH = 110


def reference_page():
    parts = [HEAD]
    for package in (audoformer, audoformer_kernels):
        parts.append(f"## {package.__name__}\n")
        public = sorted((getattr(package, name) for name in package.__all__), key=inspect.isclass)
        parts += map(entry, public)
    parts += ["## What you are handed\n", *map(entry, HANDED_OUT)]
    return without_repeats("\n".join(parts))


def without_repeats(page):
    """An argument that means the same in several functions is described at the first."""
    seen = set()
    repeated = re.compile(r"- `(\w+)`: .*\n")
    return repeated.sub(lambda line: "" if line[0] in seen else seen.add(line[0]) or line[0], page)


def entry(public):
    # The source, not `inspect.signature`, whose text differs between versions of Python and torch.
    node = parsed(public)
    assert ast.get_docstring(node), f"{node.name} is public, so it needs a docstring"
    if isinstance(node, ast.FunctionDef):
        return f"### {node.name}\n\n{code(signature(node.name, node))}\n{prose(node)}\n"
    own = [parsed(base) for base in public.__mro__ if base.__module__.startswith("audoformer")]
    constructors = [f for base in own for f in base.body if getattr(f, "name", "") == "__init__"]
    call = code(signature(node.name, constructors[0])) + "\n" if constructors else ""
    call = re.sub(r"(?<==)[A-Z_]{2,}\b", lambda name: repr(getattr(inspect.getmodule(public), name[0])), call)
    text, found = (
        f"### {node.name}\n\n{call}{prose(node)}\n",
        [each for base in own for each in members(base)],
    )
    bullets = "".join(f"- `{shown}`: {said}\n" for shown, said in found if said)
    names = ", ".join(f"`{shown}`" for shown, said in found if not said)
    return text + f"\nMembers: {names}\n".replace(" \n", "\n") * bool(found) + f"\n{bullets}" * bool(bullets)


def parsed(public):
    return ast.parse(textwrap.dedent(inspect.getsource(public))).body[0]


def code(text):
    return f"```text\n{textwrap.fill(text, WIDTH, subsequent_indent='    ')}\n```\n"


def signature(name, function):
    arguments = ast.parse(ast.unparse(function)).body[0].args
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    returned = ast.unparse(function.returns) if function.returns else "None"
    listed = re.sub(r"^self(, )?", "", ast.unparse(arguments))
    return f"{name}({listed})" + ("" if returned == "None" else f" -> {returned}")


def prose(node):
    """The docstring as Markdown: its `Args:` become a list."""
    text = re.sub(r"\n {8}", " ", ast.get_docstring(node) or "")
    text = re.sub(r"(?m)^Args:\n", "", text)
    text = re.sub(r"(?m)^(Returns|Raises):\n +", r"\1: ", text)
    return re.sub(r"(?m)^ {4}(\w+): ", r"- `\1`: ", text).replace("\n    ", "\n")


def members(node):
    for member, following in pairwise([*node.body, None]):
        if isinstance(member, ast.AnnAssign):
            name = shown = member.target.id
            said = inspect.cleandoc(following.value.value) if isinstance(following, ast.Expr) else ""
        elif isinstance(member, ast.FunctionDef):
            is_property = any("property" in ast.unparse(each) for each in member.decorator_list)
            name, said = member.name, prose(member)
            shown = name if is_property else signature(name, member)
        else:
            continue
        if not name.startswith("_"):
            yield shown, textwrap.indent(said, "  ").lstrip()
