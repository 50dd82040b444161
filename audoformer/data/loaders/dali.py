"""Decode and squash with DALI: on the GPU if there is one, else the same pipeline on the CPU."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from PIL import Image
from torch import Tensor

from audoformer.data.checking import are_files, map_files
from audoformer.data.decoding import FORMATS, Source, as_shown
from audoformer.data.loaders.base import Loader

_PNG_BIT_DEPTH = 24  # its offset in the file


class DaliLoader(Loader):
    """Batches are handed to the pipeline whole, so DALI's own shuffling, sharding and padding never act."""

    name = "dali"

    def squares(self, batches: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        if not batches:
            return
        files = (
            list(map_files(self._encoded, sources, are_files(sources)))
            for sources in ([self.sources[at] for at in indices.tolist()] for indices in batches)
        )
        pipeline = self._build(lambda: next(files), max(map(len, batches)))
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        for indices in batches:
            (decoded,) = pipeline.run(stream)
            yield torch.from_dlpack(decoded.as_tensor()), torch.arange(len(indices), device=self.device)

    def _encoded(self, source: Source) -> np.ndarray:
        if self.preprocessing.is_plain_squash and isinstance(source, Path):
            return _decodable(source)
        # DALI's other resizes are not Pillow's, so it is given the finished square.
        return _bitmap(Image.fromarray(self.preprocessing.read_square(source)))

    def _build(self, next_files: Callable[[], list[np.ndarray]], batch_size: int) -> Pipeline:
        on_gpu = self.device.type == "cuda"
        pipeline = Pipeline(
            batch_size,
            num_threads=min(8, len(os.sched_getaffinity(0))),
            device_id=self.device.index if on_gpu else None,
            exec_dynamic=True,  # outputs stay valid after the next run, so torch can take them uncopied
        )
        with pipeline:
            images = fn.decoders.image(
                fn.external_source(source=next_files, dtype=types.UINT8),
                device="mixed" if on_gpu else "cpu",
                output_type=types.RGB,
                jpeg_fancy_upsampling=True,
            )
            size = (self.side, self.side)
            pipeline.set_outputs(
                fn.resize(images, size=size, interp_type=types.INTERP_LINEAR, antialias=True)
            )
        return pipeline


def _decodable(path: Path) -> np.ndarray:
    """Bytes that DALI decodes to Pillow's picture.

    DALI cannot read GIF and has its own ideas of transparency, CMYK and 16 bits, so all but plain JPEG and
    plain PNG goes through Pillow first.
    """
    content = path.read_bytes()
    with Image.open(io.BytesIO(content), formats=FORMATS) as image:
        plain_png = image.format == "PNG" and content[_PNG_BIT_DEPTH] == 8 and b"eXIf" not in content
        opaque = image.mode in ("RGB", "L") and not image.has_transparency_data
        if not (opaque and (plain_png or image.format in ("JPEG", "MPO"))):
            return _bitmap(as_shown(image))
    return np.frombuffer(content, dtype=np.uint8)


def _bitmap(image: Image.Image) -> np.ndarray:
    buffer = io.BytesIO()
    image.save(buffer, "BMP")
    return np.frombuffer(buffer.getvalue(), dtype=np.uint8)
