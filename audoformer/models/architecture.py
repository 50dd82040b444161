"""A description of a network that is enough for its library to build it again, offline."""

from dataclasses import dataclass, field
from typing import Any, Literal

Library = Literal["timm", "transformers", "torchvision", "vision-language", "traced"]
""""traced" is a module that no library can build, so its operations are recorded."""


@dataclass(frozen=True)
class Architecture:
    name: str
    """A name in the library's registry, or a class's."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Where the model departs from that entry; for `transformers`, its whole config."""
    library: Library = "timm"
