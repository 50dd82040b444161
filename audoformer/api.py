"""The commands as Python functions. Keywords beyond the named ones are settings, such as `epochs=3`."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from audoformer.analysis.metrics import Scores, score
from audoformer.data.digits import write_digits
from audoformer.data.image_set import ImageSet, Labels, open_images
from audoformer.errors import InputError
from audoformer.methods import refuse_ignored, without_ignored
from audoformer.model.network import AudoFormer
from audoformer.model.storage import load_model, model_folder, new_model, resize_model
from audoformer.reporting import Reporter
from audoformer.settings import DEMO, INHERITED, choose, given, resolve
from audoformer.stages import Stage, predictions
from audoformer.training.distributed import is_writer
from audoformer.training.prepare import check_machine, explaining_failures, observe_images
from audoformer.training.run_folder import (
    SUMMARY,
    Prediction,
    RunFolder,
    Summary,
    require_predictions_file,
    write_predictions,
)

Location = str | Path


class RunSummary(NamedTuple):
    source: Summary
    adapted: Summary


def train_source(
    data: Location,
    out: Location,
    *,
    config: Location | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Summary:
    """Train a model on labelled images, and write it to the folder `out`."""
    resolved = resolve(choose(settings, config, "source"))
    stage = Stage("source", resolved, RunFolder(out, overwrite), data, None, quiet)
    return stage.run(new_model(resolved, stage.images.classes))


def adapt(
    model: Location,
    data: Location,
    out: Location,
    *,
    config: Location | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Summary:
    """Adapt the model in a run folder to images, labelled or not, and write the result to `out`."""
    chosen = choose(settings, config, "adapt")
    original = model_folder(model)
    if Path(out).expanduser().resolve() in (original.resolve(), Path(model).expanduser().resolve()):
        raise InputError("--out is the model's own folder. The original is never altered: choose another.")
    folder = RunFolder(out, overwrite)
    network, trained_with = load_model(original)
    resolved = resolve(chosen, {name: trained_with[name] for name in INHERITED if name in trained_with})
    if resolved.backbone != trained_with.get("backbone", resolved.backbone):
        raise InputError(f"The model's backbone is {trained_with['backbone']}, and `adapt` cannot change it.")
    refuse_ignored(resolved.method, given(settings))
    resize_model(network, resolved.image_size)
    return Stage("adapt", resolved, folder, data, network.classes, quiet).run(network)


def run(
    source: Location,
    target: Location,
    out: Location,
    *,
    config: Location | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> RunSummary:
    """Train on `source` into `out`/source, then adapt to `target` into `out`/adapted."""
    resolved = resolve(choose(settings, config, "source", "adapt"))
    refuse_ignored(resolved.method, given(settings))
    if resolved.method == "audoformer" and not resolved.adm:
        raise InputError("--no-adm cannot go with --method audoformer, which needs the ADM.")
    source_folder, adapted_folder = _stage_folders(out, overwrite)
    first = Stage("source", resolved, source_folder, source, None, quiet)
    second = Stage("adapt", resolved, adapted_folder, target, first.images.classes, quiet)
    model = new_model(resolved, first.images.classes)
    return RunSummary(first.run(model), second.run(model))


def demo(
    out: Location = "runs/demo",
    *,
    config: Location | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> RunSummary:
    """A `run` from printed to handwritten digits, which are written to `out`/data."""
    chosen = DEMO | choose(settings, config, "source", "adapt")
    refuse_ignored(resolve(chosen).method, given(settings))
    _stage_folders(out, overwrite)
    printed, handwritten = write_digits(Path(out).expanduser() / "data")
    return run(printed, handwritten, out, overwrite=overwrite, quiet=quiet, **without_ignored(chosen))


def evaluate(model: Location, data: Location, *, quiet: bool = False, **settings: Any) -> Scores:
    """The model's accuracy on labelled images."""
    images, logits = _classify(model, data, settings, quiet, labels="required")
    scores = score(logits.argmax(dim=1), images.labels, images.classes)
    assert scores is not None
    return scores


def predict(
    model: Location, data: Location, out: Location | None = None, *, quiet: bool = False, **settings: Any
) -> list[Prediction]:
    """A class and a confidence for every image, also written to the CSV file `out` if it is given."""
    file = None if out is None else Path(out).expanduser()
    if file is not None:
        require_predictions_file(file)
        if file.resolve() == Path(data).expanduser().resolve():
            raise InputError(f"--out would replace the list of images, {data}: choose another file.")
    rows = predictions(*_classify(model, data, settings, quiet, labels="ignored"))
    if file is not None and is_writer():
        write_predictions(file, rows)
    return rows


def load(model: Location) -> AudoFormer:
    """The model in a run folder, as a torch module in eval mode on the CPU."""
    return load_model(model_folder(model))[0]


def _stage_folders(out: Location, overwrite: bool) -> tuple[RunFolder, RunFolder]:
    if (Path(out).expanduser() / "config.json").exists():
        raise InputError(f"{out} already holds a single model, which would hide this run. Use another --out.")
    source, adapted = Path(out).expanduser() / "source", Path(out).expanduser() / "adapted"
    if (source / SUMMARY).exists() and not (adapted / SUMMARY).exists() and not overwrite:
        raise InputError(
            f"{out} holds a trained source model. Go on from it with "
            f"`adapt --model {source} --out {adapted}`, or start again with --overwrite."
        )
    return RunFolder(source, overwrite), RunFolder(adapted, overwrite)


def _classify(
    model: Location, data: Location, settings: dict[str, Any], quiet: bool, labels: Labels
) -> tuple[ImageSet, Tensor]:
    resolved = resolve(choose(settings, None, "predict"))
    check_machine(resolved)
    network = load(model)
    reporter = Reporter(quiet or not is_writer())
    with reporter.showing_bars(), explaining_failures():
        images = open_images(data, network.classes, resolved.skip_bad, reporter, labels)
        return images, observe_images(network, images.paths, resolved, reporter).logits.cpu()
