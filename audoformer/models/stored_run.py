"""What a model remembers of the run folder that it was loaded from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class RunRecord:
    """It is held in memory, so that the loaded module can stand for its run even if the folder changes."""

    name: str
    """The run's path, as the user gave it."""
    folder: Path
    """The absolute path of the folder that holds the model."""
    config: dict[str, Any]
    """The run's `config.json`, in the present format."""
    lineage: bytes | None
    """The run's `lineage.safetensors`, if it has one."""
