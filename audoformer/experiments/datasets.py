"""The paper's three data sets, in their official layouts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

from audoformer.data.entries import class_key
from audoformer.errors import InputError


class Task(NamedTuple):
    """An adaptation from one domain to another, by their short names."""

    source: str
    target: str


@dataclass(frozen=True)
class Dataset:
    """A benchmark: its domains, its tasks and how they are scored."""

    name: str
    title: str
    folders: dict[str, str]
    """Each domain's short name and folder."""
    tasks: list[Task]
    metric: str = "accuracy"
    paper_settings: dict[str, Any] = field(default_factory=dict)
    """What `--preset paper` changes for this data set."""
    method_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each method, the settings that its authors use on this data set."""

    @property
    def by_class(self) -> bool:
        """Whether its table has a column for each class, and not for each task."""
        return self.metric == "mean_class_accuracy"

    def locate(self, root: Path, domain: str) -> Path:
        """The domain's folder under `root`, however its name is capitalised or spaced."""
        wanted = self.folders[domain]
        for folder in sorted(root.glob("*/")):
            if class_key(folder.name) == class_key(wanted):
                return folder
        raise InputError(
            f"{root} has no folder '{wanted}'. {self.title} has {', '.join(self.folders.values())}."
        )

    def chosen_tasks(self, names: Sequence[str]) -> list[Task]:
        """The tasks with these names, in the paper's order. With no names, all of them."""
        if not names:
            return self.tasks
        known = [task_name(task) for task in self.tasks]
        for name in names:
            if name not in known:
                raise InputError(f"{self.title} has no task '{name}'. Its tasks are {', '.join(known)}.")
        return [task for task in self.tasks if task_name(task) in names]


def task_name(task: Task) -> str:
    return "-".join(task)


def _with_all_pairs(name: str, title: str, folders: dict[str, str]) -> Dataset:
    """A data set with a task from each domain to each other one."""
    tasks = [Task(source, target) for source, target in permutations(folders, 2)]
    return Dataset(name, title, folders, tasks)


_DATASETS = (
    _with_all_pairs("office31", "Office-31", {"A": "amazon", "D": "dslr", "W": "webcam"}),
    _with_all_pairs(
        "office-home", "Office-Home", {"Ar": "Art", "Cl": "Clipart", "Pr": "Product", "Rw": "Real World"}
    ),
    Dataset(
        "visda-c",
        "VisDA-C",
        {"S": "train", "R": "validation"},
        [Task("S", "R")],
        metric="mean_class_accuracy",
        paper_settings={"lr": 1e-3},
        method_settings={"gsfda": {"neighbours": 10}, "nrc": {"neighbours": 5, "expanded_neighbours": 5}},
    ),
)


def find_dataset(name: str) -> Dataset:
    for dataset in _DATASETS:
        if class_key(dataset.name) == class_key(name):
            return dataset
    raise InputError(
        f"The data set must be one of {', '.join(dataset.name for dataset in _DATASETS)}, not '{name}'."
    )
