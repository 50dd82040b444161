"""The command that repeats an adaptation with the labels of its review."""

import itertools
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import timm

from audoformer.reports.stored_run import StoredRun
from audoformer.reports.wording import counted
from audoformer.runs import review
from audoformer.runs.folder import run_destination
from audoformer.runs.migrations import first_version
from audoformer.runs.names import REVIEW, STAGES
from audoformer.runs.predictions import as_text
from audoformer.settings import Settings, flag, names_for, resolve

_REPEATED_SETTINGS = (
    *("image_size", "resize", "mean", "std", "classes", "guide", "prompt", "unknown", "class_shares"),
    *("batch_size", "seed", "device", "precision", "cache_dir"),
)
"""The settings that are repeated whatever the run's method was."""
_FILE_SETTINGS = ("backbone", "classes", "guide", "class_shares", "cache_dir")


class NextRun(NamedTuple):
    advice: str
    command: str = ""


def next_run(run: StoredRun, answers: Sequence[int]) -> NextRun:
    """How to adapt again. `answers` are the classes in `review.csv`, with -1 for none of them."""
    if not answers:
        return NextRun("No image has a label yet, so there is nothing to adapt with.")
    folder = run.folder.resolve()
    has_unknown = -1 in answers
    model = _original_model(run, folder)
    earlier_labels = _earlier_labels(run, folder)
    was_dataset = run.names[0].isdecimal()
    if model is None or earlier_labels is None or was_dataset:
        also_unknown = "unknown=True (or --unknown), " if has_unknown else ""
        return NextRun(
            "This run cannot be repeated from its folder alone. To adapt with your labels, make the same "
            f"call again with labels={str(folder / REVIEW)!r} (or --labels) beside any earlier labels, "
            f"{also_unknown}and another `out`."
        )

    _write_image_list(run)
    words = ["audoformer-train", "adapt", "--model", model, "--data", str(folder / review.IMAGE_LIST)]
    for file in (*earlier_labels, folder / REVIEW):
        words += ["--labels", str(file)]
    settings = _settings_to_repeat(run, is_state_dict=Path(model).is_file())
    if has_unknown:
        settings["unknown"] = True
    words += _as_flags(run, settings)
    words += ["--out", str(_unused_folder(folder))]
    command = subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
    return NextRun(
        f"This adapts the original model again, with your {counted(len(answers), 'label')}:", command
    )


def _write_image_list(run: StoredRun) -> None:
    """List the very images of the run, wherever they came from, with the labels that scored it."""
    if (run.labels >= 0).any():
        classes = [as_text(run.classes[label]) if label >= 0 else "" for label in run.labels.tolist()]
        content = review.csv_file([("path", "class_name"), *zip(run.names, classes, strict=True)])
    else:
        content = review.csv_file([["path"], *([name] for name in run.names)])
    file = run.folder / review.IMAGE_LIST
    if not (file.is_file() and file.read_bytes() == content):
        run_destination(run.folder).write({review.IMAGE_LIST: content})


def _unused_folder(folder: Path) -> Path:
    """`RUN-labelled` or, if that is taken, `RUN-labelled-2` and so on."""
    numbers = itertools.count(2)
    place = folder.with_name(f"{folder.name}-labelled")
    while os.path.lexists(place):
        place = folder.with_name(f"{folder.name}-labelled-{next(numbers)}")
    return place


def _locate(run: StoredRun, typed: str) -> Path | None:
    """The absolute path of a file that was typed for the run, if it exists.

    Earlier formats did not store the folder that it was typed in, so the present one is tried.
    """
    working_folder = os.fsdecode(run.analysis["working_folder"].tobytes())
    place = Path(working_folder, Path(typed).expanduser())
    return place.absolute() if place.exists() else None


def _original_model(run: StoredRun, folder: Path) -> str | None:
    """The run's --model, or None if it was a live module or was not stored."""
    lineage = run.config.get("lineage") or {}
    name = str(lineage.get("parent", {}).get("name", ""))
    if not name:
        return None
    source_stage, adapted_stage = STAGES
    if folder.name == adapted_stage and name == f"../{source_stage}":
        return str(folder.with_name(source_stage))
    place = _locate(run, name.removeprefix("local-dir:"))
    if place:
        return str(place)
    # A live module leaves only the name of its Python class.
    is_class_name = name.isidentifier() and not timm.is_model(name)
    return None if is_class_name else name


def _earlier_labels(run: StoredRun, folder: Path) -> list[Path] | None:
    """The run's own --labels, or None unless all are files that can be read without --label-column."""
    settings = run.config["settings"]
    typed = settings.get("labels")
    if not typed:
        return []
    if settings.get("label_column") not in (None, "none"):
        return None
    # Several files are stored as one text, with commas between them.
    names = [typed] if _locate(run, typed) else typed.split(", ")
    files = []
    for name in names:
        file = _locate(run, name)
        if file is None:
            return None
        if file.samefile(folder / REVIEW):  # of the run that this one overwrote, which set it aside
            copies = sorted(folder.glob("review-filled-*.csv"), key=lambda copy: (len(copy.name), copy.name))
            files += copies[-1:]
        else:
            files.append(file)
    return files


def _settings_to_repeat(run: StoredRun, is_state_dict: bool) -> dict[str, Any]:
    """The run's settings that differ from the defaults.

    Those of training are repeated only for today's default method, since the other methods take no labels.
    """
    stored = run.config["settings"]
    names = ["backbone", *_REPEATED_SETTINGS] if is_state_dict else list(_REPEATED_SETTINGS)
    used_default_method = (
        stored["method"] == Settings.method
        and stored["pseudo_labels"] == Settings.pseudo_labels
        and first_version(run.summary.inputs) > 2
    )
    if used_default_method and stored["epochs"]:
        handled_apart = ("backbone", "labels", "label_column", "epochs")
        names += [name for name in names_for("adapt") if name not in handled_apart]

    # These two default to the model's own, so they are always given.
    chosen: dict[str, Any] = {name: stored[name] for name in ("backbone", "image_size") if name in names}
    for name in names:
        # A default can depend on the settings that are chosen so far.
        if name in stored and stored[name] != getattr(resolve(chosen), name):
            chosen[name] = stored[name]
    # A run is free to repair the features only if --epochs is left out, so even `--epochs 0` is repeated.
    # Earlier formats did not store that choice, so their default value counts as left out.
    choice = "automatic" if stored["epochs"] == resolve(chosen).epochs else "given"
    if used_default_method and run.summary.inputs.get("choice_of_epochs", choice) == "given":
        chosen["epochs"] = stored["epochs"]
    return chosen


def _as_flags(run: StoredRun, settings: dict[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        if value is None:
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif name in _FILE_SETTINGS:
            words += [flag(name), str(_locate(run, value) or value)]
        else:
            words += [flag(name), str(value)]
    return words
