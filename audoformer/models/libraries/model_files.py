"""The files of a model, in a folder or on the Hugging Face hub, and clear messages when they fail."""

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
# In the order in which `transformers` prefers them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_BAD_FILE_ERRORS = (
    *(OSError, ValueError, TypeError, RuntimeError, ImportError),
    *(SafetensorError, BadZipFile, errors.StrictDataclassError),
)
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_HUB_ERRORS = {
    errors.GatedRepoError: f"it is gated. Accept its terms on its Hugging Face page, then {_LOG_IN}.",
    errors.RevisionNotFoundError: "it has no such revision.",
    errors.RepositoryNotFoundError: f"it is misspelt, or private. For a private model, {_LOG_IN}.",
    errors.OfflineModeIsEnabled: "it is not in the cache, and HF_HUB_OFFLINE is set.",
}


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn any failure to download or read a model into an `InputError` that names `what` was loaded."""
    try:
        yield
    except Exception as error:
        cause = None if isinstance(error, InputError) else _download_failure(error)
        if cause:
            raise InputError(f"Cannot download {what}: {cause}") from error
        if isinstance(error, KeyError):
            raise InputError(f"Cannot load {what}: its files lack {error}.") from error
        if isinstance(error, _BAD_FILE_ERRORS):
            raise InputError(f"Cannot load {what}: {first_line(error)}") from error
        raise


def is_folder_or_hub_name(name: str) -> bool:
    """False for a name in timm's or torchvision's registry."""
    on_hub = "/" in name.partition("@")[0] and not name.startswith("torchvision/")
    return on_hub or Path(name).expanduser().is_dir()


class ModelFiles:
    def __init__(self, name: str) -> None:
        """`name` is a folder, `OWNER/NAME` or `OWNER/NAME@revision`."""
        name = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")
        self._folder: Path | None = None
        self._revision: str | None = None
        if Path(name).expanduser().is_dir():
            self._folder = Path(name).expanduser()
            self.name = str(self._folder)
            return
        self.name, _, revision = name.partition("@")
        self._revision = revision or None
        if name.startswith((".", "/", "~")) or self.name.count("/") > 1:
            raise InputError("there is no such folder.")

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for any download or `from_pretrained` of `name`."""
        return {"revision": self._revision, "local_files_only": self._outage is not None}

    def find(self, *files: str) -> Path | None:
        """The first of these files that the model has, downloaded if need be. None if it has none."""
        if self._folder is not None:
            return next((self._folder / file for file in files if (self._folder / file).is_file()), None)
        unanswered = None
        for file in files:
            try:
                return Path(hf_hub_download(self.name, file, **self.options))
            except errors.LocalEntryNotFoundError as error:  # neither the hub nor the cache gave it
                if not self._is_known_to_lack(file, error):
                    unanswered = error
            except errors.EntryNotFoundError:
                continue
        if unanswered is None:
            return None
        if self._outage and self._is_downloaded:
            raise InputError(
                f"the hub does not answer, and the cache has no {files[0]}. Check your connection or, "
                "to use the cached files as they are, set HF_HUB_OFFLINE=1."
            )
        raise unanswered from self._outage or unanswered.__cause__

    def json(self, file: str) -> Any:
        """The content of a JSON file, or None if the model does not have it."""
        path = self.find(file)
        return json.loads(path.read_bytes()) if path else None

    def weight_files(self) -> list[Path]:
        """The one file of weights, or all of the shards. Empty if there are none."""
        file = self.find(*_WEIGHT_FILES)
        if file is None:
            return []
        if file.suffix != ".json":
            return [file]
        shards = []
        for name in sorted(set(json.loads(file.read_bytes())["weight_map"].values())):
            shard = self.find(name)
            if shard is None:
                raise InputError(f"its shard {name} is missing.")
            shards.append(shard)
        return shards

    def require_reachable_or_cached(self) -> None:
        if not any(self._is_cached(file) for file in _WEIGHT_FILES) and self._outage:
            raise self._outage

    def _is_known_to_lack(self, file: str, error: Exception) -> bool:
        """Whether a file that could not be downloaded does not exist, as opposed to being out of reach."""
        if _http_status(error.__cause__) == 404:  # how a mirror says so
            return True
        if try_to_load_from_cache(self.name, file, revision=self._revision):  # the cache's mark of absence
            return True
        # `hf download` leaves no such marks. Offline, the cache is all there is, as in `transformers`.
        if constants.HF_HUB_OFFLINE and self._is_downloaded:
            return True
        return file == ADAPTER_CONFIG  # which few models have

    @property
    def _is_downloaded(self) -> bool:
        return self._is_cached("config.json") or self._is_cached(ADAPTER_CONFIG)

    def _is_cached(self, file: str) -> bool:
        return isinstance(try_to_load_from_cache(self.name, file, revision=self._revision), str)

    @cached_property
    def _outage(self) -> Exception | None:
        """The error from one request, if the hub is down. The client would retry each file for 30 s."""
        if self._folder is not None:
            return None
        url = hf_hub_url(self.name, "config.json", revision=self._revision)
        try:
            get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # the HTTP client's own types
            status = _http_status(error)
            if status is None or status >= 429:
                return error
        return None


def _download_failure(error: BaseException | None) -> str | None:
    """The cause in words, if a download failed. The libraries wrap the hub's errors in their own."""
    if error is None:
        return None
    for kind, cause in _HUB_ERRORS.items():
        if isinstance(error, kind):
            return cause
    status = _http_status(error)
    if status:
        return f"the server answers with status {status}."
    # Releases of `huggingface_hub` use different HTTP clients, so their errors are told by their module.
    if isinstance(error, ConnectionError | URLError) or type(error).__module__.startswith("httpx"):
        return f"check your connection ({first_line(error)})."
    inner_cause = _download_failure(error.__cause__)
    if inner_cause is None and isinstance(error, errors.LocalEntryNotFoundError):
        return "check your connection."
    return inner_cause


def _http_status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
