"""The functions that use a model as it is."""

import warnings
from pathlib import Path

import torch

from audoformer.errors import InputError
from audoformer.jobs.arguments import Data, Location, Model, Setting
from audoformer.jobs.classifying import Classifying
from audoformer.models.network import AudoFormer
from audoformer.reporting import Reporter
from audoformer.runs.destination import Destination
from audoformer.runs.export import export_model, require_not_original
from audoformer.runs.folder import FILES, holds_run
from audoformer.runs.inputs import input_files, require_apart
from audoformer.runs.names import ANALYSIS
from audoformer.runs.opening import open_model
from audoformer.runs.predictions import (
    PREDICTED,
    Prediction,
    save_predictions,
)
from audoformer.runs.scores import Scores, score
from audoformer.runtime.launch import is_writer
from audoformer.settings import given
from audoformer.training.methods import choose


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
    classifying = Classifying(model, choose(settings, None, "predict"), Reporter(quiet))
    images, rows = classifying.predictions(data, "required")
    position = {name: at for at, name in enumerate(images.classes)}
    predicted = torch.tensor([position.get(row.label, -1) for row in rows])
    scores = score(predicted, images.labels[images.listed_order], images.classes)
    assert scores is not None
    return scores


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
        data: the images, which may also be one PIL image or array, or a list of them. Labels are ignored.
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
    classifying = Classifying(model, choose(settings, None, "predict"), Reporter(quiet))
    rows = list(classifying.predictions(data, "ignored", top_k and int(top_k))[1])
    if out is not None and is_writer():
        save_predictions(destination, file.name, rows)
    return rows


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
