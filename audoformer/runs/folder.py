"""The folder of one stage: who may write to it, what it already holds, and what goes into it."""

import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from audoformer.errors import InputError, TrainingError
from audoformer.files import json_bytes, require_writable, write_together
from audoformer.processes import is_writer
from audoformer.reporting import Reporter
from audoformer.runs import checkpoint_file, review
from audoformer.runs.migrations import FORMAT_VERSION, require_known_format, upgraded_inputs
from audoformer.runs.results import Summary
from audoformer.runs.storage import CONFIG, WEIGHTS
from audoformer.settings import SETTINGS, flag, shown

METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
PREDICTIONS = "predictions.csv"
ANALYSIS = "analysis.safetensors"
REPORT = "report.html"
CHECKPOINT = "checkpoint.safetensors"
REVIEW = "review.csv"
REVIEW_DRAWN = ".review-drawn"
LINEAGE = "lineage.safetensors"
CLASSES_DRAFT = "classes-draft.txt"
_RESULTS = (SUMMARY, WEIGHTS, CONFIG, PREDICTIONS, ANALYSIS, REPORT, LINEAGE)
_OWN_LOG = b'{"event": '


class RunFolder:
    """Only the writing process changes it."""

    def __init__(self, path: str | Path, overwrite: bool, resume: bool) -> None:
        self.path = Path(path).expanduser()
        self.overwrite = overwrite
        self.resume = resume
        self.checkpoint = self.path / CHECKPOINT
        self.cache = self.path / "cache"
        self._metrics = self.path / METRICS
        self._board: Any = None
        require_writable(self.path)
        if is_writer() and (self.path / ".lock").exists():
            with self.locked():  # another run at work is the cause to name, whatever else the folder holds
                pass
        self._require_room()

    @cached_property
    def resumed_version(self) -> int | None:
        """The format of the work that --resume would go on from. What is wrong with it is said later."""
        try:
            if self.resume and self._holds(CHECKPOINT):
                return int(checkpoint_file.read_facts(self.checkpoint)["inputs"].get("began_as", 1))
            return (
                json.loads((self.path / SUMMARY).read_bytes())["inputs"].get("began_as", 1)
                if self.resume
                else None
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def _holds(self, *names: str) -> list[str]:
        return [name for name in names if (self.path / name).exists()]

    def _require_room(self) -> None:
        if self._holds(
            *(f"{stage}/{name}" for stage in ("source", "adapted") for name in (CONFIG, CHECKPOINT))
        ):
            raise InputError(
                f"{self.path} holds the stages of a `run`, which a model there would hide. Use another --out."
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
        if self._holds(METRICS) and not _OWN_LOG.startswith(self._metrics.read_bytes()[: len(_OWN_LOG)]):
            raise InputError(f"{self.path} holds another program's {METRICS}. Use another --out.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process ends, however it ends."""
        if not is_writer():
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is writing to {self.path}. Wait for it, or use another --out."
            ) from None
        with lock:
            self._require_room()  # again, since a run may have ended while the images were being checked
            try:
                yield
            finally:
                if self._board:
                    self._board.close()

    def earlier_work(self, inputs: Mapping[str, Any]) -> dict[str, Any] | Summary | None:
        """With --resume: the facts of a checkpoint, or the summary of a finished run, for these inputs."""
        if not (self.resume and self._holds(CHECKPOINT, SUMMARY)):
            return None
        try:
            found = (
                checkpoint_file.read_facts(self.checkpoint)
                if self._holds(CHECKPOINT)
                else read_summary(self.path)
            )
            self._require_same(found.inputs if isinstance(found, Summary) else found["inputs"], inputs)
        except InputError:
            if self.overwrite and not self._holds(CHECKPOINT):  # a finished run stays whole until replaced
                return None
            raise
        return found

    def _require_same(self, earlier: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
        earlier = upgraded_inputs(earlier)
        changed = [name for name, value in inputs.items() if earlier.get(name, value) != value]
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

    def start(self, facts: Mapping[str, Any] | None, tensorboard: bool) -> None:
        """Go back to a checkpoint's log, or to none."""
        if not is_writer():
            return
        if facts is None:
            self.checkpoint.unlink(missing_ok=True)
        # A run that is being overwritten stays whole until the new one has finished.
        self._metrics = self.path / (f"new-{METRICS}" if self._holds(*_RESULTS) else METRICS)
        self._lines: list[str] = list(facts["metrics"]) if facts else []
        with self._writing():
            self._metrics.write_text("".join(self._lines), encoding="utf-8")
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(
                str(self.path / "tensorboard"), purge_step=facts["step"] + 1 if facts else 0
            )

    def log(self, line: dict[str, Any]) -> None:
        if not is_writer():
            return
        self._lines.append(json.dumps(line) + "\n")
        with self._writing(), self._metrics.open("a", encoding="utf-8") as file:
            file.write(self._lines[-1])
        for name, value in line.items() if self._board else ():
            if isinstance(value, float):
                self._board.add_scalar(f"{line['event']}/{name}", value, line["step"])

    def save_checkpoint(self, state: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
        content = checkpoint_file.checkpoint_bytes(state, {**facts, "metrics": self._lines})
        with self._writing():
            write_together(self.path, {CHECKPOINT: content})

    def finish(self, files: Mapping[str, bytes], summary: Summary, reporter: Reporter) -> None:
        """The summary takes its place last, and the checkpoint goes only after it."""
        last = {
            METRICS: "".join(self._lines).encode(),
            SUMMARY: json_bytes({"format_version": FORMAT_VERSION, **asdict(summary)}),
        }
        with self._writing():
            self._keep_filled_review(reporter)
            for name in files:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            write_together(self.path, {**files, **last})
        # An overwritten run's.
        for name in {
            PREDICTIONS,
            ANALYSIS,
            REPORT,
            REVIEW,
            REVIEW_DRAWN,
            LINEAGE,
            f"new-{METRICS}",
        } - files.keys():
            (self.path / name).unlink(missing_ok=True)
        self.checkpoint.unlink(missing_ok=True)

    def _keep_filled_review(self, reporter: Reporter) -> None:
        if self._holds(REVIEW) and not review.is_blank(self.path / REVIEW):
            names = (f"review-filled-{number}.csv" for number in itertools.count(1))
            kept = (self.path / REVIEW).rename(
                self.path / next(name for name in names if not self._holds(name))
            )
            reporter.say(f"The labels in the earlier {REVIEW} are now in {kept}.")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"Cannot write to {self.path}: {error.strerror or error}. What was saved before is whole. "
                "Once that is put right, go on with --resume."
            ) from error


def read_summary(folder: Path) -> Summary:
    try:
        content = json.loads((folder / SUMMARY).read_bytes())
        require_known_format(content)
        return Summary(**{key: value for key, value in content.items() if key != "format_version"})
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {folder / SUMMARY}: {error}") from error
