"""A folder of runs that an interrupted experiment picks up again."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from audoformer import api
from audoformer.methods import adaptation, without_ignored
from audoformer.model.storage import write_json
from audoformer.reporting import Reporter
from audoformer.settings import Job, names_for, resolve
from audoformer.training.distributed import is_writer, wait_for_writer
from audoformer.training.run_folder import SUMMARY, require_writable

# These change how fast a run is, and not what it computes.
_SPEED_ONLY = {"device", "compile", "loader", "knn", "cache_gib", "cache_dir", "grad_checkpoint"}


class Workspace:
    """A run's folder is named for its settings and paths, so a finished run is reused only for those."""

    def __init__(self, out: str | Path, quiet: bool) -> None:
        self.path = Path(out).expanduser()
        self.quiet = quiet
        self.reporter = Reporter(quiet or not is_writer())
        require_writable(self.path)

    def source(self, label: str, data: Path, chosen: Mapping[str, Any]) -> Path:
        settings = _for_job(chosen, "source")
        if adaptation(resolve(settings).method).source_stage is None:
            settings.pop("method", None)  # so that these methods share one model
        folder = self._folder("sources", label, "source", settings, [data])
        if self._is_due(folder):
            api.train_source(data, folder, overwrite=True, quiet=self.quiet, **settings)
            wait_for_writer()
        return folder

    def adapted(self, label: str, model: Path, data: Path, chosen: Mapping[str, Any]) -> Path:
        settings = without_ignored(_for_job(chosen, "adapt"))
        trained = (model / "model.safetensors").stat()
        folder = self._folder("adapted", label, "adapt", settings, [model, data], trained.st_mtime_ns)
        if self._is_due(folder):
            api.adapt(model, data, folder, overwrite=True, quiet=self.quiet, **settings)
            wait_for_writer()
        return folder

    def scores(self, label: str, model: Path, data: Path, chosen: Mapping[str, Any]) -> dict[str, Any]:
        settings = _for_job(chosen, "predict")
        folder = self._folder("evaluated", label, "predict", settings, [model, data])
        if self._is_due(folder):
            scores = api.evaluate(model, data, quiet=self.quiet, **settings)
            if is_writer():
                folder.mkdir(parents=True, exist_ok=True)
                write_json(folder / SUMMARY, asdict(scores))
            wait_for_writer()
        return read_summary(folder)

    def _folder(
        self, kind: str, label: str, job: Job, settings: Mapping[str, Any], inputs: list[Path], stamp: int = 0
    ) -> Path:
        resolved = asdict(resolve(settings))
        deciding = {name: resolved[name] for name in names_for(job) if name not in _SPEED_ONLY}
        digest = hashlib.sha256(repr((deciding, [str(path.resolve()) for path in inputs], stamp)).encode())
        return self.path / kind / f"{label}-{digest.hexdigest()[:8]}"

    def _is_due(self, folder: Path) -> bool:
        due = not (folder / SUMMARY).exists()
        if due:
            self.reporter.say(str(folder), style="bold")
        return due


def read_summary(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / SUMMARY).read_bytes()))


def _for_job(chosen: Mapping[str, Any], job: Job) -> dict[str, Any]:
    return {name: value for name, value in chosen.items() if name in names_for(job)}
