"""Between `transformers`' image processors and our loaders' resize, crop and normalise."""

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

_GREY_LEVELS = 1.01  # by which two resizes that round differently may differ


def preprocessing_of(processor: Any, channels: int = 3) -> Preprocessing:
    """Ours, where it gives the processor's pixels on probe pictures; otherwise, the processor itself."""
    config = config_of(processor)
    transform = transform_by(processor, channels)
    shapes = {transform(picture).shape for picture in _probe_pictures()}
    if len(shapes) > 1:
        raise InputError(NOT_PIXELS)
    shape = shapes.pop()[1:]
    size = max(shape)
    mean, std = (tuple(round(float(value), 7) for value in part) for part in normalisation(transform))
    lengths = [length for length in dict(config.get("size") or {}).values() if isinstance(length, int)]
    sides = {size, *lengths, *(int(length / (config.get("crop_pct") or 1)) for length in lengths)}
    interpolation = Image.Resampling(config.get("resample", 3)).name.lower()
    plain = Preprocessing(size, mean, std, size, interpolation=interpolation)
    for side, keep_aspect, round_crop in itertools.product(sorted(sides), (False, True), (False, True)):
        ours = replace(plain, resize_to=side, keep_aspect=keep_aspect, round_crop=round_crop)
        if side >= size and _gives_the_pixels_of(ours, processor):
            return ours
    return plain.by_library("transformers", config, shape)


def processor_for(how: Preprocessing, original: Mapping[str, Any] | None) -> Any:
    """The model's own processor if it still applies, or one that does what `how` does."""
    statistics = {"image_mean": how.mean, "image_std": how.std, "do_normalize": True}
    size = {"height": how.image_size, "width": how.image_size}
    plain = statistics | {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": how.side} if how.keep_aspect else {"height": how.side, "width": how.side},
        "resample": Image.Resampling[how.interpolation.upper()].value,
        "crop_size": size,
        "do_convert_rgb": len(how.mean) == 3,
    }
    for config in (original, {**original, **statistics}) if original else ():
        if _gives_the_pixels_of(how, processor := processor_named(config)):
            return processor
    if how.library:
        raise InputError("No processor of `transformers` gives this model's pixels. Export it as ONNX.")
    return processor_named(plain)


def default_processor(config: Any) -> Any:
    """For a model whose files have none: that of its family, at the size that its config gives."""
    dino = config.model_type.startswith("dinov2")
    families = transformers.models.auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING
    if not (dino or type(config) in families):
        raise InputError("it has no preprocessor_config.json, and `transformers` knows none for its type.")
    kinds = families[transformers.BitConfig if dino else type(config)]
    options: dict[str, Any] = {}
    size = getattr(getattr(config, "vision_config", config), "image_size", None)
    if dino:  # its family's defaults are another model's
        options = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225), "size": 256}
    elif isinstance(size, int):
        side = size * 8 // 7 if config.model_type == "deit" else size
        short = kinds["pil"]().size.get("shortest_edge") is not None
        lengths = {"shortest_edge": side} if short else {"height": side, "width": side}
        options = {"size": lengths, "crop_size": {"height": size, "width": size}}
    elif size:
        sides = dict(zip(("height", "width"), size, strict=True))
        options = {"size": sides, "crop_size": sides}
    if getattr(config, "num_channels", 3) == 1:
        options |= {"image_mean": [0.5], "image_std": [0.5], "do_convert_rgb": False}
    return kinds["pil"](**options)


def config_of(processor: Any) -> dict[str, Any]:
    return dict(json.loads(processor.to_json_string()))


def _gives_the_pixels_of(how: Preprocessing, processor: Any) -> bool:
    transform = transform_by(processor, len(how.mean))
    for picture in _probe_pictures():
        ours, theirs = how.model_input(picture), transform(picture)
        if ours.shape != theirs.shape or np.abs(ours - theirs).max() > _GREY_LEVELS / (255 * min(how.std)):
            return False
    return True


def _probe_pictures() -> Iterator[Image.Image]:
    """Noise, which shows a shift by one pixel, in shapes whose crops fall on both sides of a half."""
    random = np.random.default_rng(0)
    for width in (61, 62, 63, 64, 29):
        yield Image.fromarray(random.integers(0, 256, (47, width, 3), dtype=np.uint8))
