"""A model's folder, on the disk or on the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors import SafetensorError

from audoformer.errors import InputError, first_line

ADAPTER_CONFIG = "adapter_config.json"


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Whatever is wrong with the files becomes one message that names them."""
    try:
        yield
    except LocalEntryNotFoundError as error:
        raise InputError(f"Cannot download {what}: check your connection, and the spelling.") from error
    except KeyError as error:
        raise InputError(f"Cannot load {what}: its files lack {error}.") from error
    except (OSError, ValueError, TypeError, RuntimeError, ImportError, SafetensorError) as error:
        raise InputError(f"Cannot load {what}: {first_line(error)}") from error


def names_files(name: str) -> bool:
    """Whether it is a folder or a hub name, and not a name in a library's registry."""
    return Path(name).expanduser().is_dir() or ("/" in name and not name.startswith("torchvision/"))


class ModelFiles:
    def __init__(self, name: str) -> None:
        name = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")
        self._folder = Path(name).expanduser()
        self.name = str(self._folder) if self._folder.is_dir() else name
        if not self._folder.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise InputError("there is no such folder.")

    def find(self, file: str) -> Path | None:
        if self._folder.is_dir():
            return self._folder / file if (self._folder / file).is_file() else None
        try:
            return Path(hf_hub_download(self.name, file))
        except LocalEntryNotFoundError as error:
            # A mirror says that a file is missing by a bare 404. With no answer at all, it is missing only if
            # the cache has recorded that, or if few models have one.
            answered = getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404
            if not (answered or file == ADAPTER_CONFIG) and try_to_load_from_cache(self.name, file) is None:
                raise
            return None
        except EntryNotFoundError:
            return None

    def json(self, file: str) -> Any:
        path = self.find(file)
        return json.loads(path.read_bytes()) if path else None
