"""The folder in which an experiment keeps its runs, so that repeating it does only the missing ones."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from audoformer.data.image_set import locations_in
from audoformer.errors import InputError
from audoformer.experiments import earlier_runs, run_settings
from audoformer.experiments.run_data import RunData, file_digest
from audoformer.experiments.tables import TABLE, table_files
from audoformer.files import json_bytes
from audoformer.jobs.adapt import adapt
from audoformer.jobs.predict import evaluate
from audoformer.jobs.source import train_source
from audoformer.reporting import Reporter
from audoformer.runs.destination import Destination
from audoformer.runs.inputs import input_files
from audoformer.runs.migrations import naming_inputs
from audoformer.runs.names import CONFIG, SUMMARY, WEIGHTS
from audoformer.runs.opening import open_model
from audoformer.runs.storage import holds_our_model
from audoformer.runtime.launch import processes_in_all
from audoformer.settings import INHERITED, Job, Settings, deciding, resolve

_SUBFOLDERS = {"source": "sources", "adapt": "adapted", "predict": "evaluated"}


class Workspace:
    """An experiment's --out folder.

    A run's folder in it is `LABEL-SETTINGS-CONTENT`, with a digest of the run's settings and one of all that
    it reads. So a finished run is reused only where both are the same.
    """

    def __init__(self, out: str | Path, quiet: bool) -> None:
        if processes_in_all() > 1:
            raise InputError("Experiments run in one process. Start them without torchrun.")
        self.path = Path(out).expanduser()
        self.quiet = quiet
        self.reporter = Reporter(quiet)
        Destination(self.path, TABLE).require()
        # Many runs read the same files, which are hashed once for the whole command.
        self._file_digest = functools.cache(file_digest)
        self._data_digest = functools.cache(RunData.digest)
        self._stored_form = functools.cache(earlier_runs.stored_form)
        self._opened_classes: dict[tuple[Path, str | None], tuple[str, ...]] = {}

    def require_tables(self, stems: Iterable[str], inputs: Iterable[Path]) -> None:
        """Raise unless these tables can be written. Call it before any time is spent on runs."""
        files = [name for stem in stems for name in table_files(stem)]
        Destination(self.path, TABLE, inputs).require(files)

    def source_model(self, label: str, data: Path, chosen: Mapping[str, Any]) -> Path:
        """The folder of a model that is trained on `data`."""
        settings = run_settings.for_source(chosen)
        folder = self._folder(label, "source", settings, data)
        if not _is_finished(folder):
            self.reporter.say(str(folder), style="bold")
            train_source(data, folder, overwrite=True, resume=True, quiet=self.quiet, **settings)
        return folder

    def adaptation(self, label: str, model: Path, data: Path, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The summary of `model`'s adaptation to `data`."""
        settings = run_settings.for_adaptation(chosen, model)
        folder = self._folder(label, "adapt", settings, data, model)
        if not _is_finished(folder):
            self.reporter.say(str(folder), style="bold")
            adapt(model, data, folder, overwrite=True, resume=True, quiet=self.quiet, **settings)
        summary = read_summary(folder)
        if summary["accuracy_after"] is None:
            raise InputError(f"No labelled image of {data} is left to score. Those in --labels do not count.")
        return summary

    def evaluation(self, label: str, model: Path, data: Path, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The scores of `model` on `data`, as `evaluate` gives them."""
        settings = run_settings.for_evaluation(chosen, model)
        folder = self._folder(label, "predict", settings, data, model)
        if not _is_finished(folder):
            self.reporter.say(str(folder), style="bold")
            scores = evaluate(model, data, quiet=self.quiet, **settings)
            Destination(folder, "evaluate").write({SUMMARY: json_bytes(asdict(scores))})
        return read_summary(folder)

    def _folder(
        self, label: str, job: Job, keywords: Mapping[str, Any], location: Path, model: Path | None = None
    ) -> Path:
        """The folder of this run, whether or not it exists yet."""
        chosen = run_settings.choose_settings(keywords, None, job)
        # A setting that is left to the model, such as the image size, counts as None. Its default would
        # make this run look like one that gave the default explicitly.
        settings = resolve(chosen, dict.fromkeys(INHERITED) if model else None)
        classes = self._classes_of(model, chosen) if model else None
        labelled = tuple(locations_in(settings.labels))
        data = RunData(location, classes, settings.label_column, settings.skip_bad, labelled)
        choices = _choices_of_adaptation(chosen, settings) if job == "adapt" else {}

        plain_label = re.sub(r"[^\w.+-]", "_", label)
        name = f"{plain_label}-{self._settings_digest(job, chosen, settings, location, model)}"
        parent = self.path / _SUBFOLDERS[job]
        folder = parent / f"{name}-{self._content_digest(data, chosen, model, choices)}"

        # Before format version 4, the name ended with the digest of the settings.
        earlier = parent / name
        may_reuse_earlier = earlier.exists() and not folder.exists()
        if may_reuse_earlier and earlier_runs.had_these_inputs(earlier, self._stored_form(data), choices):
            return earlier
        return folder

    def _settings_digest(
        self, job: Job, chosen: Mapping[str, Any], settings: Settings, location: Path, model: Path | None
    ) -> str:
        """The first digest in a run's name. Changing what goes into it would lose users' stored runs."""
        values = naming_inputs(deciding(settings, job))
        if job == "adapt" and "attention_decay" not in chosen:
            del values["attention_decay"]  # the model's own is used
        weights = self._file_digest(model / WEIGHTS) if model else None
        digest = hashlib.sha256(repr((values, str(location.resolve()), weights)).encode())
        # A user's method counts as another method once its code is edited.
        digest.update(getattr(settings.method, "code_digest", "").encode())
        for name in ("classes", "class_shares", "labels"):
            if isinstance(chosen.get(name), str):
                digest.update(self._file_digest(Path(chosen[name]).expanduser()))
        return digest.hexdigest()[:8]

    def _content_digest(
        self, data: RunData, chosen: Mapping[str, Any], model: Path | None, choices: Mapping[str, Any]
    ) -> str:
        """The second digest in a run's name: of the images, the labels and the models' files."""
        digest = hashlib.sha256(self._data_digest(data) + repr(choices).encode())
        for file in input_files(chosen, model=model):
            digest.update(self._file_digest(file))
        return digest.hexdigest()[:8]

    def _classes_of(self, model: Path, chosen: Mapping[str, Any]) -> tuple[str, ...]:
        """The model's classes. It is opened only if its config does not give them, and then only once."""
        classes_file = chosen.get("classes")
        if holds_our_model(model) and classes_file is None:
            with suppress(ValueError, KeyError):  # opening it names the damage
                return tuple(json.loads((model / CONFIG).read_bytes())["class_names"])
        if (model, classes_file) not in self._opened_classes:
            network, _ = open_model(model, chosen)
            self._opened_classes[model, classes_file] = tuple(network.classes)
        return self._opened_classes[model, classes_file]


def read_summary(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / SUMMARY).read_bytes()))


def _is_finished(folder: Path) -> bool:
    return (folder / SUMMARY).exists()


def _choices_of_adaptation(chosen: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """What the settings' values do not show, under the names that it has in a run's `inputs`."""
    choices: dict[str, Any] = {"choice_of_epochs": "automatic" if settings.is_automatic else "given"}
    if "train_blocks" in chosen:  # "all" is None, as is a number that is left to the model
        choices["train_blocks"] = chosen["train_blocks"]
    return choices
