"""A description of a network that is enough for its library to build it again, offline."""

from dataclasses import dataclass, field
from typing import Any, Literal

Library = Literal["timm", "transformers", "torchvision", "vision-language", "traced"]
"""A plain module that no library can build is "traced": its operations are recorded."""


@dataclass(frozen=True)
class Architecture:
    name: str
    """A name in the library's registry, or the name of a class."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The arguments that differ from the registry's, a `transformers` config, or a traced module's steps."""
    library: Library = "timm"
