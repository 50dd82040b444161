"""Recognise the model files that cannot be read, and say what to give instead."""

import re
import zipfile
from collections.abc import Collection
from pathlib import Path

from audoformer.errors import InputError
from audoformer.models.libraries.model_files import ModelFiles

_ADVICE_FOR_EXPORTS = "Give the PyTorch model that it was made from."
_ADVICE_FOR_TENSORFLOW = (
    "Only PyTorch models can be adapted: load its weights into a module, and give that in Python."
)
# Each text below completes the message "it is ...".
BY_SUFFIX = {
    (".onnx", ".ort"): f"an ONNX file, which cannot be trained. {_ADVICE_FOR_EXPORTS}",
    (".pt2", ".pte"): f"an exported program, which could run code when it is opened. {_ADVICE_FOR_EXPORTS}",
    (".engine", ".plan"): f"a TensorRT engine, which cannot be trained. {_ADVICE_FOR_EXPORTS}",
    (".mlmodel",): f"a Core ML file, which cannot be trained. {_ADVICE_FOR_EXPORTS}",
    (".h5", ".hdf5", ".keras", ".pb", ".tflite"): f"a Keras or TensorFlow file. {_ADVICE_FOR_TENSORFLOW}",
}
_FASTAI = (
    "a fastai file, whose layers only fastai can build. In Python, load the learner, and give `learn.model` "
    "with the image_size, mean and std that it was trained with, and `learn.dls.vocab` as a file of classes."
)
_ULTRALYTICS = (
    "an Ultralytics model, whose layers only Ultralytics can build. In Python, give a classifier as "
    "`YOLO(file).model`, with its image_size, mean=0 and std=1."
)
_OPEN_CLIP = (
    "an OpenCLIP model, which only `open_clip` can build. Give a copy in `transformers`' format, which has a "
    "config.json, such as google/siglip-base-patch16-224 or laion/CLIP-ViT-B-32-laion2B-s34B-b79K."
)
# For a folder that has no config.json.
_BY_FILE_IN_FOLDER = {
    "open_clip_config.json": _OPEN_CLIP,
    "saved_model.pb": f"a TensorFlow SavedModel. {_ADVICE_FOR_TENSORFLOW}",
    "model.onnx": f"an ONNX model, which cannot be trained. {_ADVICE_FOR_EXPORTS}",
    "modules.json": "a sentence-transformers model. Give the folder in it that has a config.json.",
}
_BY_PACKAGE = {
    r"fastai\.|fastcore\.": _FASTAI,
    r"ultralytics\.|models\.yolo\.": _ULTRALYTICS,
}


def refuse_folder(files: ModelFiles) -> None:
    """Raise if a folder without a config.json is in a format that we know."""
    for file, what in _BY_FILE_IN_FOLDER.items():
        if files.find(file):
            raise InputError(f"it is {what}")


def refuse_file(file: Path) -> None:
    """Raise if the file's name or its first bytes show that it is no PyTorch checkpoint."""
    for suffixes, what in BY_SUFFIX.items():
        if file.suffix.lower() in suffixes:
            raise InputError(f"it is {what}")
    with file.open("rb") as content:
        start = content.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{file.name} is a Git LFS pointer, and not the weights. Run `git lfs pull`.")
    if start.startswith(b"PK") and zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise InputError(f"it is a TorchScript file, which hides its layers. {_ADVICE_FOR_EXPORTS}")


def refuse_objects(classes: Collection[str]) -> None:
    """Raise if any of these qualified class names is from fastai or Ultralytics."""
    for package, what in _BY_PACKAGE.items():
        if any(re.match(package, name) for name in classes):
            raise InputError(f"it is {what}")


def refuse_keys(keys: Collection[str]) -> None:
    """Raise for fastai's `learn.save(with_opt=False)`, which only the keys of its head give away."""
    if {"1.2.running_mean", "1.4.weight", "1.8.weight"} <= set(keys):
        raise InputError(f"it is {_FASTAI}")
