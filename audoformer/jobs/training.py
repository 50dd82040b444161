"""The functions that write a run."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch import nn

from audoformer.data.image_set import locations_in
from audoformer.errors import InputError
from audoformer.jobs.adaptation import AdaptationStage
from audoformer.jobs.arguments import Data, Location, Model, Setting
from audoformer.jobs.digits import write_digits
from audoformer.jobs.fine_tuning import require_trainable
from audoformer.jobs.machine import check_machine
from audoformer.jobs.reviewing import report
from audoformer.jobs.source import SourceStage
from audoformer.reporting import Reporter
from audoformer.runs.destination import Destination
from audoformer.runs.folder import RUN, RunFolder, holds_run
from audoformer.runs.inputs import input_files, require_apart
from audoformer.runs.lineage import Lineage
from audoformer.runs.names import CHECKPOINT, REPORT, STAGES, SUMMARY
from audoformer.runs.opening import open_backbone, open_model
from audoformer.runs.results import Summary
from audoformer.runs.storage import CONFIG, load_model
from audoformer.runtime.launch import is_writer
from audoformer.runtime.processes import Processes
from audoformer.settings import DEMO, given, names_for, resolve
from audoformer.training.methods import choose, refuse_ignored, without_ignored


class RunSummary(NamedTuple):
    """The two stages of a `run`."""

    source: Summary
    adapted: Summary


def train_source(
    data: Data,
    out: Location,
    *,
    config: Location | None = None,
    overwrite: bool = False,
    resume: bool = False,
    quiet: bool = False,
    **settings: Setting,
) -> Summary:
    """Train a model on labelled images.

    Args:
        data: the images, each with a class.
        out: the run folder to write.
        config: a YAML file of settings, which the keywords win over.
        overwrite: replace a run that `out` holds. It never replaces a file of yours, or one that you edited.
        resume: go on from the last checkpoint in `out`, if there is one.
        quiet: print nothing.
        settings: such as `backbone`, which may also be a live module, and `epochs`.

    Returns:
        The fields of the run's `summary.json`. Its accuracies are on the held-out images.
    """
    module = _take_backbone(settings)
    chosen = choose(settings, config, "source")
    folder = _run_folder(out, overwrite, resume, chosen, data, config, job="source")
    pretrained = functools.cache(lambda: open_backbone(folder.beginning.former_defaults | chosen, module))
    stage = SourceStage(resolve(chosen), folder, data, lambda: pretrained().preprocessing, quiet)
    stage.prepare(pretrained().with_heads(stage.images.classes), pretrained().settings)
    stage.warn_of_idle(chosen)
    with folder.locked():
        return stage.run()


def adapt(
    model: Model,
    data: Data,
    out: Location,
    *,
    config: Location | None = None,
    overwrite: bool = False,
    resume: bool = False,
    quiet: bool = False,
    **settings: Setting,
) -> Summary:
    """Adapt a model to images.

    Args:
        model: any classifier that ends in a linear layer. It is never changed.
        data: the images. Labels that come with them only score the result.
        out: the run folder to write.
        config: a YAML file of settings, which the keywords win over.
        overwrite: replace a run that `out` holds. It never replaces a file of yours, or one that you edited.
        resume: go on from the last checkpoint in `out`, if there is one.
        quiet: print nothing.
        settings: such as `epochs=0`, `guide` and `unknown`. `labels` takes all that `data` does,
            and `method` a subclass of `Adaptation` too, whose own settings are then keywords.

    Returns:
        The fields of the run's `summary.json`, with the verdict in `health`.
    """
    labelled = _take_labels(settings)
    chosen = choose(settings, config, "adapt")
    refuse_ignored(resolve(chosen), given(settings))
    folder = _run_folder(out, overwrite, resume, chosen, data, labelled, config, model=model)
    network, resolved = open_model(model, folder.beginning.former_defaults | chosen)
    labelled = resolved.labels if labelled is None else labelled
    stage = AdaptationStage(resolved, folder, data, network.classes, network.preprocessing, labelled, quiet)
    stage.prepare_from(network, Lineage(network, model), resolved, chosen)
    stage.warn_of_idle(chosen)
    with folder.locked():
        return stage.run()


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
    module, labelled = _take_backbone(settings), _take_labels(settings)
    chosen = choose(settings, config, "source", "adapt") | {"classes": None}
    refuse_ignored(resolve(chosen), given(settings))
    if "classes" in given(settings):
        raise InputError("--classes is for `adapt`: train with `source` first.")
    source_folder, adapted_folder = _stage_folders(
        out, overwrite, resume, chosen, source, target, labelled, config
    )
    former = source_folder.beginning.former_defaults | adapted_folder.beginning.former_defaults
    pretrained = functools.cache(lambda: open_backbone(former | chosen, module))
    first = SourceStage(resolve(chosen), source_folder, source, lambda: pretrained().preprocessing, quiet)
    resolved, classes = pretrained().settings, first.images.classes
    labelled = resolved.labels if labelled is None else labelled
    second = AdaptationStage(
        resolved, adapted_folder, target, classes, pretrained().preprocessing, labelled, quiet
    )
    second.check_images()
    first.prepare(pretrained().with_heads(classes), resolved)
    require_trainable(first.model, resolved)
    # A setting that both stages take has to matter to only one.
    for_target = {
        name for name in names_for("adapt") if name in first.idle or name not in names_for("source")
    }
    first.warn_of_idle({name: value for name, value in chosen.items() if name not in names_for("adapt")})
    with source_folder.locked(), adapted_folder.locked():
        trained = first.run()
        # From the disk, which is where a stage that was finished already has left it.
        model = load_model(source_folder.path)[0]
        first.model.cpu()
        second.prepare_from(model, Lineage(model, "../source"), resolved, chosen)
        second.warn_of_idle({name: value for name, value in chosen.items() if name in for_target})
        summary = RunSummary(trained, second.run())
        if second.trained and is_writer():  # an overwritten run's report
            Destination(adapted_folder.path.parent, RUN, reporter=second.reporter).remove([REPORT])
        return summary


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
    chosen = DEMO | choose(settings, config, "source", "adapt") | {"classes": None}
    refuse_ignored(resolve(chosen), given(settings))
    _stage_folders(out, overwrite, resume, chosen, config)
    Destination(Path(out).expanduser(), RUN).require([REPORT])
    printed, handwritten = write_digits(Path(out).expanduser() / "data")
    device = check_machine(resolve(chosen), Reporter(quiet=True))
    Processes.join(device).barrier()  # no process lists the digits before they are whole
    result = run(
        printed, handwritten, out, overwrite=overwrite, resume=resume, quiet=quiet, **without_ignored(chosen)
    )
    if is_writer():
        report(out, quiet=quiet)
    return result


def _take_backbone(settings: dict[str, Setting]) -> nn.Module | None:
    """A live module is taken out of the settings, which must be stored."""
    module = settings.get("backbone")
    if not isinstance(module, nn.Module):
        return None
    del settings["backbone"]
    return module


def _take_labels(settings: dict[str, Setting]) -> object:
    """Likewise a dataset or several locations, which leave their name behind."""
    labelled = settings.get("labels")
    if labelled is not None:
        settings["labels"] = ", ".join(map(str, locations_in(labelled))) or "a dataset"
    return labelled


def _run_folder(
    out: Location,
    overwrite: bool,
    resume: bool,
    chosen: Mapping[str, Setting],
    *read: object,
    model: Model | None = None,
    job: str = "adapt",
) -> RunFolder:
    """`read` is what else the command reads, beside the model and the files that its settings name."""
    require_apart(Path(out).expanduser(), model, chosen.get("backbone"), chosen.get("guide"))
    return RunFolder(out, overwrite, resume, input_files(chosen, *read, model=model), job)


def _stage_folders(
    out: Location, overwrite: bool, resume: bool, chosen: Mapping[str, Setting], *read: object
) -> tuple[RunFolder, RunFolder]:
    root = Path(out).expanduser()
    Destination(root, RUN).require_unlocked()
    if (root / CONFIG).exists() or (root / CHECKPOINT).exists():
        raise InputError(f"{out} already holds a single model, which would hide this run. Use another --out.")
    source, adapted = (root / stage for stage in STAGES)
    adapted_folder = _run_folder(adapted, overwrite, resume, chosen, *read)
    if (source / SUMMARY).exists() and holds_run(source) and not (overwrite or resume):
        raise InputError(
            f"{out} holds an interrupted run. Go on with --resume, or start again with --overwrite."
        )
    return _run_folder(source, overwrite, resume, chosen, *read, job="source"), adapted_folder
