"""The paper's Tables 1 to 5."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from audoformer.core.caller_state import default_torch_state
from audoformer.errors import InputError
from audoformer.experiments import paper
from audoformer.experiments.datasets import Dataset, Task, find_dataset, task_name
from audoformer.experiments.tables import Cell, Table
from audoformer.experiments.workspace import Workspace, read_scores
from audoformer.jobs.choosing import adaptation, choose, find_method
from audoformer.runs.inputs import input_files
from audoformer.settings import PRESETS, Settings, resolve

BACKBONES = {"vit-b": Settings.backbone, "deit-b": "deit_base_patch16_224.fb_in1k"}
PAPER_METHODS = ("gsfda", "shot++", "audoformer")
_VARIED_HERE = {"backbone": "--backbones", "method": "--methods", "seed": "--seeds", "adm": "--ablations"}

Scores = dict[str, Any]
"""`accuracy`, `mean_class_accuracy` and `class_accuracy`."""
Grid = list[list[Scores]]
"""By seed, then by task."""


@default_torch_state()
def reproduce(
    dataset: str,
    root: str | Path,
    out: str | Path,
    *,
    methods: Sequence[str | type] = PAPER_METHODS,
    backbones: Sequence[str] = ("vit-b",),
    seeds: Sequence[int] = (0,),
    tasks: Sequence[str] = (),
    ablations: bool = False,
    config: str | Path | None = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Table]:
    """Run every task, and write the tables to `out`. Runs that are already there are not run again."""
    compared = [find_method(method) for method in dict.fromkeys(methods)]
    chosen = choose(settings, config, "source", "adapt", among=compared)
    for name in chosen.keys() & _VARIED_HERE.keys():
        raise InputError(f"`reproduce` sets `{name}` itself: use {_VARIED_HERE[name]}.")
    if not (methods and backbones and seeds):
        raise InputError("--methods, --backbones and --seeds each need at least one value.")
    seeds = list(dict.fromkeys(choose({"seed": seed}, None, "adapt")["seed"] for seed in seeds))
    found = find_dataset(dataset)
    if resolve(chosen).preset == "paper":
        chosen = found.paper_settings | chosen
    study = _Study(
        found, Path(root).expanduser(), found.chosen_tasks(list(tasks)), seeds, chosen, Workspace(out, quiet)
    )

    builders = {"comparison": lambda: study.comparison(backbones, compared)}
    if ablations:
        builders |= {
            "adm": lambda: study.adm_ablation(backbones),
            "losses": lambda: study.loss_ablation(backbones),
        }
    study.workspace.require_tables([f"{found.name}-{name}" for name in builders], input_files(chosen, config))
    tables = {}
    for name, build in builders.items():
        tables[name] = build()
        tables[name].write(study.workspace.path / f"{found.name}-{name}", study.workspace.reporter)
    return tables


class _Study:
    def __init__(
        self,
        dataset: Dataset,
        root: Path,
        tasks: list[Task],
        seeds: list[int],
        chosen: Mapping[str, Any],
        workspace: Workspace,
    ) -> None:
        self.dataset = dataset
        self.folders = {domain: dataset.locate(root, domain) for task in tasks for domain in task}
        self.tasks = tasks
        self.seeds = seeds
        self.chosen = chosen
        self.workspace = workspace
        self._before: dict[tuple[Path, str], Scores] = {}

    def comparison(self, backbones: Sequence[str], methods: Sequence[str]) -> Table:
        rows: list[tuple[str, str, str, Grid]] = []
        for backbone in backbones:
            adapted = [(method, self._adapted(backbone, {"method": method})) for method in methods]
            rows.append((backbone, "source", "Source only", self._source_only(backbone, {})))
            rows += [(backbone, method, adaptation(method).title, grid) for method, grid in adapted]

        by_class = self.dataset.by_class
        columns = list(rows[0][3][0][0]["class_accuracy"]) if by_class else list(map(task_name, self.tasks))
        table = self._table("accuracy", ["method", "from", *columns, "mean"])
        for backbone, method, title, grid in rows:
            figures = [
                [seed[0]["class_accuracy"][name] for name in columns]
                if by_class
                else [s["accuracy"] for s in seed]
                for seed in grid
            ]
            table.rows.append([backbone, title, "ours", *zip(*figures, strict=True), self._means(grid)])
            if reported := self._reported(backbone, method, len(columns)):
                table.rows.append([backbone, title, "paper", *reported])
        return table

    def adm_ablation(self, backbones: Sequence[str]) -> Table:
        table = self._table(
            "with and without the ADM", ["ADM", "held-out source", "paper", "source only", "paper"]
        )
        for backbone in backbones:
            for adm in (False, True):
                sources = dict.fromkeys(source for source, _ in self.tasks)
                held_out = [
                    [read_scores(self._source(source, settings))["accuracy_after"] for source in sources]
                    for settings in self._by_seed(backbone, {"adm": adm})
                ]
                theirs = [
                    self._if_comparable(backbone, value)
                    for value in paper.ADM_ABLATION[self.dataset.name][adm]
                ]
                ours = [fmean(seed) for seed in held_out if None not in seed]
                source_only = self._means(self._source_only(backbone, {"adm": adm}))
                table.rows.append(
                    [backbone, "with" if adm else "without", ours, theirs[0], source_only, theirs[1]]
                )
        return table

    def loss_ablation(self, backbones: Sequence[str]) -> Table:
        table = self._table("each loss in turn", ["losses", "ours", "paper"])
        beta = self.chosen.get("beta") or PRESETS["paper"]["beta"]
        in_turn: dict[str, dict[str, Any]] = {
            "L_im": {"method": "im"},
            "L_im + L_cst": {"method": "audoformer", "beta": 0.0},
            "L_im + L_cst + L_cmk": {"method": "audoformer", "beta": beta},
        }
        for backbone in backbones:
            grids = {name: self._adapted(backbone, changes) for name, changes in in_turn.items()}
            grids = {"Source only": self._source_only(backbone, {}), **grids}
            for (name, grid), theirs in zip(
                grids.items(), paper.LOSS_ABLATION[self.dataset.name], strict=True
            ):
                table.rows.append([backbone, name, self._means(grid), self._if_comparable(backbone, theirs)])
        return table

    def _by_seed(self, backbone: str, changes: Mapping[str, Any]) -> list[dict[str, Any]]:
        theirs = self.dataset.method_settings.get(changes.get("method", ""), {})
        settings = {**theirs, **self.chosen, **changes, "backbone": BACKBONES.get(backbone, backbone)}
        return [settings | {"seed": seed} for seed in self.seeds]

    def _source(self, domain: str, settings: Mapping[str, Any]) -> Path:
        return self.workspace.source(_label(domain, settings), self.folders[domain], settings)

    def _adapted(self, backbone: str, changes: Mapping[str, Any]) -> Grid:
        def scores(task: Task, settings: Mapping[str, Any]) -> Scores:
            model, label = (
                self._source(task[0], settings),
                _label(f"{task_name(task)}-{adaptation(settings['method']).name}", settings),
            )
            summary = read_scores(self.workspace.adapted(label, model, self.folders[task[1]], settings))
            if summary["accuracy_after"] is None:
                raise InputError(
                    f"{self.folders[task[1]]} has none of the classes of {self.folders[task[0]]}."
                )
            before, after = (
                {
                    name: summary[f"{name}_{moment}"]
                    for name in ("accuracy", "mean_class_accuracy", "class_accuracy")
                }
                for moment in ("before", "after")
            )
            self._before[model, task[1]] = before
            return after

        return [
            [scores(task, settings) for task in self.tasks] for settings in self._by_seed(backbone, changes)
        ]

    def _source_only(self, backbone: str, changes: Mapping[str, Any]) -> Grid:
        def scores(task: Task, settings: Mapping[str, Any]) -> Scores:
            model, label = self._source(task[0], settings), _label(task_name(task), settings)
            # An adaptation from this model has measured it already.
            known = self._before.get((model, task[1]))
            return known or self.workspace.scores(label, model, self.folders[task[1]], settings)

        return [
            [scores(task, settings) for task in self.tasks] for settings in self._by_seed(backbone, changes)
        ]

    def _means(self, grid: Grid) -> list[float]:
        return [fmean(scores[self.dataset.metric] for scores in seed) for seed in grid]

    def _reported(self, backbone: str, method: str, columns: int) -> list[Cell]:
        row = paper.COMPARISON[self.dataset.name].get(backbone, {}).get(method)
        if row and not self.dataset.by_class and self.tasks != self.dataset.tasks:
            kept = [row[self.dataset.tasks.index(task)] for task in self.tasks]
            row = (*kept, fmean(kept))
        return [[figure] for figure in row] if row and len(row) == columns + 1 else []

    def _if_comparable(self, backbone: str, figure: float) -> Cell:
        return [figure] if backbone == "vit-b" and self.tasks == self.dataset.tasks else []

    def _table(self, subject: str, heading: list[str]) -> Table:
        seeds = ", ".join(map(str, self.seeds))
        spread = f"mean and standard deviation over seeds {seeds}" if len(self.seeds) > 1 else f"seed {seeds}"
        return Table(f"{self.dataset.title}: {subject} (percent; {spread})", ["backbone", *heading])


def _label(subject: str, settings: Mapping[str, Any]) -> str:
    backbone = Path(settings["backbone"]).name.replace("+", "_")
    return f"{subject}-{backbone}-seed{settings['seed']}"
