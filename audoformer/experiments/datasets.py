"""The paper's three data sets, in their official layouts."""

from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from typing import Any

from audoformer.data.entries import class_key
from audoformer.errors import InputError

Task = tuple[str, str]


@dataclass(frozen=True)
class Dataset:
    name: str
    title: str
    folders: dict[str, str]
    """Each domain's short name and folder."""
    tasks: list[Task]
    metric: str = "accuracy"
    paper_settings: dict[str, Any] = field(default_factory=dict)
    """What `--preset paper` changes for this data set."""
    method_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What the other methods' authors change for it."""

    @property
    def by_class(self) -> bool:
        return self.metric == "mean_class_accuracy"

    def locate(self, root: Path, domain: str) -> Path:
        wanted = self.folders[domain]
        for folder in sorted(root.glob("*/")):
            if class_key(folder.name) == class_key(wanted):
                return folder
        raise InputError(
            f"{root} has no folder '{wanted}'. {self.title} has {', '.join(self.folders.values())}."
        )

    def chosen_tasks(self, names: list[str] | None) -> list[Task]:
        by_name = {task_name(task): task for task in self.tasks}
        if unknown := [name for name in names or () if name not in by_name]:
            raise InputError(f"{self.title} has no task '{unknown[0]}'. Its tasks are {', '.join(by_name)}.")
        return [task for name, task in by_name.items() if not names or name in names]


def task_name(task: Task) -> str:
    return "-".join(task)


def _every_pair(name: str, title: str, folders: dict[str, str]) -> Dataset:
    return Dataset(name, title, folders, list(permutations(folders, 2)))


_ALL = (
    _every_pair("office31", "Office-31", {"A": "amazon", "D": "dslr", "W": "webcam"}),
    _every_pair(
        "office-home", "Office-Home", {"Ar": "Art", "Cl": "Clipart", "Pr": "Product", "Rw": "Real World"}
    ),
    Dataset(
        "visda-c",
        "VisDA-C",
        {"S": "train", "R": "validation"},
        [("S", "R")],
        metric="mean_class_accuracy",
        paper_settings={"lr": 1e-3},
        method_settings={"gsfda": {"neighbours": 10}, "nrc": {"neighbours": 5, "expanded_neighbours": 5}},
    ),
)


def find_dataset(name: str) -> Dataset:
    for dataset in _ALL:
        if class_key(dataset.name) == class_key(name):
            return dataset
    raise InputError(
        f"The data set must be one of {', '.join(dataset.name for dataset in _ALL)}, not '{name}'."
    )
