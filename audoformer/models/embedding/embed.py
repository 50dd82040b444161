"""From batches of images to embeddings."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from audoformer.data.loaders.batches import Batch, Batches, model_inputs
from audoformer.data.sampling import centre_crops
from audoformer.data.transfer import to_host
from audoformer.models.backbone import joined
from audoformer.models.embedding.disk_cache import DiskCache, open_cache
from audoformer.models.encoder import Encoder
from audoformer.models.fingerprint import Fingerprint, depends_on_batch, in_eval_mode
from audoformer.models.folding import folded_convolutions
from audoformer.models.int8 import frozen_layers_in
from audoformer.models.vit_backbone import ViTBackbone
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.settings import Settings

_IMAGES_THAT_REPAY_A_COPY = 256  # of the weights, in bf16 or with BatchNorm folded in


def embed(
    models: Sequence[Encoder],
    batches: Batches,
    settings: Settings,
    reporter: Reporter,
    fingerprints: Sequence[Fingerprint] | None = None,
    to_train: Encoder | None = None,
    postponed: Encoder | None = None,
) -> list[Tensor]:
    """For each model, an [images, width] tensor on the CPU. Under `torchrun`, each process gets every row.

    The rows of images that cannot be read are NaN. With the models' `fingerprints`, embeddings come from the
    disk cache if they are there, and are added to it if not. The `postponed` model does not run, so its rows
    are NaN too, except for those that were cached.

    `to_train` is the model that is going to be fine-tuned, if any. It matters only to --precision int8.
    """
    tables = []
    for index, model in enumerate(models):
        encoder = BatchEncoder(model, batches, settings, reporter, will_train=model is to_train)
        width = model.backbone.embedding_width
        cache = None
        if fingerprints:
            conditions = [batches.decoded_by, encoder.arithmetic]
            cache = open_cache(model.backbone, fingerprints[index], (width,), conditions, settings, reporter)
        embeddings = torch.full((batches.image_count, width), torch.nan)
        tables.append(_EmbeddingTable(encoder, cache, embeddings))

    def is_cached(content: bytes) -> bool:
        return all(table.cache and table.cache.get(content) is not None for table in tables)

    def new_embeddings() -> Iterator[tuple[tuple[_EmbeddingTable, dict[int, bytes | None]], Tensor]]:
        for batch in batches.read(is_cached if tables else None):
            for model, table in zip(models, tables, strict=True):
                places = table.fill_from_cache(batch)
                if places and model is not postponed:
                    keys = {batch.rows[place]: _cache_key(batch, place) for place in places}
                    yield (table, keys), table.encoder(batch, places)

    for (table, keys), embeddings in to_host(new_embeddings()):
        table.add(keys, embeddings)

    for table in tables:
        batches.share_results(table.embeddings)
        if table.cache and table.from_cache:
            reporter.say(f"{table.from_cache:,} embeddings came from the cache, {table.cache.folder}")
    return [table.embeddings for table in tables]


class BatchEncoder:
    """Runs one model's backbone on the centre crops of each batch, in the precision that was asked for."""

    def __init__(
        self,
        model: Encoder,
        batches: Batches,
        settings: Settings,
        reporter: Reporter,
        will_train: bool = False,
    ) -> None:
        """This moves the backbone to the device. If it `will_train`, only its frozen layers may use int8."""
        device = batches.device
        precision = hardware.choose_precision(settings.precision, device)
        backbone = model.backbone
        if backbone.device != device:  # even a move of nothing takes a tenth of one image's time
            backbone.to(device)
        backbone.reference = settings.reference
        if depends_on_batch(backbone):
            reporter.warn(
                "The model has BatchNorm layers with no running statistics, as Tent leaves them. So an "
                "image's result depends on the other images in its batch, and on --batch-size."
            )
        is_worth_a_copy = batches.image_count >= _IMAGES_THAT_REPAY_A_COPY and not settings.reference
        # Autocast keeps a ViT's residual stream in fp32, which costs a card about a third of its speed. Other
        # models stay with autocast, since their code may not bear weights of another type.
        is_vit_on_a_card = device.type == "cuda" and isinstance(backbone, ViTBackbone)
        self._has_bf16_weights = is_worth_a_copy and is_vit_on_a_card and precision == "bf16"
        if self._has_bf16_weights:
            backbone = copy.deepcopy(backbone).to(torch.bfloat16)
        self._convolutions = folded_convolutions(backbone) if is_worth_a_copy else nullcontext()
        self._backbone = backbone
        self._preprocessing = model.preprocessing
        self._device = device
        self._autocast_to = "fp32" if self._has_bf16_weights else precision
        self._int8_layers = frozen_layers_in(precision, backbone, will_train)

        int8_blocks = backbone.frozen_blocks if will_train and precision == "int8" else None
        self.arithmetic = [device.type, precision, self._has_bf16_weights, int8_blocks, settings.batch_size]
        """All that decides how the embeddings are rounded. A repeated command should give the same bits."""

    @torch.no_grad()
    def __call__(self, batch: Batch, places: Sequence[int] | None = None) -> Tensor:
        """The embeddings, on the device, of the images at these `places` in the batch, or of them all."""
        backbone = self._backbone
        preprocessing = self._preprocessing
        chosen = torch.arange(len(batch.rows)) if places is None else torch.tensor(places)
        crops = centre_crops(len(chosen), preprocessing.margin)
        images = model_inputs(batch.pixels[preprocessing], chosen, crops, preprocessing, backbone.reference)
        if self._has_bf16_weights:
            images = images.bfloat16()
        with (
            in_eval_mode(backbone),
            self._convolutions,
            hardware.autocast(self._device, self._autocast_to),
            self._int8_layers,
        ):
            return joined([backbone.embed(part) for part in backbone.chunks(images)]).float()


class _EmbeddingTable:
    """One model's embeddings, while they are being filled in."""

    def __init__(self, encoder: BatchEncoder, cache: DiskCache | None, embeddings: Tensor) -> None:
        self.encoder = encoder
        self.cache = cache
        self.embeddings = embeddings
        self.from_cache = 0

    def fill_from_cache(self, batch: Batch) -> list[int]:
        """Take what the cache has for a batch. Returns the places of the images that are still to encode."""
        for row, info in batch.cached.items():
            self._take(row, info.content)
        return [
            place for place, row in enumerate(batch.rows) if not self._take(row, _cache_key(batch, place))
        ]

    def add(self, keys: dict[int, bytes | None], embeddings: Tensor) -> None:
        """Store new embeddings. `keys` has the row of each, in order, and its key in the cache."""
        self.embeddings[list(keys)] = embeddings
        if self.cache:
            has_key = [key is not None for key in keys.values()]
            self.cache.add([key for key in keys.values() if key is not None], embeddings.numpy()[has_key])

    def _take(self, row: int, key: bytes | None) -> bool:
        values = self.cache.get(key) if self.cache and key else None
        if values is None:
            return False
        self.embeddings.numpy()[row] = values
        self.from_cache += 1
        return True


def _cache_key(batch: Batch, place: int) -> bytes | None:
    """The key of an image's embedding, or None if it may not be cached."""
    if not batch.infos or batch.infos[place].problem:
        return None
    info = batch.infos[place]
    if info.warning or info.digest != info.content:
        # A file is not decoded if its own hash is a key. This one has to be, so that it says the same again.
        return hashlib.sha256(info.content).digest()
    return info.content
