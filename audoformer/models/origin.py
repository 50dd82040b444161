"""Where another library's classifier came from, so that it can be exported in the same form."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

from audoformer.models.architecture import Library


class CheckpointLayout(TypedDict):
    path: list[str]
    """The keys that lead to the state dict, such as `["state_dict"]`. Empty for a bare one."""
    entries: str
    """The checkpoint's other entries, such as the epoch and the classes, as a Python literal."""


@dataclass
class Origin:
    """A run stores these fields in its `config.json`, under these names."""

    library: Library

    outputs: int = 0
    """How many of the head's rows were classes, before any was dropped by --classes."""
    spare_rows: int = 0
    """How many more rows the head had, left over from pretraining."""
    one_logit: bool = False
    """Whether the head had a single row for two classes."""

    keys: dict[str, str] = field(default_factory=dict)
    """Maps each key of the user's state dict to the library's name for it. Empty if they are the same."""
    renamed: dict[str, str] = field(default_factory=dict)
    """Runs of format 2 have this in place of `keys`: the user's key for each name that differs."""
    versions: dict[str, int] = field(default_factory=dict)
    """The version of each layer that refuses a state dict without one."""
    checkpoint: CheckpointLayout | None = None

    config: dict[str, Any] = field(default_factory=dict)
    """The `transformers` config of a ViT that was converted to timm's form."""
    processor: dict[str, Any] | None = None
    """The config of a `transformers` model's image processor."""
    prompt: str | None = None
    """The --prompt from which a vision-language model's head was made."""
