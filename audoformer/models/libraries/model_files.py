"""A model's folder, on the disk or on the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.error import URLError
from zipfile import BadZipFile

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from safetensors import SafetensorError

from audoformer.errors import InputError, first_line

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_OF_BAD_FILES = (
    *(OSError, ValueError, TypeError, RuntimeError, ImportError),
    *(SafetensorError, BadZipFile, errors.StrictDataclassError),
)
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_REFUSALS = {
    errors.GatedRepoError: f"it is gated. Accept its terms on its Hugging Face page, then {_LOG_IN}.",
    errors.RevisionNotFoundError: "it has no such revision.",
    errors.RepositoryNotFoundError: f"it is misspelt, or private. For a private model, {_LOG_IN}.",
}


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Whatever is wrong with the files, or with the way to them, becomes one message that names them."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, InputError) and (cause := _download_failure(error)):
            raise InputError(f"Cannot download {what}: {cause}") from error
        if isinstance(error, KeyError):
            raise InputError(f"Cannot load {what}: its files lack {error}.") from error
        if isinstance(error, _OF_BAD_FILES):
            raise InputError(f"Cannot load {what}: {first_line(error)}") from error
        raise


def _download_failure(error: BaseException | None) -> str | None:
    """The libraries wrap the hub's errors in their own, whose first lines do not give the cause."""
    if error is None:
        return None
    if refusal := next((text for kind, text in _REFUSALS.items() if isinstance(error, kind)), None):
        return refusal
    if status := _status(error):
        return f"the server answers with status {status}."
    # Each release of `huggingface_hub` has its own HTTP client.
    if isinstance(error, ConnectionError | URLError) or type(error).__module__.startswith("httpx"):
        return f"check your connection ({first_line(error)})."
    uncached = isinstance(error, errors.LocalEntryNotFoundError)
    return _download_failure(error.__cause__) or ("check your connection." if uncached else None)


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def names_files(name: str) -> bool:
    """Whether it is a folder or a hub name, and not a name in a library's registry."""
    on_hub = "/" in name.partition("@")[0] and not name.startswith("torchvision/")
    return on_hub or Path(name).expanduser().is_dir()


class ModelFiles:
    def __init__(self, name: str) -> None:
        """`name` is a folder, or `OWNER/NAME` with perhaps `@revision`."""
        name = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")
        self._folder = Path(name).expanduser()
        self.name, _, revision = (str(self._folder), "", "") if self._folder.is_dir() else name.partition("@")
        self._revision = revision or None
        if not self._folder.is_dir() and (name.startswith((".", "/", "~")) or self.name.count("/") > 1):
            raise InputError("there is no such folder.")

    @property
    def options(self) -> dict[str, Any]:
        """For any download, or `from_pretrained`, of `name`."""
        return {"revision": self._revision, "local_files_only": self._outage is not None}

    def find(self, file: str) -> Path | None:
        if self._folder.is_dir():
            return self._folder / file if (self._folder / file).is_file() else None
        try:
            return Path(hf_hub_download(self.name, file, **self.options))
        except errors.LocalEntryNotFoundError as error:
            # A mirror says that a file is missing by a bare 404. With no answer at all, it is missing only if
            # the cache has recorded that, or if few models have one.
            if _status(error.__cause__) == 404 or file == ADAPTER_CONFIG or self._in_cache(file):
                return None
            raise error from self._outage or error.__cause__
        except errors.EntryNotFoundError:
            return None

    def json(self, file: str) -> Any:
        path = self.find(file)
        return json.loads(path.read_bytes()) if path else None

    def weight_files(self) -> list[Path]:
        """Its one file, or its shards."""
        for name in _WEIGHTS:
            if file := self.find(name):
                return [file]
            if index := self.json(f"{name}.index.json"):
                return [
                    file for shard in sorted(set(index["weight_map"].values())) if (file := self.find(shard))
                ]
        return []

    def require_reachable_or_cached(self) -> None:
        if not any(isinstance(self._in_cache(name), str) for name in _WEIGHTS) and self._outage:
            raise self._outage

    def _in_cache(self, file: str) -> object:
        """Its path, a mark that the hub does not have it, or None."""
        return try_to_load_from_cache(self.name, file, revision=self._revision)

    @cached_property
    def _outage(self) -> Exception | None:
        """Why the hub does not answer one request. The client would retry each file for half a minute."""
        if self._folder.is_dir():
            return None
        url = hf_hub_url(self.name, "config.json", revision=self._revision)
        try:
            get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # the HTTP client's own types
            if (status := _status(error)) is None or status >= 429:
                return error
        return None
