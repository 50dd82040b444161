"""Read a user's text file, and encode JSON as runs store it."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from audoformer.errors import InputError

NOT_UTF_8 = 'it is not UTF-8 text. Save it as UTF-8 (in Excel, "CSV UTF-8").'


def read_text(file: Path | bytes, max_bytes: int, errors: str = "strict") -> str:
    """The text of a file, or of its bytes: UTF-8, or UTF-16 as Excel and PowerShell can save it."""
    try:
        with file.open("rb") if isinstance(file, Path) else io.BytesIO(file) as opened:
            content = opened.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise InputError(f"it is larger than the limit of {max_bytes:,} bytes.")
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), errors).read()
    except OSError as error:
        raise InputError(f"{error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = len(content[: error.start + 1].splitlines())
        raise InputError(f"line {line}: {NOT_UTF_8}") from error


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
