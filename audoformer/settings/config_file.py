"""Settings from a YAML file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from audoformer.errors import InputError, first_line
from audoformer.files import read_text
from audoformer.settings.definitions import checked

_MAX_CONFIG_BYTES = 64 * 1024

Check = Callable[[str, Any], Any]


def read_config(path: Path, check: Check = checked) -> dict[str, Any]:
    try:
        # YAML forbids tabs and no-break spaces where editors and web pages put them.
        text = read_text(path, _MAX_CONFIG_BYTES).expandtabs(2).replace(":\N{NO-BREAK SPACE}", ": ")
        return _read_settings(yaml.compose(text, yaml.SafeLoader), check)
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        raise InputError(
            f"Config file {path}: line {mark.line + 1 if mark else 1}: {error.problem}."
        ) from error
    except (yaml.YAMLError, InputError, RecursionError) as error:
        raise InputError(f"Config file {path}: {first_line(error)}") from error


def _read_settings(document: yaml.Node | None, check: Check) -> dict[str, Any]:
    """From YAML's nodes, which know their lines and keep a key that comes twice."""
    if not isinstance(document, yaml.MappingNode | None):
        raise InputError("it must hold `name: value` lines.")
    values: dict[str, Any] = {}
    for key, node in document.value if document else ():
        try:
            if key.value in ("mean", "std") and isinstance(node, yaml.SequenceNode):
                node = yaml.ScalarNode("", ",".join(str(part.value) for part in node.value))
            if not (isinstance(key, yaml.ScalarNode) and isinstance(node, yaml.ScalarNode)):
                raise InputError("a setting takes one value, not a list or a section.")
            name = key.value.strip(" -").lower().replace("-", "_").replace(" ", "_")
            # The setting's own type reads the rest: YAML takes 010 for eight, and 2024-05-01 for a date.
            typed = node.tag.endswith((":bool", ":null"))
            value = check(name, yaml.safe_load(node.value) if typed else node.value)
            if values.setdefault(name, value) != value:
                raise InputError(f"`{name}` is set twice, to different values.")
        except InputError as error:
            raise InputError(f"line {key.start_mark.line + 1}: {error}") from error
    return values
