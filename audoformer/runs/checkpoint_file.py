"""A checkpoint is one safetensors file: tensors, and facts as JSON in its header. Nothing in it can run."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from audoformer.errors import InputError
from audoformer.runs.checkpoint_migrations import upgraded_checkpoint
from audoformer.runs.migrations import FORMAT_VERSION, require_known_format


def checkpoint_bytes(state: Mapping[str, Tensor], facts: Mapping[str, Any]) -> bytes:
    """The tensors of `state` must be on the host, and share no memory."""
    tensors = {name: tensor.contiguous() for name, tensor in state.items()}
    return save(tensors, {"facts": json.dumps({"format_version": FORMAT_VERSION, **facts})})


def read_facts(file: Path) -> dict[str, Any]:
    with _opened(file) as content:
        facts = dict(json.loads(content.metadata()["facts"]))
        require_known_format(facts)
        return facts


def read_state(file: Path) -> dict[str, Tensor]:
    """The tensors, in today's form."""
    version = read_facts(file)["format_version"]
    with _opened(file) as content:
        state = {name: content.get_tensor(name).clone() for name in content.offset_keys()}
        return upgraded_checkpoint(state, version)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as content:
            yield content
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        cause = error if isinstance(error, InputError) else f"it is damaged, or not a checkpoint ({error})."
        raise InputError(f"Cannot resume from {file}: {cause} --overwrite alone starts again.") from error
