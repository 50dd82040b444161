"""The commands as Python functions. Keywords beyond the named ones are settings, such as `epochs=3`."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, tee
from pathlib import Path
from typing import Any, NamedTuple

import torch

from audoformer.data.datasets import as_files
from audoformer.data.digits import write_digits
from audoformer.data.image_set import ImageSet, Labels, open_images
from audoformer.errors import InputError
from audoformer.methods import refuse_ignored, without_ignored
from audoformer.model.network import AudoFormer
from audoformer.processes import is_writer
from audoformer.reporting import Reporter
from audoformer.runs.export import export_model
from audoformer.runs.folder import ANALYSIS, CHECKPOINT, PREDICTIONS, REPORT, SUMMARY, RunFolder
from audoformer.runs.opening import model_folder, open_model
from audoformer.runs.results import Prediction, Summary, require_predictions_file, save_predictions
from audoformer.runs.scores import Scores, score
from audoformer.runs.storage import CONFIG, WEIGHTS, load_model, new_model
from audoformer.settings import DEMO, choose, given, resolve
from audoformer.stages import Stage, predictions
from audoformer.training.prepare import check_machine, classify_images, explaining_failures

Location = str | Path
Model = Any
"""A run folder; a `transformers` or timm classifier's name, folder or state dict; or a timm module."""
Data = Any
"""A folder, a list, a CSV, an image, or a `Dataset`."""


class RunSummary(NamedTuple):
    source: Summary
    adapted: Summary


def train_source(
    data: Location,
    out: Location,
    *,
    config: Location | None = None,
    overwrite: bool = False,
    resume: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Summary:
    """Train a model on labelled images, and write it to the folder `out`."""
    resolved = resolve(choose(settings, config, "source"))
    stage = Stage("source", resolved, RunFolder(out, overwrite, resume), data, None, quiet)
    stage.prepare(new_model(resolved, stage.images.classes))
    with stage.folder.locked():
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
    **settings: Any,
) -> Summary:
    """Adapt a model to images, labelled or not, and write the result to `out`."""
    chosen = choose(settings, config, "adapt")
    refuse_ignored(resolve(chosen), given(settings))
    _require_apart(model, out)
    folder = RunFolder(out, overwrite, resume)
    network, resolved = open_model(model, chosen)
    with as_files(data, network.preprocessing) as files:
        stage = Stage("adapt", resolved, folder, files, network.classes, quiet)
        stage.prepare(network)
        with folder.locked():
            return stage.run()


def run(
    source: Location,
    target: Location,
    out: Location,
    *,
    config: Location | None = None,
    overwrite: bool = False,
    resume: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> RunSummary:
    """Train on `source` into `out`/source, then adapt to `target` into `out`/adapted."""
    resolved = resolve(choose(settings, config, "source", "adapt") | {"classes": None})
    refuse_ignored(resolved, given(settings))
    if "classes" in given(settings):
        raise InputError("--classes is for `adapt`: train with `source` first.")
    source_folder, adapted_folder = _stage_folders(out, overwrite, resume)
    first = Stage("source", resolved, source_folder, source, None, quiet)
    second = Stage("adapt", resolved, adapted_folder, target, first.images.classes, quiet)
    first.prepare(new_model(resolved, first.images.classes))
    with source_folder.locked(), adapted_folder.locked():
        trained = first.run()
        # A stage that was finished already has left its model on the disk, and not in memory.
        second.prepare(first.model if first.trained else load_model(source_folder.path)[0])
        summary = RunSummary(trained, second.run())
        if second.trained:
            (adapted_folder.path.parent / REPORT).unlink(missing_ok=True)  # an overwritten run's
        return summary


def demo(
    out: Location = "runs/demo",
    *,
    config: Location | None = None,
    overwrite: bool = False,
    resume: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> RunSummary:
    """A `run` from printed to handwritten digits, which are written to `out`/data."""
    chosen = DEMO | choose(settings, config, "source", "adapt") | {"classes": None}
    refuse_ignored(resolve(chosen), given(settings))
    _stage_folders(out, overwrite, resume)
    printed, handwritten = write_digits(Path(out).expanduser() / "data")
    result = run(
        printed, handwritten, out, overwrite=overwrite, resume=resume, quiet=quiet, **without_ignored(chosen)
    )
    if is_writer():
        report(out, quiet=quiet)
    return result


def evaluate(model: Model, data: Data, *, quiet: bool = False, **settings: Any) -> Scores:
    """The model's accuracy on labelled images."""
    with _classifying(model, data, settings, quiet, "required") as (images, rows):
        position = {name: at for at, name in enumerate(images.classes)}
        predicted = torch.tensor([position[row.label] for row in rows])
    scores = score(predicted, images.labels[images.listed_order], images.classes)
    assert scores is not None
    return scores


def predict(
    model: Model, data: Data, out: Location | None = None, *, quiet: bool = False, **settings: Any
) -> list[Prediction]:
    """A class and a confidence for every image, also written to the CSV file `out` if it is given."""
    file = None if out is None else Path(out).expanduser()
    if file is not None:
        require_predictions_file(file)
        if file.name == PREDICTIONS and file.with_name(ANALYSIS).exists():
            raise InputError(f"{file} belongs to a run, whose report needs it. Choose another --out.")
        if isinstance(data, Location) and file.resolve() == Path(data).expanduser().resolve():
            raise InputError(f"--out would replace the list of images, {data}: choose another file.")
    with _classifying(model, data, settings, quiet, "ignored") as (_, rows):
        written, returned = tee(rows)
        if file is not None and is_writer():
            save_predictions(file, written)
        return list(returned)


def load(model: Model, **settings: Any) -> AudoFormer:
    """The model as a torch module, in eval mode on the CPU."""
    return open_model(model, choose(settings, None, "open"))[0]


def export(model: Model, out: Location, *, overwrite: bool = False, **settings: Any) -> None:
    """Write the model as the ONNX file `out`, or to the folder `out` in the form that it came in."""
    _require_apart(model, out)
    export_model(lambda: load(model, **settings), Path(out).expanduser(), overwrite)


def report(run: Location, *, quiet: bool = False) -> Path:
    """Write a run's report, one HTML page that needs no other file, and return its path."""
    from audoformer.reports.page import write_report

    return write_report(Path(run).expanduser(), Reporter(quiet))


def _require_apart(model: Model, out: Location) -> None:
    if isinstance(model, Location):
        original = Path(model).expanduser()
        own = {original, model_folder(model) or original}
        if original.name == WEIGHTS:
            own.add(original.parent)
        if Path(out).expanduser().resolve() in {place.resolve() for place in own}:
            raise InputError(
                "--out is the model's own folder. The original is never altered: choose another."
            )


def _stage_folders(out: Location, overwrite: bool, resume: bool) -> tuple[RunFolder, RunFolder]:
    root = Path(out).expanduser()
    if (root / CONFIG).exists() or (root / CHECKPOINT).exists():
        raise InputError(f"{out} already holds a single model, which would hide this run. Use another --out.")
    adapted = RunFolder(root / "adapted", overwrite, resume)
    if (root / "source" / SUMMARY).exists() and not (overwrite or resume):
        raise InputError(
            f"{out} holds an interrupted run. Go on with --resume, or start again with --overwrite."
        )
    return RunFolder(root / "source", overwrite, resume), adapted


@contextmanager
def _classifying(
    model: Model, data: Data, settings: dict[str, Any], quiet: bool, labels: Labels
) -> Iterator[tuple[ImageSet, Iterator[Prediction]]]:
    """The images, and their predictions in the listed order, computed a batch at a time."""
    chosen = choose(settings, None, "predict")
    check_machine(resolve(chosen))
    network, resolved = open_model(model, chosen)
    reporter = Reporter(quiet)

    def rows(images: ImageSet) -> Iterator[Prediction]:
        order = iter(images.listed_order)
        for outputs in classify_images(
            network, [images.paths[at] for at in images.listed_order], resolved, reporter
        ):
            yield from predictions(images, list(islice(order, len(outputs.logits))), outputs.logits)

    with as_files(data, network.preprocessing) as files, reporter.showing_bars(), explaining_failures():
        images = open_images(files, network.classes, resolved.skip_bad, reporter, labels)
        yield images, rows(images)
