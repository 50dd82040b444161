"""Tell a run's files by their form: those that change in use, and those of releases that kept no ledger."""

import json
import re
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load_file

from audoformer.destination import LOCK, Kind, State, head
from audoformer.files import json_bytes
from audoformer.runs import review
from audoformer.runs.names import (
    ANALYSIS,
    CHECKPOINT,
    LINEAGE,
    METRICS,
    NEW_METRICS,
    PREDICTIONS,
    REPORT,
    REVIEW,
    REVIEW_DRAWN,
    SUMMARY,
)
from audoformer.runs.predictions import as_text, recognise_predictions, written_rows
from audoformer.runs.storage import CONFIG, WEIGHTS

_BEGINNINGS = {
    CONFIG: rb'\{\s*"format_version": \d+,\s*"architecture": \{',
    SUMMARY: rb'\{\s*"format_version": \d+,\s*"stage": ',
    CHECKPOINT: rb'(?s).{8}\{"__metadata__":\{"facts":"\{\\"format_version\\"',
}
_LOG_LINE = b'{"event": '


def holds_run(folder: Path) -> bool:
    """Whether a stage has finished in it, or has saved a checkpoint."""
    return any(_begins_as_ours(folder / name) for name in _BEGINNINGS)


def _begins_as_ours(file: Path) -> bool:
    return re.match(_BEGINNINGS[file.name], head(file)) is not None


def _recognise(file: Path) -> State:
    name, in_run = file.name, holds_run(file.parent)
    # A run leaves its lock before anything else.
    begun = in_run or (file.with_name(LOCK).exists() and not head(file.with_name(LOCK)))
    if name in (CONFIG, SUMMARY) and _begins_as_ours(file):
        return State.OURS if _is_as_dumped(file) else State.EDITED
    if name == CHECKPOINT:
        return State.OURS if _begins_as_ours(file) else State.EDITED if begun else State.FOREIGN
    if name in (METRICS, NEW_METRICS) and begun:
        if all(_LOG_LINE.startswith(line[: len(_LOG_LINE)]) for line in file.read_bytes().splitlines()):
            return State.OURS
        return State.EDITED if in_run else State.FOREIGN
    if name == REPORT:
        return State.UNPROVEN if b": AudoFormer report</title>" in head(file) else State.FOREIGN
    if name == PREDICTIONS:
        state = recognise_predictions(file)
        return _against_analysis(file) if state is State.UNPROVEN and in_run else state
    if name == REVIEW and in_run:
        return State.OURS if review.is_blank(file) else State.EDITED
    if name == REVIEW_DRAWN:
        return State.OURS if head(file).isdigit() else State.FOREIGN
    return State.OURS if in_run and name in (WEIGHTS, ANALYSIS, LINEAGE, LOCK) else State.FOREIGN


def _is_as_dumped(file: Path) -> bool:
    content = file.read_bytes()
    try:
        return content == json_bytes(json.loads(content))
    except ValueError:
        return False


def _against_analysis(file: Path) -> State:
    """A run stores its predictions twice, so a corrected label shows."""
    try:
        names = [*json.loads(file.with_name(CONFIG).read_bytes())["class_names"], ""]
        predicted = [as_text(names[at]) for at in load_file(file.with_name(ANALYSIS))["predicted_after"]]
    except (OSError, KeyError, IndexError, TypeError, ValueError, SafetensorError):
        return State.UNPROVEN
    return State.OURS if [row[1] for row in written_rows(file)[1:]] == predicted else State.EDITED


RUN = Kind(
    "run",
    _recognise,
    unrecorded=lambda name: name in (CHECKPOINT, METRICS, NEW_METRICS, REVIEW, REVIEW_DRAWN),
    # A review is there to be filled. The others are more often damaged than edited.
    renamed={REVIEW: "filled"}
    | dict.fromkeys((CHECKPOINT, METRICS, NEW_METRICS, SUMMARY, WEIGHTS, ANALYSIS, LINEAGE), "kept"),
)
