"""Convert between an image processor of `transformers` and our `Preprocessing`."""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import transformers
from PIL import Image

from audoformer.data.library_transforms import NOT_PIXELS, normalisation, processor_named, transform_by
from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError

_TOLERANCE = 1.01  # grey levels out of 255, by which two resizes may differ through rounding


def preprocessing_of(processor: Any, channels: int = 3) -> Preprocessing:
    """A plain resize and crop that gives the processor's pixels, found by trying the likely ones.

    If none does, the `Preprocessing` calls the processor itself, which is slower.
    """
    config = config_of(processor)
    transform = transform_by(processor, channels)
    shapes = {transform(picture).shape for picture in _probe_pictures()}
    if len(shapes) > 1:
        raise InputError(NOT_PIXELS)
    shape = shapes.pop()[1:]
    size = max(shape)
    mean, std = (tuple(round(float(value), 7) for value in part) for part in normalisation(transform))

    # Processors differ in which of their lengths is the resize, so each one is tried.
    lengths = [length for length in dict(config.get("size") or {}).values() if isinstance(length, int)]
    crop_pct = config.get("crop_pct") or 1
    sides = {size, *lengths, *(int(length / crop_pct) for length in lengths)}
    interpolation = Image.Resampling(config.get("resample", 3)).name.lower()
    plain = Preprocessing(size, mean, std, size, interpolation=interpolation)
    for side, keep_aspect, round_crop in itertools.product(sorted(sides), (False, True), (False, True)):
        ours = replace(plain, resize_to=side, keep_aspect=keep_aspect, round_crop=round_crop)
        if side >= size and _gives_the_pixels_of(ours, processor):
            return ours
    return plain.by_library("transformers", config, shape)


def processor_for(preprocessing: Preprocessing, original: Mapping[str, Any] | None) -> Any:
    """The processor to export: the `original` one if it still gives the same pixels, or else a new one."""
    statistics = {"image_mean": preprocessing.mean, "image_std": preprocessing.std, "do_normalize": True}
    if original:
        for candidate in (original, {**original, **statistics}):
            processor = processor_named(candidate)
            if _gives_the_pixels_of(preprocessing, processor):
                return processor
    if preprocessing.library:
        raise InputError("No processor of `transformers` gives this model's pixels. Export it as ONNX.")
    side = preprocessing.side
    # BiT's processor can do any plain resize and crop.
    config = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": side} if preprocessing.keep_aspect else {"height": side, "width": side},
        "resample": Image.Resampling[preprocessing.interpolation.upper()].value,
        "crop_size": {"height": preprocessing.image_size, "width": preprocessing.image_size},
        "do_convert_rgb": len(preprocessing.mean) == 3,
    }
    return processor_named(config | statistics)


def default_processor(config: Any) -> Any:
    """A processor for a model whose files have none: its family's, at the size in its config."""
    is_dinov2 = config.model_type.startswith("dinov2")
    families = transformers.models.auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING
    if not (is_dinov2 or type(config) in families):
        raise InputError("it has no preprocessor_config.json, and `transformers` knows none for its type.")
    processor_class = families[transformers.BitConfig if is_dinov2 else type(config)]["pil"]
    options: dict[str, Any] = {}
    size = getattr(getattr(config, "vision_config", config), "image_size", None)
    if is_dinov2:  # it borrows BiT's processor, whose defaults are not its own
        options = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225), "size": 256}
    elif isinstance(size, int):
        side = size * 8 // 7 if config.model_type == "deit" else size
        keeps_aspect = processor_class().size.get("shortest_edge") is not None
        lengths = {"shortest_edge": side} if keeps_aspect else {"height": side, "width": side}
        options = {"size": lengths, "crop_size": {"height": size, "width": size}}
    elif size:
        sides = dict(zip(("height", "width"), size, strict=True))
        options = {"size": sides, "crop_size": sides}
    if getattr(config, "num_channels", 3) == 1:
        options |= {"image_mean": [0.5], "image_std": [0.5], "do_convert_rgb": False}
    return processor_class(**options)


def config_of(processor: Any) -> dict[str, Any]:
    return dict(json.loads(processor.to_json_string()))


def _gives_the_pixels_of(preprocessing: Preprocessing, processor: Any) -> bool:
    transform = transform_by(processor, len(preprocessing.mean))
    tolerance = _TOLERANCE / (255 * min(preprocessing.std))
    for picture in _probe_pictures():
        ours = preprocessing.model_input(picture)
        theirs = transform(picture)
        if ours.shape != theirs.shape or np.abs(ours - theirs).max() > tolerance:
            return False
    return True


def _probe_pictures() -> Iterator[Image.Image]:
    """Pictures of noise, in which a shift by one pixel shows. Their widths make a crop round both ways."""
    random = np.random.default_rng(0)
    for width in (61, 62, 63, 64, 29):
        yield Image.fromarray(random.integers(0, 256, (47, width, 3), dtype=np.uint8))
