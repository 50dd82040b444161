"""From `module:Class` to the class. Only what the user gives as `method` comes here, never a stored name."""

import functools
import hashlib
import importlib
import inspect
import sys
import traceback
import uuid
from pathlib import Path
from typing import Any

from audoformer.errors import InputError, first_line


def imported(text: str) -> Any:
    """The module is looked for in the current folder first, or may be given as a `.py` file."""
    place, _, attribute = text.rpartition(":")
    file = Path(place).expanduser().resolve() if place.endswith(".py") else None
    folder, name = (str(file.parent), file.stem) if file else (str(Path.cwd()), place)
    if not (name and attribute) or name.startswith(".") or (file and not file.is_file()):
        raise InputError(f"--method {text}: give a module or a .py file that exists, a colon, and a class.")
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise InputError(
                f"--method {text}: there is no module '{name}' in {folder}, or installed."
            ) from None
        frames = traceback.extract_tb(error.__traceback__)
        where = [f" at {f.filename}:{f.lineno}" for f in frames if f.filename.startswith(folder)][-1:]
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"--method {text}: importing it failed{''.join(where)}: {cause}") from error
    finally:
        # Last from now on: it still serves the module's later imports, and hides no library.
        sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)
    found_in = getattr(module, "__file__", None)
    if file and (found_in is None or Path(found_in).resolve() != file):
        raise InputError(f"--method {text}: another module is named '{name}'. Rename the file.")
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise InputError(f"--method {text}: {found_in or name} has no class '{attribute}'.") from None


@functools.cache
def code_digest(method: type) -> str:
    """Of the files that define the class and its bases. Code with no file is never taken for the same."""
    digest = hashlib.sha256()
    for base in method.__mro__:
        if base.__module__.partition(".")[0] not in ("audoformer", "abc", "builtins"):
            try:
                digest.update(Path(inspect.getfile(base)).read_bytes())
            except (OSError, TypeError):
                return uuid.uuid4().hex
    return digest.hexdigest()
