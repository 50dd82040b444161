"""The paper's Tables 1 to 5."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from audoformer.core.caller_state import default_torch_state
from audoformer.errors import InputError
from audoformer.experiments import paper
from audoformer.experiments.datasets import Dataset, Task, find_dataset, task_name
from audoformer.experiments.run_settings import check_adaptations, choose_settings
from audoformer.experiments.tables import Cell, Table
from audoformer.experiments.workspace import Workspace, read_summary
from audoformer.jobs.choosing import adaptation, find_method
from audoformer.runs.inputs import input_files
from audoformer.settings import PRESETS, Settings, checked, resolve

BACKBONES = {"vit-b": Settings.backbone, "deit-b": "deit_base_patch16_224.fb_in1k"}
PAPER_METHODS = ("gsfda", "shot++", "audoformer")
# The settings that `reproduce` varies, each with the flag that controls it.
_VARIED = {"backbone": "--backbones", "method": "--methods", "seed": "--seeds", "adm": "--ablations"}
_METRICS = ("accuracy", "mean_class_accuracy", "class_accuracy")

Scores = dict[str, Any]
"""One model's `_METRICS` on one task."""
ScoresBySeed = list[list[Scores]]
"""For each seed, the scores on each task."""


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
    chosen = choose_settings(settings, config, "source", "adapt", methods=compared)
    set_and_varied = chosen.keys() & _VARIED.keys()
    if set_and_varied:
        name = min(set_and_varied)
        raise InputError(f"`reproduce` sets `{name}` itself: use {_VARIED[name]}.")
    if not (methods and backbones and seeds):
        raise InputError("--methods, --backbones and --seeds each need at least one value.")
    seeds = list(dict.fromkeys(checked("seed", seed) for seed in seeds))
    benchmark = find_dataset(dataset)
    if resolve(chosen).preset == "paper":
        chosen = benchmark.paper_settings | chosen

    workspace = Workspace(out, quiet)
    study = _Study(
        benchmark, Path(root).expanduser(), benchmark.chosen_tasks(tasks), seeds, chosen, workspace
    )
    variants: list[dict[str, Any]] = [{"method": method} for method in compared]
    builders = {"comparison": lambda: study.comparison(backbones, compared)}
    if ablations:
        variants += study.loss_variants.values()
        builders["adm"] = lambda: study.adm_ablation(backbones)
        builders["losses"] = lambda: study.loss_ablation(backbones)
    check_adaptations(study.settings_of(variant) for variant in variants)
    workspace.require_tables([f"{benchmark.name}-{name}" for name in builders], input_files(chosen, config))

    tables = {}
    for name, build in builders.items():
        tables[name] = build()
        tables[name].write(workspace.path / f"{benchmark.name}-{name}", workspace.reporter)
    return tables


class _MethodResult(NamedTuple):
    """One row of the comparison."""

    backbone: str
    method: str
    title: str
    scores: ScoresBySeed


class _Study:
    """The runs on one data set, and the tables that are made from them.

    A variant is the settings that make one row of a table differ from the others, such as its method.
    """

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
        self._scores_before: dict[tuple[Path, str], Scores] = {}
        """By source model and target domain. An adaptation measures them, which spares an evaluation."""

    @property
    def loss_variants(self) -> dict[str, dict[str, Any]]:
        """The variants of Table 5, by the titles of their rows."""
        beta = self.chosen.get("beta") or PRESETS["paper"]["beta"]
        return {
            "L_im": {"method": "im"},
            "L_im + L_cst": {"method": "audoformer", "beta": 0.0},
            "L_im + L_cst + L_cmk": {"method": "audoformer", "beta": beta},
        }

    def settings_of(self, variant: Mapping[str, Any]) -> dict[str, Any]:
        """A variant's settings, over the user's, over those of the method's authors for this data set."""
        authors_settings = self.dataset.method_settings.get(variant.get("method", ""), {})
        return {**authors_settings, **self.chosen, **variant}

    def comparison(self, backbones: Sequence[str], methods: Sequence[str]) -> Table:
        """Tables 1 to 3: each method's accuracy on each task or, for VisDA-C, on each class."""
        results = []
        for backbone in backbones:
            adapted = {method: self._adapted(backbone, {"method": method}) for method in methods}
            results.append(_MethodResult(backbone, "source", "Source only", self._source_only(backbone, {})))
            for method, scores in adapted.items():
                results.append(_MethodResult(backbone, method, adaptation(method).title, scores))

        columns = list(self._by_column(results[0].scores))
        table = self._table("accuracy", ["method", "from", *columns, "mean"])
        for backbone, method, title, scores in results:
            by_column = self._by_column(scores)
            ours = [by_column[column] for column in columns]
            table.rows.append([backbone, title, "ours", *ours, self._mean_over_tasks(scores)])
            reported = self._papers_row(backbone, method, len(columns))
            if reported:
                table.rows.append([backbone, title, "paper", *reported])
        return table

    def adm_ablation(self, backbones: Sequence[str]) -> Table:
        """Table 4: the source models' accuracy with and without the ADM."""
        heading = ["ADM", "held-out source", "paper", "source only", "paper"]
        table = self._table("with and without the ADM", heading)
        for backbone in backbones:
            for title, adm in (("without", False), ("with", True)):
                reported_held_out, reported_source_only = paper.ADM_ABLATION[self.dataset.name][adm]
                row = [
                    self._held_out_accuracy(backbone, {"adm": adm}),
                    self._papers_cell(backbone, reported_held_out),
                    self._mean_over_tasks(self._source_only(backbone, {"adm": adm})),
                    self._papers_cell(backbone, reported_source_only),
                ]
                table.rows.append([backbone, title, *row])
        return table

    def loss_ablation(self, backbones: Sequence[str]) -> Table:
        """Table 5: the accuracy as each loss is added."""
        table = self._table("each loss in turn", ["losses", "ours", "paper"])
        for backbone in backbones:
            adapted = {
                title: self._adapted(backbone, variant) for title, variant in self.loss_variants.items()
            }
            rows = {"Source only": self._source_only(backbone, {}), **adapted}
            for title, reported in zip(rows, paper.LOSS_ABLATION[self.dataset.name], strict=True):
                ours = self._mean_over_tasks(rows[title])
                table.rows.append([backbone, title, ours, self._papers_cell(backbone, reported)])
        return table

    def _settings_by_seed(self, backbone: str, variant: Mapping[str, Any]) -> list[dict[str, Any]]:
        settings = self.settings_of(variant) | {"backbone": BACKBONES.get(backbone, backbone)}
        return [settings | {"seed": seed} for seed in self.seeds]

    def _source_model(self, domain: str, settings: Mapping[str, Any]) -> Path:
        return self.workspace.source_model(_label(domain, settings), self.folders[domain], settings)

    def _adapted(self, backbone: str, variant: Mapping[str, Any]) -> ScoresBySeed:
        return [
            [self._adapt(task, settings) for task in self.tasks]
            for settings in self._settings_by_seed(backbone, variant)
        ]

    def _adapt(self, task: Task, settings: Mapping[str, Any]) -> Scores:
        model = self._source_model(task.source, settings)
        label = _label(f"{task_name(task)}-{adaptation(settings['method']).name}", settings)
        summary = self.workspace.adaptation(label, model, self.folders[task.target], settings)
        self._scores_before[model, task.target] = {name: summary[f"{name}_before"] for name in _METRICS}
        return {name: summary[f"{name}_after"] for name in _METRICS}

    def _source_only(self, backbone: str, variant: Mapping[str, Any]) -> ScoresBySeed:
        return [
            [self._evaluate(task, settings) for task in self.tasks]
            for settings in self._settings_by_seed(backbone, variant)
        ]

    def _evaluate(self, task: Task, settings: Mapping[str, Any]) -> Scores:
        model = self._source_model(task.source, settings)
        if (model, task.target) in self._scores_before:
            return self._scores_before[model, task.target]
        label = _label(task_name(task), settings)
        return self.workspace.evaluation(label, model, self.folders[task.target], settings)

    def _held_out_accuracy(self, backbone: str, variant: Mapping[str, Any]) -> list[float]:
        """For each seed, the mean over the source domains. It is empty if no image was held out."""
        domains = dict.fromkeys(task.source for task in self.tasks)
        means = []
        for settings in self._settings_by_seed(backbone, variant):
            models = [self._source_model(domain, settings) for domain in domains]
            accuracies = [read_summary(model)["accuracy_after"] for model in models]
            if None not in accuracies:
                means.append(fmean(accuracies))
        return means

    def _by_column(self, scores: ScoresBySeed) -> dict[str, list[float]]:
        """For each column of the comparison, which is a task or a class, the accuracy with each seed."""
        columns: dict[str, list[float]] = {}
        for task_scores in scores:
            if self.dataset.by_class:
                (only_task,) = task_scores
                accuracies = only_task["class_accuracy"]
            else:
                pairs = zip(self.tasks, task_scores, strict=True)
                accuracies = {task_name(task): result["accuracy"] for task, result in pairs}
            for column, accuracy in accuracies.items():
                columns.setdefault(column, []).append(accuracy)
        return columns

    def _mean_over_tasks(self, scores: ScoresBySeed) -> list[float]:
        """For each seed, the mean of the data set's metric."""
        return [fmean(result[self.dataset.metric] for result in task_scores) for task_scores in scores]

    def _papers_row(self, backbone: str, method: str, columns: int) -> list[Cell]:
        """The paper's figures for our columns, and their mean. It is empty if the paper has none."""
        row = paper.COMPARISON[self.dataset.name].get(backbone, {}).get(method)
        if row is None:
            return []
        if self.tasks != self.dataset.tasks:
            of_our_tasks = [row[self.dataset.tasks.index(task)] for task in self.tasks]
            row = (*of_our_tasks, fmean(of_our_tasks))
        if len(row) != columns + 1:  # the user's copy of the data set has other classes
            return []
        return [[figure] for figure in row]

    def _papers_cell(self, backbone: str, figure: float) -> Cell:
        """A figure of the paper's ablations. They are for ViT-B on all the tasks, and otherwise left out."""
        is_comparable = backbone == "vit-b" and self.tasks == self.dataset.tasks
        return [figure] if is_comparable else []

    def _table(self, subject: str, heading: list[str]) -> Table:
        seeds = ", ".join(map(str, self.seeds))
        spread = f"mean and standard deviation over seeds {seeds}" if len(self.seeds) > 1 else f"seed {seeds}"
        return Table(f"{self.dataset.title}: {subject} (percent; {spread})", ["backbone", *heading])


def _label(subject: str, settings: Mapping[str, Any]) -> str:
    """The readable start of a run's folder name."""
    backbone = Path(settings["backbone"]).name.replace("+", "_")
    return f"{subject}-{backbone}-seed{settings['seed']}"
