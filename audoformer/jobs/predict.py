"""The functions that use a model as it is."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from audoformer.core.caller_state import default_torch_state
from audoformer.core.unknown import Detector
from audoformer.data.checking import ReadOptions
from audoformer.data.image_set import ImageSet, LabelUse, list_data
from audoformer.data.loaders.batches import Batches
from audoformer.data.reader import ImageReader
from audoformer.data.transfer import to_host
from audoformer.errors import InputError
from audoformer.jobs.arguments import Data, Location, Model, Setting
from audoformer.jobs.choosing import choose
from audoformer.jobs.guidance import RunGuide, guide_of_run
from audoformer.jobs.machine import check_machine, running
from audoformer.models.embedding.embed import BatchEncoder
from audoformer.models.libraries.prompts import describe_prompts
from audoformer.models.network import AudoFormer
from audoformer.reporting import Reporter
from audoformer.runs.destination import Destination
from audoformer.runs.export import export_model, require_not_original
from audoformer.runs.folder import FILES, holds_run
from audoformer.runs.inputs import input_files, require_apart
from audoformer.runs.lineage import Lineage
from audoformer.runs.names import ANALYSIS
from audoformer.runs.opening import open_model
from audoformer.runs.predictions import (
    PREDICTED,
    Prediction,
    decision_of,
    prediction_rows,
    save_predictions,
)
from audoformer.runs.scores import Scores, score
from audoformer.runtime.launch import IN_EVERY_PROCESS, has_process_group, is_writer
from audoformer.runtime.processes import Processes
from audoformer.settings import Settings, given, names_for, resolve


@default_torch_state()
def evaluate(model: Model, data: Data, *, quiet: bool = False, **settings: Setting) -> Scores:
    """Measure a model's accuracy.

    Args:
        model: anything that `adapt` takes.
        data: the images. Those whose label is one of the model's classes are scored.
        quiet: print nothing.
        settings: such as `classes`, `batch_size` and `device`.

    Returns:
        `accuracy`, `mean_class_accuracy` and `class_accuracy`, in percent, and `labelled_images`, a count.
    """
    images, rows = _classify(model, data, "required", choose(settings, None, "predict"), Reporter(quiet))
    position = {name: at for at, name in enumerate(images.classes)}
    predicted = torch.tensor([position.get(row.label, -1) for row in rows])
    scores = score(predicted, images.labels[images.listed_order], images.classes)
    assert scores is not None
    return scores


@default_torch_state()
def predict(
    model: Model,
    data: Data,
    out: Location | None = None,
    *,
    top_k: int | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Setting,
) -> list[Prediction]:
    """Give every image a class and a confidence.

    Args:
        model: anything that `adapt` takes. One from `load` is used as it is, if it is on the device.
        data: the images, which may also be a PIL image, an array or a file's bytes, or a list of them.
            Labels are ignored.
        out: a CSV file to write too. It may hold earlier predictions, and nothing else.
        top_k: also give each image a `top`, the `(class, probability)` of so many of the likeliest classes.
        overwrite: if earlier predictions in `out` were edited since, set them aside and go on.
        quiet: print nothing.
        settings: such as `classes`, `batch_size` and `device`.

    Returns:
        A `(path, label, confidence)` for each image, in the listed order. A model that was adapted with
        `unknown` gives an image of no class an empty label, and every image an `unknown_score`.
    """
    if top_k is not None and not (str(top_k).isdecimal() and int(top_k) >= 1):
        raise InputError(f"--top-k must be a whole number from 1, not {top_k!r}.")
    if out is not None:
        file = Path(out).expanduser()
        if file.is_dir() or file.suffix.lower() != ".csv":
            raise InputError(f"--out must name a .csv file, not {file}.")
        if file.name in FILES and file.with_name(ANALYSIS).exists() and holds_run(file.parent):
            raise InputError(f"{file} belongs to a run, whose report needs it. Choose another --out.")
        inputs = input_files(settings, data, model=model)
        destination = Destination(file.parent, PREDICTED, inputs, Reporter(quiet), overwrite)
        destination.require([file.name])
    chosen = choose(settings, None, "predict")
    _, predictions = _classify(model, data, "ignored", chosen, Reporter(quiet), top_k and int(top_k))
    rows = list(predictions)
    # Without a process group, the work was not shared, so no other process is going to write it.
    if out is not None and (is_writer() or not has_process_group()):
        save_predictions(destination, file.name, rows)
    return rows


@default_torch_state()
def load(model: Model, **settings: Setting) -> AudoFormer:
    """Open a model as a torch module.

    Args:
        model: anything that `adapt` takes.
        settings: `image_size`, `resize`, `mean`, `std`, `classes` and, for a state dict, `backbone`.

    Returns:
        The module, in eval mode on the CPU. Called on a batch of `preprocess(image)`, it gives a logit for
        each of its `classes`.
    """
    network = open_model(model, choose(settings, None, "open"))[0]
    for warning in network.warnings:
        warnings.warn(warning, stacklevel=2)
    return network


@default_torch_state()
def export(model: Model, out: Location, *, overwrite: bool = False, **settings: Setting) -> None:
    """Write a model for use without this package.

    Args:
        model: usually a run folder.
        out: an `.onnx` file; a `.pth` or `.safetensors` file, for the original's state dict; or a folder, for
            the files of the library that it came from.
        overwrite: replace an earlier export in `out`. No other model is ever replaced.
        settings: as for `load`.
    """
    path = Path(out).expanduser()
    require_apart(path, model)
    if overwrite:
        require_not_original(path, model)
    inputs = input_files(settings, model=model)
    has_preprocessing = export_model(lambda: load(model, **settings), path, overwrite, inputs)
    if not has_preprocessing and given(settings).keys() & {"mean", "std"}:
        warnings.warn(
            "--mean and --std have no effect on a state dict, which cannot record them.", stacklevel=2
        )


def open_for_inference(
    model: Model, chosen: Mapping[str, Any], reporter: Reporter
) -> tuple[AudoFormer, Settings, torch.device]:
    """The model on its device, with the settings that go with it. A caller's module is never changed."""
    settings = resolve(chosen)
    device = check_machine(settings, reporter)
    if isinstance(model, AudoFormer) and _is_ready(model, chosen, settings, device):
        return model, settings, device
    network, settings = open_model(model, chosen, device=device)
    for warning in network.warnings:
        reporter.warn(warning)
    if network.prompts:
        reporter.say(f"The model is asked {describe_prompts(network.prompts)}")
    return network.to(device), settings, device


def reader_for_inference(
    data: Data,
    labels: LabelUse,
    network: AudoFormer,
    settings: Settings,
    device: torch.device,
    reporter: Reporter,
    guide: RunGuide | None = None,
) -> ImageReader:
    """List the images, for a reading from which nothing is learnt."""
    # Under torchrun the work is shared only on the command line: a script may predict in one process alone.
    processes = Processes.join(device) if IN_EVERY_PROCESS.get() else Processes(device)
    options = ReadOptions(
        lambda: network.preprocessing, label_column=settings.label_column, processes=processes
    )
    listing = list_data(data, network.classes, reporter, labels, options)
    preprocessings = [network.preprocessing]
    if guide:
        preprocessings.append(guide.encoder.preprocessing)
    return ImageReader(listing, preprocessings, settings, device, reporter, for_inference=True)


def _is_ready(model: AudoFormer, chosen: Mapping[str, Any], settings: Settings, device: torch.device) -> bool:
    """Whether a module from `load` can be used as it stands, with no copy."""
    return (
        not chosen.keys() & set(names_for("open"))
        and model.backbone.reference == settings.reference
        and not any(part.training for part in model.modules())
        and all((weight.device, weight.dtype) == (device, torch.float32) for weight in model.parameters())
    )


def _classify(
    model: Model,
    data: Data,
    labels: LabelUse,
    chosen: Mapping[str, Any],
    reporter: Reporter,
    top_k: int | None = None,
) -> tuple[ImageSet, Iterator[Prediction]]:
    """The images, and their predictions in the listed order. Only a few numbers are kept for each image."""
    network, settings, device = open_for_inference(model, chosen, reporter)
    guide = None
    if settings.with_guide:
        guide = guide_of_run(Lineage(network, model), network.classes, device)
    count = min(top_k or 1, len(network.classes))

    with reporter.showing_bars(), running(settings):
        reader = reader_for_inference(data, labels, network, settings, device, reporter, guide)
        batches = reader.batches()
        table = torch.empty(batches.image_count, 2 * count + 1)
        for rows, results in to_host(_top_classes(network, guide, batches, settings, reporter, count)):
            table[rows] = results
        batches.share_results(table)
        images = reader.finish()

    classes, probabilities, unknown_scores = table[images.positions[images.listed_order]].split(count, dim=1)
    decision = decision_of(network, classes[:, 0].long(), probabilities[:, 0], unknown_scores[:, 0])
    top = (classes.long(), probabilities) if top_k else None
    return images, prediction_rows(images, images.listed_order, decision, top)


@torch.no_grad()
def _top_classes(
    network: AudoFormer,
    guide: RunGuide | None,
    batches: Batches,
    settings: Settings,
    reporter: Reporter,
    count: int,
) -> Iterator[tuple[list[int], Tensor]]:
    """Each batch's rows and results: the `count` likeliest classes, their probabilities, an unknown score."""
    encode = BatchEncoder(network, batches, settings, reporter)
    encode_by_guide = BatchEncoder(guide.encoder, batches, settings, reporter) if guide else None
    detector = None
    if network.detector:
        detector = Detector._make(part.to(batches.device) for part in network.detector)

    for batch in batches:
        embeddings = encode(batch)
        _, logits = network.classify(embeddings)
        unknown_scores = detector.scores(embeddings, logits) if detector else logits.new_zeros(len(logits))
        if guide and encode_by_guide:
            logits = guide.combine(logits, encode_by_guide(batch))
        # Of classes that tie, `max` and a stable sort take the first, where `topk` would take any.
        if count == 1:
            probabilities, classes = logits.softmax(dim=1).max(dim=1, keepdim=True)
        else:
            probabilities, classes = logits.softmax(dim=1).sort(dim=1, descending=True, stable=True)
        columns = [classes[:, :count].float(), probabilities[:, :count], unknown_scores[:, None]]
        yield batch.rows, torch.cat(columns, dim=1)
