"""Decode and resize JPEGs with DALI: on the GPU if there is one, else the same pipeline on the CPU."""

import io
import mmap
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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
_BYTES_A_PIXEL = 9  # the whole image, in this batch and the last, and one that is being resized
_MAX_ASPECT = 8  # well short of the strips that `Preprocessing.resized` trims first
_END_OF_IMAGE = b"\xff\xd9"

Jpeg = tuple[np.ndarray, tuple[int, int]]
"""A file's bytes, and its width and height."""


class Dali:
    """One pipeline, which runs on a thread of its own so that the model's thread can go on launching work.

    Batches are handed to it whole, so DALI's own shuffling, sharding and padding never act.
    """

    def __init__(
        self, preprocessings: Sequence[Preprocessing], device: torch.device, most_bytes: int
    ) -> None:
        """DALI decodes at full size, so it takes only images of which a batch fits in `most_bytes`."""
        self._preprocessings = preprocessings
        self._device = device
        self._most_pixels = most_bytes // (_BATCH * _BYTES_A_PIXEL)
        self._given_up = mmap.mmap(-1, 1)  # a flag that forked workers see too
        self._pipeline: Pipeline | None = None
        self._thread = ThreadPoolExecutor(1)

    def takes(self, image: Image.Image, content: Content) -> bool:
        """Whether DALI would give this file the pixels that Pillow gives it.

        It converts CMYK in its own way, reads no orientation from XMP, and fills a cut file with grey.
        """
        if self._given_up[0] or image.format not in ("JPEG", "MPO") or image.mode not in ("RGB", "L"):
            return False
        if not all(preprocessing.is_plain_resize for preprocessing in self._preprocessings):
            return False
        resized = [preprocessing.resized_lengths(*image.size) for preprocessing in self._preprocessings]
        return (
            max(width * height for width, height in [image.size, *resized]) <= self._most_pixels
            and max(image.size) <= _MAX_ASPECT * min(image.size)
            and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            and content.seek(-2, io.SEEK_END) + 2 <= LARGEST_FOR_DALI
            and content.read() == _END_OF_IMAGE
        )

    def start(self, jpegs: Sequence[Jpeg]) -> Future[list[Any]]:
        """Start to decode these JPEGs. `pixels_of` waits for them."""
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        return self._thread.submit(self._decode, jpegs, stream)

    def pixels_of(self, started: Future[list[Any]]) -> dict[Preprocessing, Tensor]:
        """For each preprocessing, [N, side, side, 3] bytes. This raises if DALI failed."""
        parts = started.result()
        return {
            preprocessing: torch.cat([torch.from_dlpack(outputs[index].as_tensor()) for outputs in parts])
            for index, preprocessing in enumerate(self._preprocessings)
        }

    def give_up(self) -> None:
        """Leave all further files to Pillow."""
        self._given_up[0] = 1

    def release(self) -> None:
        """Hand DALI's memory back. A later batch builds the pipeline again."""
        self._thread.submit(setattr, self, "_pipeline", None).result()  # after any work that was started
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # it may still be reading the outputs
            backend.ReleaseUnusedMemory()  # type: ignore[attr-defined, unused-ignore]

    def _decode(self, jpegs: Sequence[Jpeg], stream: Any) -> list[Any]:
        pipeline = self._pipeline or self._build()
        self._pipeline = None  # any error ends a pipeline for good
        parts = [
            pipeline.run(stream, **self._inputs(jpegs[start : start + _BATCH]))
            for start in range(0, len(jpegs), _BATCH)
        ]
        self._pipeline = pipeline
        return parts

    def _inputs(self, jpegs: Sequence[Jpeg]) -> dict[str, object]:
        """The pipeline's inputs by their names. DALI wants each size as a height and a width."""
        inputs: dict[str, object] = {"encoded": [content for content, _ in jpegs]}
        for index, preprocessing in enumerate(self._preprocessings):
            narrowed, resized, corners = [], [], []
            for _, (width, height) in jpegs:
                new_width, new_height = preprocessing.resized_lengths(width, height)
                narrowed.append((height, new_width))
                resized.append((new_height, new_width))
                corners.append(
                    (preprocessing.square_offset(new_height), preprocessing.square_offset(new_width))
                )
            inputs[f"narrowed{index}"] = np.array(narrowed, np.float32)
            inputs[f"resized{index}"] = np.array(resized, np.float32)
            inputs[f"corner{index}"] = np.array(corners, np.int32)
        return inputs

    def _build(self) -> Pipeline:
        on_gpu = self._device.type == "cuda"
        pipeline = Pipeline(
            _BATCH,
            num_threads=min(8, usable_cores()),
            device_id=self._device.index if on_gpu else None,
            prefetch_queue_depth=1,  # `run` takes its inputs only at this depth; the thread works ahead
            exec_dynamic=True,  # outputs stay valid after the next run, so torch can take them uncopied
        )
        with pipeline:
            decoded = fn.decoders.image(
                fn.external_source(name="encoded"),
                device="mixed" if on_gpu else "cpu",
                output_type=types.RGB,
                adjust_orientation=False,
                jpeg_fancy_upsampling=True,
                # An A100's or H100's hardware decoder takes a part of each batch, and gives other pixels.
                hw_decoder_load=0.0,
            )
            outputs = []
            for index, preprocessing in enumerate(self._preprocessings):
                images = decoded
                interpolation = _FILTERS[preprocessing.interpolation]
                # One axis at a time, as in Pillow, which rounds and clips a cubic's overshoot in between.
                for name in (f"narrowed{index}", f"resized{index}"):
                    size = fn.external_source(name=name)
                    images = fn.resize(images, size=size, interp_type=interpolation, antialias=True)
                corner = fn.external_source(name=f"corner{index}")
                shape = preprocessing.side, preprocessing.side
                outputs.append(
                    fn.slice(images, start=corner, shape=shape, axes=(0, 1), out_of_bounds_policy="pad")
                )
            pipeline.set_outputs(*outputs)
        return pipeline
