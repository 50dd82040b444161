"""`run`, which trains a source model and then adapts it, and `demo`, which does so on digits."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from audoformer.core.caller_state import default_torch_state
from audoformer.data.image_set import open_images
from audoformer.errors import InputError
from audoformer.jobs import source as source_stage
from audoformer.jobs.adapt import adapt_model, extract_labels, prepare_model
from audoformer.jobs.arguments import Data, Location, Setting
from audoformer.jobs.choosing import choose
from audoformer.jobs.digits import write_digits
from audoformer.jobs.fine_tuning import require_trainable
from audoformer.jobs.given_evidence import open_given_evidence
from audoformer.jobs.job import Job, open_run_folder, require_enough
from audoformer.jobs.machine import check_machine
from audoformer.jobs.reviewing import report
from audoformer.jobs.unused_settings import (
    refuse_unused,
    unused_in_adaptation,
    unused_in_the_source_stage,
    without_unused,
)
from audoformer.reporting import Reporter
from audoformer.runs.destination import Destination
from audoformer.runs.folder import RUN, RunFolder, holds_run
from audoformer.runs.names import CHECKPOINT, REPORT, STAGES, SUMMARY
from audoformer.runs.results import Summary
from audoformer.runs.storage import CONFIG, load_model
from audoformer.runtime.launch import is_writer
from audoformer.runtime.processes import Processes
from audoformer.settings import DEMO, given, names_for, resolve
from audoformer.settings.effects import names_in


class RunSummary(NamedTuple):
    """The two stages of a `run`."""

    source: Summary
    adapted: Summary


@default_torch_state()
def run(
    source: Data,
    target: Data,
    out: Location,
    *,
    config: Location | None = None,
    overwrite: bool = False,
    resume: bool = False,
    quiet: bool = False,
    **settings: Setting,
) -> RunSummary:
    """`train_source` on `source` into `out`/source, then `adapt` to `target` into `out`/adapted.

    Args:
        source: the labelled images to train on.
        target: the images to adapt to. Labels that come with them only score the result.
        out: the folder for the two runs. As a model, it means the adapted one.
        config: a YAML file of settings, which the keywords win over.
        overwrite: replace a run that `out` holds. It never replaces a file of yours, or one that you edited.
        resume: go on from the last checkpoint in `out`, if there is one.
        quiet: print nothing.
        settings: those of both functions, but `classes`. `source_epochs` is the first stage's `epochs`.

    Returns:
        The two summaries, as `source` and `adapted`.
    """
    module = source_stage.take_live_backbone(settings)
    labelled = extract_labels(settings)
    chosen = choose(settings, config, "source", "adapt") | {"classes": None}
    refuse_unused(chosen, settings)
    if "classes" in given(settings):
        raise InputError("--classes is for `adapt`: train with `source` first.")
    folders = _stage_folders(out, overwrite, resume, chosen, source, target, labelled, config)
    source_job = Job("source", chosen, folders[0], quiet)
    model, source_images = source_stage.open_source(source_job, source, module)

    # All that the adaptation would refuse is refused before any time is spent on training.
    for_target = {name: value for name, value in chosen.items() if name != "adm"}
    adapt_job = Job("adapt", for_target, folders[1], quiet)
    adapt_job.settings = replace(
        adapt_job.settings, backbone=source_job.settings.backbone, image_size=source_job.settings.image_size
    )
    require_trainable(model, adapt_job.settings)
    evidence = open_given_evidence(adapt_job, model, labelled)
    with adapt_job.reporter.showing_bars():
        options = adapt_job.read_options(lambda: model.preprocessing)
        skip_bad = adapt_job.settings.skip_bad
        require_enough(
            open_images(
                target, model.classes, skip_bad, adapt_job.reporter, "optional", options, evidence.images
            )
        )
    seconds_of_checks = adapt_job.seconds

    # A setting that both stages take gets a warning only if neither uses it.
    unused_by_source = list(unused_in_the_source_stage(model, source_job.settings))
    used_by_source = set(names_for("source")) - names_in(unused_by_source)
    source_job.warn_of_unused(unused_by_source, among=chosen.keys() - names_for("adapt"))
    with source_job.folder.locked(), adapt_job.folder.locked():
        trained = source_job.finished_already() or source_stage.train(source_job, model, source_images)
        model.cpu()

        adapt_job.started = time.perf_counter() - seconds_of_checks
        model = load_model(source_job.folder.path)[0]  # after --resume, its weights may be only on the disk
        lineage = prepare_model(adapt_job, model, "../source")
        rules = unused_in_adaptation(model, adapt_job.settings)
        adapt_job.warn_of_unused(rules, among=set(names_for("adapt")) - used_by_source)
        adapted = adapt_model(adapt_job, model, lineage, target, evidence)
        if adapt_job.has_written and is_writer():
            # A report beside the stages is that of the run that was just replaced.
            Destination(adapt_job.folder.path.parent, RUN, reporter=adapt_job.reporter).remove([REPORT])
    return RunSummary(trained, adapted)


@default_torch_state()
def demo(
    out: Location = "runs/demo",
    *,
    config: Location | None = None,
    overwrite: bool = False,
    resume: bool = False,
    quiet: bool = False,
    **settings: Setting,
) -> RunSummary:
    """A `run` from printed to handwritten digits, which are written to `out`/data, and its report.

    Args:
        out: the folder for the digits, the two runs and `report.html`.
        config: a YAML file of settings, which the keywords win over.
        overwrite: replace a run that `out` holds. It never replaces a file of yours, or one that you edited.
        resume: go on from the last checkpoint in `out`, if there is one.
        quiet: print nothing.
        settings: as for `run`, over the demo's own small defaults.

    Returns:
        The two summaries, as `source` and `adapted`.
    """
    root = Path(out).expanduser()
    labelled = extract_labels(settings)
    chosen = DEMO | choose(settings, config, "source", "adapt") | {"classes": None}
    refuse_unused(chosen, settings)
    _stage_folders(out, overwrite, resume, chosen, config)
    Destination(root, RUN).require([REPORT])

    printed, handwritten = write_digits(root / "data")
    device = check_machine(resolve(chosen), Reporter(quiet=True))
    Processes.join(device).barrier()  # no process lists the digits before they are whole
    usable = without_unused(chosen)
    if labelled is not None:
        usable["labels"] = labelled
    result = run(printed, handwritten, out, overwrite=overwrite, resume=resume, quiet=quiet, **usable)
    if is_writer():
        report(out, quiet=quiet)
    return result


def _stage_folders(
    out: Location, overwrite: bool, resume: bool, chosen: Mapping[str, Setting], *input_paths: object
) -> tuple[RunFolder, RunFolder]:
    """The folders of the source stage and of the adaptation, if `out` has room for both."""
    root = Path(out).expanduser()
    Destination(root, RUN).require_unlocked()
    if (root / CONFIG).exists() or (root / CHECKPOINT).exists():
        raise InputError(f"{out} already holds a single model, which would hide this run. Use another --out.")
    source, adapted = (root / stage for stage in STAGES)
    adapted_folder = open_run_folder("adapt", adapted, overwrite, resume, chosen, *input_paths)
    if (source / SUMMARY).exists() and holds_run(source) and not (overwrite or resume):
        raise InputError(
            f"{out} holds an interrupted run. Go on with --resume, or start again with --overwrite."
        )
    return open_run_folder("source", source, overwrite, resume, chosen, *input_paths), adapted_folder
