"""Recognise the model files that cannot be read, and say what to give instead."""

import re
import zipfile
from collections.abc import Collection
from pathlib import Path

from audoformer.errors import InputError

_ORIGINAL = "Give the PyTorch model that it was made from."
_CONVERTED = "Only PyTorch models can be adapted: load its weights into a module, and give that in Python."
_BY_SUFFIX = {
    (".onnx", ".ort"): f"an ONNX file, which cannot be trained. {_ORIGINAL}",
    (".pt2", ".pte"): f"an exported program, which could run code when it is opened. {_ORIGINAL}",
    (".engine", ".plan"): f"a TensorRT engine, which cannot be trained. {_ORIGINAL}",
    (".mlmodel",): f"a Core ML file, which cannot be trained. {_ORIGINAL}",
    (".h5", ".hdf5", ".keras", ".pb", ".tflite"): f"a Keras or TensorFlow file. {_CONVERTED}",
}
_FASTAI = (
    "a fastai file, whose layers only fastai can build. In Python, load the learner, and give `learn.model` "
    "with the image_size, mean and std that it was trained with, and `learn.dls.vocab` as a file of classes."
)
_ULTRALYTICS = (
    "an Ultralytics model, whose layers only Ultralytics can build. In Python, give a classifier as "
    "`YOLO(file).model`, with its image_size, mean=0 and std=1."
)
_BY_PACKAGE = {
    r"fastai\.|fastcore\.": _FASTAI,
    r"ultralytics\.|models\.yolo\.": _ULTRALYTICS,
}


def refuse_file(file: Path) -> None:
    for suffixes, what in _BY_SUFFIX.items():
        if file.suffix.lower() in suffixes:
            raise InputError(f"it is {what}")
    with file.open("rb") as content:
        start = content.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{file.name} is a Git LFS pointer, and not the weights. Run `git lfs pull`.")
    if start.startswith(b"PK") and zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise InputError(f"it is a TorchScript file, which hides its layers. {_ORIGINAL}")


def refuse_objects(classes: Collection[str]) -> None:
    """By the qualified names of the classes in a pickle."""
    for package, what in _BY_PACKAGE.items():
        if any(re.match(package, name) for name in classes):
            raise InputError(f"it is {what}")


def refuse_keys(keys: Collection[str]) -> None:
    """`learn.save(with_opt=False)` leaves only the layout of fastai's head to go by."""
    if {"1.2.running_mean", "1.4.weight", "1.8.weight"} <= set(keys):
        raise InputError(f"it is {_FASTAI}")
