"""Decode and resize JPEGs with DALI: on the GPU if there is one, else the same pipeline on the CPU."""

import io
import mmap
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, backend, fn, types
from PIL import ExifTags, Image
from torch import Tensor

from audoformer.data.preprocessing import Preprocessing
from audoformer.data.single_image import LARGEST_FOR_DALI
from audoformer.data.sources import Content
from audoformer.runtime.launch import usable_cores

_FILTERS = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC, "lanczos": types.INTERP_LANCZOS3}
_BATCH = 64
_BYTES_A_PIXEL = 9  # the whole picture, in this batch and the last, and one that is being resized
_MAX_ASPECT = 8  # well short of the strips that `Preprocessing.resized` trims first
_END_OF_IMAGE = b"\xff\xd9"

Jpeg = tuple[np.ndarray, tuple[int, int]]
"""A file's bytes, and its width and height."""


class Dali:
    """Batches are handed to the pipeline whole, so DALI's own shuffling, sharding and padding never act."""

    def __init__(self, forms: Sequence[Preprocessing], device: torch.device, room: int) -> None:
        """It decodes at full size, so it takes only pictures of which a batch fits `room` bytes."""
        self._forms = forms
        self._device = device
        self._most_pixels = room // (_BATCH * _BYTES_A_PIXEL)
        self._given_up = mmap.mmap(-1, 1)  # which forked workers see too

    def takes(self, image: Image.Image, content: Content) -> bool:
        """It has its own ideas of CMYK, reads no orientation from XMP, and fills a cut file with grey."""
        if self._given_up[0] or not (image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")):
            return False
        sizes = [image.size, *(how.resized_lengths(*image.size) for how in self._forms)]
        return (
            all(how.is_plain_resize for how in self._forms)
            and max(width * height for width, height in sizes) <= self._most_pixels
            and max(image.size) <= _MAX_ASPECT * min(image.size)
            and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            and content.seek(-2, io.SEEK_END) + 2 <= LARGEST_FOR_DALI
            and content.read() == _END_OF_IMAGE
        )

    def decode(self, jpegs: Sequence[Any]) -> dict[Preprocessing, Tensor]:
        """[N, side, side, 3] bytes for each form, from one decoding."""
        try:
            parts = [self._run(jpegs[start : start + _BATCH]) for start in range(0, len(jpegs), _BATCH)]
        except (RuntimeError, MemoryError):  # any error ends a pipeline for good
            self.release()
            raise
        return dict(zip(self._forms, map(torch.cat, zip(*parts, strict=True)), strict=True))

    def give_up(self) -> None:
        self._given_up[0] = 1

    def release(self) -> None:
        """Hand its memory back. A later batch builds the pipeline again."""
        if vars(self).pop("_pipeline", None) is not None and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # which may still be reading its outputs
            backend.ReleaseUnusedMemory()  # type: ignore[attr-defined, unused-ignore]

    def _run(self, jpegs: Sequence[Jpeg]) -> list[Tensor]:
        inputs: dict[str, object] = {"encoded": [content for content, _ in jpegs]}
        for at, how in enumerate(self._forms):
            resized = [how.resized_lengths(*size)[::-1] for _, size in jpegs]
            narrowed = [(size[1], width) for (_, size), (_, width) in zip(jpegs, resized, strict=True)]
            corners = [[how.crop_start(length) - how.margin // 2 for length in size] for size in resized]
            inputs[f"narrowed{at}"], inputs[f"resized{at}"] = np.array([narrowed, resized], np.float32)
            inputs[f"corner{at}"] = np.array(corners, np.int32)
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        return [torch.from_dlpack(output.as_tensor()) for output in self._pipeline.run(stream, **inputs)]

    @cached_property
    def _pipeline(self) -> Pipeline:
        on_gpu = self._device.type == "cuda"
        pipeline = Pipeline(
            _BATCH,
            num_threads=min(8, usable_cores()),
            device_id=self._device.index if on_gpu else None,
            prefetch_queue_depth=1,  # the workers read ahead, and the card queues the model's work
            exec_dynamic=True,  # outputs stay valid after the next run, so torch can take them uncopied
        )
        with pipeline:
            pictures = fn.decoders.image(
                fn.external_source(name="encoded"),
                device="mixed" if on_gpu else "cpu",
                output_type=types.RGB,
                adjust_orientation=False,
                jpeg_fancy_upsampling=True,
            )
            squares = []
            for at, how in enumerate(self._forms):
                images = pictures
                # An axis at a time, as Pillow does, which rounds and clips a cubic's overshoot in between.
                for name in (f"narrowed{at}", f"resized{at}"):
                    size = fn.external_source(name=name)
                    images = fn.resize(
                        images, size=size, interp_type=_FILTERS[how.interpolation], antialias=True
                    )
                corner, shape = fn.external_source(name=f"corner{at}"), (how.side, how.side)
                squares.append(
                    fn.slice(images, start=corner, shape=shape, axes=(0, 1), out_of_bounds_policy="pad")
                )
            pipeline.set_outputs(*squares)
        return pipeline
