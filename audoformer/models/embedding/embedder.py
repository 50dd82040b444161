"""The pass of an adaptation: every network's embeddings, from the cache or else from the pictures."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from audoformer.data.checking import Scan
from audoformer.data.loaders.decoder import Batch
from audoformer.data.loaders.loader import room_to_hold
from audoformer.data.pictures import Picture
from audoformer.data.sources import File
from audoformer.data.transfer import to_device
from audoformer.models.embedding.embedding_cache import EmbeddingCache, default_folder
from audoformer.models.embedding.encoding import Pass
from audoformer.models.embedding.placing import image_budget
from audoformer.models.libraries.rebuilding import description
from audoformer.models.network import AudoFormer
from audoformer.reporting import Reporter
from audoformer.runtime.processes import Processes
from audoformer.settings import Settings

# Raise it when the same image and weights come to give another embedding.
_VERSION = 1


class Embedder:
    """For `open_images`. Its rows are in the order of the scan's sources."""

    loader: str

    def __init__(
        self,
        networks: Sequence[AudoFormer],
        model: AudoFormer,
        settings: Settings,
        processes: Processes,
        reporter: Reporter,
    ) -> None:
        """The `model` is the one to adapt, which need not be among the `networks` to embed with."""
        self._networks, self._model = networks, model
        self._trained = trained = model if settings.epochs else None
        self._settings, self._processes, self._reporter = settings, processes, reporter
        self._folder = Path(settings.cache_dir).expanduser() if settings.cache_dir else default_folder()
        keeps = settings.cache_dir != "off" and not settings.reference
        self._names = {
            n: _digest(n, n is trained and settings.precision == "int8") for n in networks if keeps
        }
        self._lacking: dict[AudoFormer, set[int]] = {network: set() for network in networks}
        self._caches: dict[AudoFormer, EmbeddingCache] = {}
        self._cached = 0
        self.embeddings: dict[AudoFormer, Tensor] = {}

    def __call__(self, scan: Scan) -> None:
        settings, device, model = self._settings, self._processes.device, self._model
        if len(scan.sources) > settings.batch_size:
            self._reporter.say(f"Reading {len(scan.sources):,} images")
        networks = list(dict.fromkeys([model, *self._networks]))
        stream = Pass(scan, networks, settings, device, self._reporter, self._trained)
        self.loader = "memory" if settings.loader == "memory" else stream.decoder.name
        self.embeddings = {
            n: torch.empty(len(scan.sources), n.backbone.embedding_width) for n in self._networks
        }
        self._caches = self._opened_caches(stream)
        scan.squares = self._room_for_squares(scan, stream)
        if not self._networks and scan.squares is None:
            return scan.check()
        self._encode(scan, stream)
        for whole in [*self.embeddings.values(), *([] if scan.squares is None else [scan.squares])]:
            scan.complete(whole)
        if self._cached:
            self._reporter.say(f"{self._cached:,} embeddings came from the cache, {self._folder}")

    def _opened_caches(self, stream: Pass) -> dict[AudoFormer, EmbeddingCache]:
        # The batch size changes the rounding, and a repeated command should give the same bits.
        arithmetic = f"{self._processes.device.type}-{stream.precision}-{self._settings.batch_size}"
        how = f"{arithmetic}-{stream.decoder.name}-{stream.decoder.examiner.reduced_side}"
        return {
            n: EmbeddingCache(self._folder, f"{name}-{how}", n.backbone.embedding_width, self._reporter)
            for n, name in self._names.items()
        }

    def _room_for_squares(self, scan: Scan, stream: Pass) -> Tensor | None:
        """Training reads them again. So does a review, and a dataset's items can be slow or random."""
        name, device = self._settings.loader, self._processes.device
        if not self._trained and name != "memory" and all(isinstance(s, File) for s in scan.sources):
            return None
        budget = image_budget(self._settings, device) - stream.decoder.held_bytes * (device.type == "cuda")
        return room_to_hold(
            name, len(scan.sources), self._model.preprocessing, device, budget, self._processes
        )

    def _encode(self, scan: Scan, stream: Pass) -> None:
        may_spare = self._caches and scan.squares is None
        examiner = replace(stream.decoder.examiner, is_known=self._is_known if may_spare else None)
        pictures = self._still_needed(scan.pictures(examiner, stream.ahead), scan.squares is not None)
        for batch in stream.batches(pictures):
            if scan.squares is not None:
                positions = to_device(torch.tensor(batch.positions), self._processes.device)
                scan.squares.index_copy_(0, positions, stream.squares(self._model, batch))
            for network, lacking in self._lacking.items():
                if rows := [row for row, at in enumerate(batch.positions) if at in lacking]:
                    keep = partial(self._keep, network, batch._replace(squares=[]), rows)
                    stream.to_host(stream.embeddings(network, batch, rows), keep)
                lacking.difference_update(batch.positions)

    def _is_known(self, content: bytes) -> bool:
        return all(cache.spares_decoding(content) for cache in self._caches.values())

    def _still_needed(self, pictures: Iterator[Picture], holds: bool) -> Iterator[Picture]:
        for picture in pictures:
            needed = holds
            for network, lacking in self._lacking.items():
                cache = self._caches.get(network)
                if cache and (embedding := cache.embedding(picture.finding.content)) is not None:
                    self.embeddings[network].numpy()[picture.position] = embedding
                    self._cached += 1
                else:
                    lacking.add(picture.position)
                    needed = True
            if needed:
                yield picture

    def _keep(self, network: AudoFormer, batch: Batch, rows: list[int], embeddings: Tensor) -> None:
        self.embeddings[network][[batch.positions[row] for row in rows]] = embeddings
        if cache := self._caches.get(network):
            cache.add([batch.findings[row] for row in rows], embeddings.numpy())


def _digest(network: AudoFormer, by_frozen: bool) -> str:
    """Of the backbone alone, so that a run's model shares the cache of the one that it was adapted from."""
    backbone, how = network.backbone, network.preprocessing
    libraries = [version(name) for name in ("torch", "timm", "torchvision", "transformers", "pillow")]
    frozen = backbone.frozen_blocks if by_frozen else None
    facts = _VERSION, libraries, how, how.library, frozen, description(backbone), backbone
    digest = hashlib.sha256(json.dumps(facts, default=repr, sort_keys=True).encode())
    for tensor in (
        *backbone.parameters(),
        *backbone.buffers(),
        *getattr(backbone, "traced_tensors", {}).values(),
    ):
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:32]
