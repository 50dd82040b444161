"""The streaming pass: an image is decoded once, for every network, while earlier ones are being encoded."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from audoformer.data.checking import Scan
from audoformer.data.loaders.decoder import Batch, Decoder
from audoformer.data.loaders.loader import model_inputs
from audoformer.data.pictures import Picture
from audoformer.data.sampling import centre_crops
from audoformer.models.backbone import joined
from audoformer.models.embedding.placing import image_budget, place
from audoformer.models.int8 import frozen_layers_in
from audoformer.models.network import AudoFormer
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.settings import Settings

# Without gradients, a card holds this many batches in the memory of one, and has fewer launches to wait for.
_BATCHES_ON_A_CARD = 4

Land = Callable[[Tensor], None]


class Pass:
    """Nothing in it waits for the device before the last batch is under way."""

    def __init__(
        self,
        scan: Scan,
        networks: Sequence[AudoFormer],
        settings: Settings,
        device: torch.device,
        reporter: Reporter,
        trained: AudoFormer | None = None,
    ) -> None:
        """The layers that will train in the `trained` model stay out of int8."""
        self._reference, self._device = settings.reference, device
        self.precision = hardware.choose_precision(settings.precision, device)
        for network in networks:
            place(network, settings, device, reporter)
        self._frozen = {n: frozen_layers_in(self.precision, n.backbone, n is trained) for n in networks}
        # A model that trains may hold its pictures in the same budget.
        forms, room = (
            list(dict.fromkeys(n.preprocessing for n in networks)),
            image_budget(settings, device, 0) // (2 if trained else 1),
        )
        self.decoder = Decoder(
            settings.loader, scan.sources, forms, device, reporter, room, settings.reference
        )
        most = settings.batch_size * (_BATCHES_ON_A_CARD if device.type == "cuda" else 1)
        self.batch_size = math.ceil(len(scan.own) / math.ceil(len(scan.own) / most)) if scan.own else 1
        self.ahead = self.decoder.ahead(self.batch_size)
        self._in_flight: deque[tuple[torch.cuda.Event, Tensor, Land]] = deque()

    def batches(self, pictures: Iterator[Picture]) -> Iterator[Batch]:
        """At its end, all that was sent `to_host` has landed."""
        while (batch := self.decoder.batch(pictures, self.batch_size)).positions:
            yield batch
            self._land(wait=False)
        self._land(wait=True)
        self.decoder.release()

    def squares(self, network: AudoFormer, batch: Batch) -> Tensor:
        return batch.squares[self.decoder.forms.index(network.preprocessing)]

    @torch.no_grad()
    def embeddings(self, network: AudoFormer, batch: Batch, rows: Sequence[int] | None = None) -> Tensor:
        how, backbone = network.preprocessing, network.backbone
        chosen = torch.arange(len(batch.positions)) if rows is None else torch.tensor(rows)
        crops = centre_crops(len(chosen), how.margin)
        images = model_inputs(self.squares(network, batch), chosen, crops, how, self._reference)
        with hardware.autocast(self._device, self.precision), self._frozen[network]:
            return joined([backbone.embed(part) for part in backbone.chunks(images)]).float()

    def to_host(self, rows: Tensor, land: Land) -> None:
        if self._device.type != "cuda":
            return land(rows.cpu())
        host = torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True).copy_(rows, non_blocking=True)
        (copied := torch.cuda.Event()).record(torch.cuda.current_stream(self._device))
        self._in_flight.append((copied, host, land))

    def _land(self, wait: bool) -> None:
        while self._in_flight and (wait or self._in_flight[0][0].query()):
            copied, host, land = self._in_flight.popleft()
            if wait:
                copied.synchronize()
            land(host)


class Reduction:
    """For `open_images`: keeps a row for each image, which `reduce` makes of the networks' embeddings."""

    def __init__(
        self,
        networks: Sequence[AudoFormer],
        reduce: Callable[..., Tensor],
        settings: Settings,
        device: torch.device,
        reporter: Reporter,
    ) -> None:
        self._networks, self._reduce, self._device = networks, reduce, device
        self._open = partial(Pass, networks=networks, settings=settings, device=device, reporter=reporter)
        self._skips_bad = settings.skip_bad

    @torch.no_grad()
    def __call__(self, scan: Scan) -> None:
        stream = self._open(scan)
        blank = [torch.zeros(1, n.backbone.embedding_width, device=self._device) for n in self._networks]
        self.rows = torch.empty(len(scan.sources), self._reduce(*blank).shape[1])
        """On the host, in the order of the scan's sources."""
        pictures = scan.pictures(stream.decoder.examiner, stream.ahead, as_listed=True)
        # Once a refusal is certain, the rest are only checked.
        for batch in stream.batches(one for one in pictures if self._skips_bad or not scan.has_bad):
            rows = self._reduce(*(stream.embeddings(network, batch) for network in self._networks))
            stream.to_host(rows, partial(self.rows.__setitem__, torch.tensor(batch.positions)))
        scan.complete(self.rows)
