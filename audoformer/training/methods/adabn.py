"""AdaBN (Li et al., 2016): every BatchNorm layer takes the target's statistics, and no weight trains."""

import torch
from torch import Tensor

from audoformer.errors import InputError
from audoformer.models.fingerprint import in_eval_mode
from audoformer.models.normalisation import (
    Statistics,
    has_statistics,
    statistics_of_each_image,
    visiting_layers,
)
from audoformer.training.methods.base import Adaptation, Step


class AdaBN(Adaptation):
    name = "adabn"
    title = "AdaBN"
    needs_pixels = True

    def start(self) -> None:
        if not has_statistics(self.model):
            raise InputError("--method adabn renews BatchNorm's statistics, and this model has none.")
        self.model.requires_grad_(False)
        self.images_seen = 0

    @torch.no_grad()
    def losses(self, step: Step) -> None:
        images = step.pixels()
        self.images_seen += len(images)
        share = len(images) / self.images_seen  # 1 at first, which discards the source's statistics

        def pool_statistics(inputs: Tensor, buffers: Statistics) -> None:
            means, variances = statistics_of_each_image(inputs)
            mean = buffers.mean.lerp(means.mean(dim=0), share)
            of_earlier_images = buffers.variance + (buffers.mean - mean).square()
            of_this_batch = (variances + (means - mean).square()).mean(dim=0)
            buffers.mean.copy_(mean)
            buffers.variance.copy_(of_earlier_images.lerp(of_this_batch, share))

        # Every process runs the whole batch, so all end with the same statistics.
        with in_eval_mode(self.model), visiting_layers(self.model, pool_statistics):
            self.model(images)
