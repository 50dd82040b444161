"""A folder of runs that an interrupted experiment picks up again."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from audoformer.errors import InputError
from audoformer.experiments.tables import TABLE, table_files
from audoformer.files import json_bytes
from audoformer.jobs.adapt import adapt
from audoformer.jobs.choosing import choose
from audoformer.jobs.predict import evaluate
from audoformer.jobs.source import train_source
from audoformer.jobs.unused_settings import without_unused
from audoformer.reporting import Reporter
from audoformer.runs.destination import Destination
from audoformer.runs.migrations import naming_inputs
from audoformer.runs.names import SUMMARY
from audoformer.runs.storage import WEIGHTS
from audoformer.runtime.launch import processes_in_all
from audoformer.settings import INHERITED, SETTINGS, Job, deciding, names_for, resolve
from audoformer.training.methods.gsfda import Gsfda


class Workspace:
    """A run's folder is named for its settings and inputs, so a finished run is reused only for those."""

    def __init__(self, out: str | Path, quiet: bool) -> None:
        if processes_in_all() > 1:
            raise InputError("Experiments run in one process. Start them without torchrun.")
        self.path = Path(out).expanduser()
        self.quiet = quiet
        self.reporter = Reporter(quiet)
        self.require_tables((), ())

    def require_tables(self, stems: Iterable[str], inputs: Iterable[Path]) -> None:
        """Before any run is spent on them."""
        Destination(self.path, TABLE, inputs).require(name for stem in stems for name in table_files(stem))

    def source(self, label: str, data: Path, chosen: Mapping[str, Any]) -> Path:
        settings = _for_job(chosen, "source")
        if resolve(settings).method != Gsfda.name:
            settings.pop("method", None)  # so that these methods share one model
        folder = self._folder("sources", label, "source", settings, data)
        if self._is_due(folder):
            train_source(data, folder, overwrite=True, resume=True, quiet=self.quiet, **settings)
        return folder

    def adapted(self, label: str, model: Path, data: Path, chosen: Mapping[str, Any]) -> Path:
        settings = without_unused(_for_job(chosen, "adapt"))
        folder = self._folder("adapted", label, "adapt", settings, data, model)
        if self._is_due(folder):
            adapt(model, data, folder, overwrite=True, resume=True, quiet=self.quiet, **settings)
        return folder

    def scores(self, label: str, model: Path, data: Path, chosen: Mapping[str, Any]) -> dict[str, Any]:
        settings = _for_job(chosen, "predict")
        folder = self._folder("evaluated", label, "predict", settings, data, model)
        if self._is_due(folder):
            scores = evaluate(model, data, quiet=self.quiet, **settings)
            Destination(folder, "evaluate").write({SUMMARY: json_bytes(asdict(scores))})
        return read_scores(folder)

    def _folder(
        self,
        kind: str,
        label: str,
        job: Job,
        settings: Mapping[str, Any],
        data: Path,
        model: Path | None = None,
    ) -> Path:
        # What a model hands down is unknown here, and is told apart by the model's digest.
        resolved = resolve(choose(settings, None, job), dict.fromkeys(INHERITED) if model else None)
        weights = _content_digest(model / WEIGHTS) if model else None
        inputs = {
            name: value
            for name, value in naming_inputs(deciding(resolved, job)).items()
            if (job, name) != ("adapt", "attention_decay") or name in settings
        }
        digest = hashlib.sha256(repr((inputs, str(data.resolve()), weights)).encode())
        # Runs of a method whose code has since been edited are another method's.
        digest.update(getattr(resolved.method, "code_digest", "").encode())
        for name in ("classes", "class_shares", "labels"):
            if (file := Path(settings.get(name) or "").expanduser()).is_file():
                digest.update(_content_digest(file))
        plain_label = re.sub(r"[^\w.+-]", "_", label)
        return self.path / kind / f"{plain_label}-{digest.hexdigest()[:8]}"

    def _is_due(self, folder: Path) -> bool:
        due = not (folder / SUMMARY).exists()
        if due:
            self.reporter.say(str(folder), style="bold")
        return due


def read_scores(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / SUMMARY).read_bytes()))


def _for_job(chosen: Mapping[str, Any], job: Job) -> dict[str, Any]:
    wanted = [*names_for(job), *(chosen.keys() - SETTINGS.keys() if job == "adapt" else ())]
    settings = {name: value for name, value in chosen.items() if name in wanted}
    # As a keyword, None would mean the model's own number of blocks.
    return settings | {"train_blocks": "all"} if settings.get("train_blocks", 0) is None else settings


def _content_digest(file: Path) -> bytes:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()
