"""Runs the stages of a long computation, and reuses a stored result only if it is finished and up to date."""

import ast
import functools
import hashlib
import json
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

PROJECT = Path(__file__).parents[3]
SOURCE_ROOTS = (PROJECT, PROJECT / "kernels")
LIBRARIES = ("torch", "numpy", "pillow", "timm", "transformers")


class Stages:
    """A folder of results. Each is named by a digest of the code, settings and inputs that made it."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._content_digest = functools.cache(content_digest)

    def run(self, name, function, **arguments):
        """The file that `function(file, **arguments)` writes. It is called only if that file is missing.

        The arguments are paths, and values that JSON can hold.
        """
        description = {
            "function": function.__qualname__,
            "code": sorted(self._content_digest(file) for file in source_files(function.__module__)),
            "libraries": [version(library) for library in LIBRARIES],
            "arguments": arguments,
        }
        key = hashlib.sha256(json.dumps(description, default=self._identify).encode()).hexdigest()
        result = self.folder / f"{name}.{key[:16]}"
        if result.exists():
            print(f"{name}: up to date", flush=True)
            return result

        start = time.process_time()
        # The result gets its name only once it is complete.
        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=self.folder) as scratch:
            unfinished = Path(scratch, name)
            function(unfinished, **arguments)
            unfinished.replace(result)
        print(f"{name}: {time.process_time() - start:.0f} s", flush=True)
        return result

    def _identify(self, path):
        """An earlier stage's result has its digest in its name. Any other input is read."""
        return path.name if path.parent == self.folder else self._content_digest(path)


def content_digest(path):
    """The SHA-256 of a file's bytes, or of the names and bytes of all the files in a folder."""
    if not path.is_dir():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    entries = {entry.name: content_digest(entry) for entry in sorted(path.iterdir())}
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()


@functools.cache
def source_files(module):
    """The file of a module, and those of the project's modules that it imports, directly or not."""
    files = set()
    waiting = [module]
    while waiting:
        file = _file_of(waiting.pop())
        if file is None or file in files:
            continue
        files.add(file)
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                waiting += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                waiting += [node.module] + [f"{node.module}.{alias.name}" for alias in node.names]
    return files


def _file_of(module):
    """None for a name that is no module of the project."""
    for root in SOURCE_ROOTS:
        path = root.joinpath(*module.split("."))
        for file in (path.with_suffix(".py"), path / "__init__.py"):
            if file.is_file():
                return file
    return None
