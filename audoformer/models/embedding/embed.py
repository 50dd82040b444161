"""From batches of images to embeddings."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.data.loaders.batches import Batch, Batches, model_inputs
from audoformer.data.sampling import centre_crops
from audoformer.data.single_image import ImageInfo
from audoformer.data.transfer import to_host
from audoformer.models.backbone import joined
from audoformer.models.embedding.embedding_cache import EmbeddingCache, default_folder
from audoformer.models.fingerprint import Encoder, Fingerprint, in_eval_mode
from audoformer.models.int8 import frozen_layers_in
from audoformer.models.libraries.rebuilding import description
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.settings import Settings


class BatchEncoder:
    """Runs one model's backbone on the centre crops of a batch, in the precision that was asked for."""

    def __init__(
        self, model: Encoder, settings: Settings, device: torch.device, will_train: bool = False
    ) -> None:
        """This moves the backbone to the device. If it `will_train`, only its frozen layers may use int8."""
        self._backbone = model.backbone.to(device)
        self._backbone.reference = settings.reference
        self._preprocessing = model.preprocessing
        self._device = device
        self._precision = hardware.choose_precision(settings.precision, device)
        self._int8_layers = frozen_layers_in(self._precision, self._backbone, will_train)
        # The batch size changes the rounding too, and a repeated command should give the same bits.
        self.arithmetic = f"{device.type}, {self._precision}, {settings.batch_size}"
        """Names all that decides how the embeddings are rounded."""
        if will_train and self._precision == "int8":
            self.arithmetic += f", in {self._backbone.frozen_blocks} blocks"

    @torch.no_grad()
    def __call__(self, batch: Batch, places: Sequence[int] | None = None) -> Tensor:
        """The embeddings, on the device, of the images at these `places` in the batch, or of them all."""
        backbone = self._backbone
        preprocessing = self._preprocessing
        chosen = torch.arange(len(batch.rows)) if places is None else torch.tensor(places)
        crops = centre_crops(len(chosen), preprocessing.margin)
        images = model_inputs(batch.pixels[preprocessing], chosen, crops, preprocessing, backbone.reference)
        with in_eval_mode(backbone), hardware.autocast(self._device, self._precision), self._int8_layers:
            return joined([backbone.embed(part) for part in backbone.chunks(images)]).float()


class _Result(NamedTuple):
    """Says where a tensor of new embeddings belongs."""

    model_index: int
    rows: list[int]
    infos: list[ImageInfo]


def embed(
    models: Sequence[Encoder],
    batches: Batches,
    settings: Settings,
    reporter: Reporter,
    fingerprints: Sequence[Fingerprint] | None = None,
    to_train: Encoder | None = None,
) -> list[Tensor]:
    """For each model, an [images, width] tensor on the CPU. Under `torchrun`, each process gets every row.

    The rows of images that cannot be read are left unset. With the models' `fingerprints`, the embeddings of
    a first reading come from the disk cache if they are there, and are added to it if not.

    `to_train` is the model that is going to be fine-tuned, if any. It matters only to --precision int8.
    """
    encoders = [BatchEncoder(model, settings, batches.device, model is to_train) for model in models]
    tables = [torch.empty(batches.image_count, model.backbone.embedding_width) for model in models]
    caches = []
    folder = Path(settings.cache_dir).expanduser() if settings.cache_dir else default_folder()
    if fingerprints and batches.decoded_by and settings.cache_dir != "off" and not settings.reference:
        for model, encoder, mark in zip(models, encoders, fingerprints, strict=True):
            libraries = [version(name) for name in ("torch", "timm", "torchvision", "transformers", "pillow")]
            facts = libraries, encoder.arithmetic, batches.decoded_by, mark.encoder_digest
            text = json.dumps(
                [facts, description(model.backbone), model.backbone], default=repr, sort_keys=True
            )
            name = hashlib.sha256(text.encode()).hexdigest()[:32]
            caches.append(EmbeddingCache(folder, name, model.backbone.embedding_width, reporter))
    from_cache = 0

    def is_cached(content: bytes) -> bool:
        return all(cache.spares_decoding(content) for cache in caches)

    def take_from_cache(model_index: int, row: int, info: ImageInfo) -> bool:
        nonlocal from_cache
        embedding = caches[model_index].embedding(info.content)
        if embedding is not None:
            tables[model_index].numpy()[row] = embedding
            from_cache += 1
        return embedding is not None

    def new_embeddings() -> Iterator[tuple[_Result, Tensor]]:
        for batch in batches.read(is_cached if caches else None):
            for index, encode in enumerate(encoders):
                for row, info in batch.cached.items():
                    take_from_cache(index, row, info)
                places = list(range(len(batch.rows)))
                if caches:
                    places = [
                        at for at in places if not take_from_cache(index, batch.rows[at], batch.infos[at])
                    ]
                if places:
                    infos = [batch.infos[at] for at in places] if caches else []
                    yield _Result(index, [batch.rows[at] for at in places], infos), encode(batch, places)

    for result, embeddings in to_host(new_embeddings()):
        tables[result.model_index][result.rows] = embeddings
        if caches:
            caches[result.model_index].add(result.infos, embeddings.numpy())
    for table in tables:
        batches.share_results(table)
    if from_cache:
        reporter.say(f"{from_cache:,} embeddings came from the cache, {folder}")
    return tables
