"""The folder of one stage: who may write to it, what it already holds, and what goes into it."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from audoformer.errors import InputError, TrainingError
from audoformer.files import json_bytes
from audoformer.reporting import Reporter
from audoformer.runs import checkpoint_file, review
from audoformer.runs.background import Background
from audoformer.runs.destination import LOCK, Destination, ledger
from audoformer.runs.migrations import FORMAT_VERSION, require_known_format, upgraded_inputs
from audoformer.runs.names import (
    ANALYSIS,
    CHECKPOINT,
    CONFIG,
    LINEAGE,
    METRICS,
    NEW_METRICS,
    PREDICTIONS,
    REPORT,
    REVIEW,
    REVIEW_DRAWN,
    STAGES,
    SUMMARY,
    WEIGHTS,
)
from audoformer.runs.results import Summary
from audoformer.runtime.launch import is_writer
from audoformer.settings import SETTINGS, flag, shown

_RESULTS = (SUMMARY, WEIGHTS, CONFIG, PREDICTIONS, ANALYSIS, REPORT, LINEAGE)
FILES = (*_RESULTS, CHECKPOINT, METRICS, NEW_METRICS, REVIEW, REVIEW_DRAWN, LOCK)
RUN = "run"
"""The kind of command, in the ledger."""
# If one of these has changed since the run wrote it, --overwrite renames it and goes on, where any other
# edited file is refused. A review is meant to be edited, and the others are more often damaged than edited.
# The value is the word in the new name, as in `review-filled-1.csv`.
_SET_ASIDE = {REVIEW: "filled"} | dict.fromkeys(
    (CHECKPOINT, METRICS, NEW_METRICS, REVIEW_DRAWN, SUMMARY, WEIGHTS, ANALYSIS, LINEAGE), "kept"
)
IsSameModel = Callable[[Mapping[str, Any]], bool]
"""Given a run's stored inputs, says whether it began with the job's model. Fingerprints need a tolerance."""


class RunFolder:
    """The folder that a job writes. Where several processes share the job, only the first changes it."""

    def __init__(
        self, path: str | Path, overwrite: bool, resume: bool, inputs: Iterable[Path] = (), job: str = "adapt"
    ) -> None:
        """`inputs` are the files that the command reads, and `job` is "source" or "adapt"."""
        self.path = Path(path).expanduser()
        self.overwrite = overwrite
        self.resume = resume
        self.checkpoint = self.path / CHECKPOINT
        self._metrics = METRICS
        self._board: Any = None
        self._job = job
        self._is_locked = False
        self._destination = run_destination(self.path, inputs)
        self._refuse_if_occupied()
        self.background = Background()
        """Writes the log and the checkpoints while the job goes on."""
        self.stored_inputs = self._read_stored_inputs()
        """The inputs of the work that --resume would go on from. They are empty for new work."""

    def _read_stored_inputs(self) -> dict[str, Any]:
        """If they cannot be read, `earlier_work` says why."""
        if not self.resume:
            return {}
        try:
            if self._holds(CHECKPOINT):
                return dict(checkpoint_file.read_facts(self.checkpoint)["inputs"])
            if self.overwrite:
                return {}  # new work may replace a finished run, and must not take on its defaults
            return dict(json.loads((self.path / SUMMARY).read_bytes())["inputs"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return {}

    @property
    def stage(self) -> str | None:
        """The job that wrote the run in it, "source" or "adapt", if it holds one."""
        return _stage_in(self.path)

    def _holds(self, *names: str) -> list[str]:
        return [name for name in names if (self.path / name).exists()]

    def _refuse_if_occupied(self) -> None:
        # A finished run is only read by --resume, so what the user has made of its files is no obstacle.
        only_read = self.resume and self._holds(SUMMARY, CHECKPOINT) == [SUMMARY] and holds_run(self.path)
        self._destination.require(() if only_read else FILES)
        if self._holds(*(f"{stage}/{name}" for stage in STAGES for name in (CONFIG, CHECKPOINT))):
            raise InputError(
                f"{self.path} holds the stages of a `run`, which a model there would hide. Use another --out."
            )
        if self.stage not in (None, self._job):
            raise InputError(
                f"{self.path} holds a run of `{self.stage}`, which `{self._job}` never replaces. "
                "Use another --out."
            )
        if self.overwrite or (self.resume and self._holds(CHECKPOINT, SUMMARY)):
            return
        if self._holds(CHECKPOINT):
            raise InputError(
                f"{self.path} holds an interrupted run. Go on with --resume, or start again with --overwrite."
            )
        if held := self._holds(*_RESULTS):
            raise InputError(
                f"{self.path} already holds a run ({held[0]}). Use another --out, or --overwrite."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other jobs out of the folder. A job that holds the lock may enter again."""
        if self._is_locked or not is_writer():
            yield
            return
        with self._destination.locked():
            self._refuse_if_occupied()  # again, since a run may have ended while the images were read
            self._is_locked = True
            try:
                yield
            finally:
                self._is_locked = False
                if self._board:
                    self._board.close()

    def earlier_work(
        self, inputs: Mapping[str, Any], began_with_model: IsSameModel
    ) -> dict[str, Any] | Summary | None:
        """With --resume: the metadata of a checkpoint, or the summary of a finished run. Else None.

        Work that had other `inputs` or another model is refused.
        """
        if not (self.resume and self._holds(CHECKPOINT, SUMMARY)):
            return None
        try:
            if self._holds(CHECKPOINT):
                metadata = checkpoint_file.read_facts(self.checkpoint)
                self._require_same(metadata["inputs"], inputs, began_with_model)
                return metadata
            summary = read_summary(self.path)
            self._require_same(summary.inputs, inputs, began_with_model)
            return summary
        except InputError:
            if self.overwrite and not self._holds(CHECKPOINT):  # a finished run stays whole until replaced
                self._destination.require(FILES)
                return None
            raise

    def _require_same(
        self, stored: Mapping[str, Any], inputs: Mapping[str, Any], began_with_model: IsSameModel
    ) -> None:
        earlier = upgraded_inputs(stored)
        changed = [
            name for name, value in inputs.items() if name != "model" and earlier.get(name, value) != value
        ]
        if not began_with_model(stored):
            changed.append("model")
        # Settings such as the seed shape the model too, so they are named first and alone.
        changes = [
            f"{flag(name)} was {shown(name, earlier[name])} and is now {shown(name, inputs[name])}"
            for name in changed
            if name in SETTINGS
        ] or [f"the {name.replace('_', ' ')} changed" for name in changed]
        if changes:
            raise InputError(
                f"Cannot resume {self.path}: {'; '.join(changes)}. "
                "Undo that, or start again: with another --out, or with --overwrite and no --resume."
            )

    def start(self, facts: Mapping[str, Any] | None, tensorboard: bool, reporter: Reporter) -> None:
        """Begin the log: empty, or as it was at the checkpoint with these `facts`."""
        if not is_writer():
            return
        self._destination.reporter = reporter
        # A run that is being overwritten stays whole until the new one has finished.
        self._metrics = NEW_METRICS if self._holds(*_RESULTS) else METRICS
        self._lines: list[str] = list(facts["metrics"]) if facts else []
        stale = [] if facts else [CHECKPOINT]
        with self._writing():
            self._destination.write({self._metrics: "".join(self._lines).encode()}, stale, interim=True)
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(
                str(self.path / "tensorboard"), purge_step=facts["step"] + 1 if facts else 0
            )

    def log(self, line: dict[str, Any]) -> None:
        if is_writer():
            self.background.start(partial(self._write_log, line))

    def _write_log(self, line: dict[str, Any]) -> None:
        self._lines.append(json.dumps(line) + "\n")
        with self._writing():
            self._destination.append(self._metrics, self._lines)
        for name, value in line.items():
            if self._board and isinstance(value, float):
                self._board.add_scalar(f"{line['event']}/{name}", value, line["step"])

    def save_checkpoint(self, state: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
        self.background.start(partial(self._write_checkpoint, state, facts))

    def _write_checkpoint(self, state: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
        content = checkpoint_file.checkpoint_bytes(state, {**facts, "metrics": self._lines})
        with self._writing():
            self._destination.write({CHECKPOINT: content}, interim=True)

    def finish(self, files: Mapping[str, bytes], summary: Summary) -> None:
        """The new run takes the place of the checkpoint, and of any earlier run, in one atomic step."""
        last = {
            METRICS: "".join(self._lines).encode(),
            SUMMARY: json_bytes({"format_version": FORMAT_VERSION, **asdict(summary)}),
        }
        obsolete = {*FILES, ledger.INTERIM, *review.obsolete_files(self._destination)} - {LOCK}
        with self._writing():
            self._destination.write({**files, **last}, obsolete)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except TrainingError as error:
            raise TrainingError(f"{error} Once that is put right, go on with --resume.") from error


def run_destination(folder: Path, inputs: Iterable[Path] = ()) -> Destination:
    return Destination(folder, RUN, inputs, set_aside=_SET_ASIDE if holds_run(folder) else None)


def holds_run(folder: Path) -> bool:
    """Whether a stage has finished in it, or has saved a checkpoint. Its files may be damaged."""
    written = ledger.read(folder, RUN).keys() & {CONFIG, SUMMARY, CHECKPOINT}
    return any((folder / name).exists() for name in written) or _stage_in(folder) is not None


def _stage_in(folder: Path) -> str | None:
    with suppress(InputError):
        return read_summary(folder).stage
    for read_settings in (
        lambda: json.loads((folder / CONFIG).read_bytes())["settings"],
        lambda: checkpoint_file.read_facts(folder / CHECKPOINT)["inputs"],
    ):
        with suppress(OSError, ValueError, KeyError, TypeError):
            return "source" if "source_epochs" in read_settings() else "adapt"
    return None


def read_summary(folder: Path) -> Summary:
    try:
        content = json.loads((folder / SUMMARY).read_bytes())
        require_known_format(content)
        return Summary(**{key: value for key, value in content.items() if key != "format_version"})
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {folder / SUMMARY}: {error}") from error
