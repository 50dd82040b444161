"""Trains the labelling network on episodes, through the head that its labels give."""

import math
import random

import torch
import torch.nn.functional as F

from audoformer.core.features import standardised
from audoformer.core.head import fit_head
from audoformer.core.propagation import Propagation
from benchmarks.suite.episodes import converted

BATCH = 4


def soft_accuracy(logits, truth):
    return (10 * standardised(logits)).softmax(dim=1).gather(1, truth[:, None]).mean()


def head_of(inputs, labelling):
    space = inputs.spaces[0]
    return fit_head(space.coordinates, space.variances, inputs.logits, labelling.targets, labelling.penalty)


def loss(network, episode, harm):
    """`harm` is the price of a point lost, where a point gained earns 3."""
    inputs, truth = episode.inputs, episode.truth
    labelling, scored = network(inputs), (truth >= 0) & (inputs.labels < 0)
    is_true = (inputs.candidates == truth[:, None]).float() * scored[:, None]
    entropies = -(torch.stack(labelling.scores).log_softmax(dim=2) * is_true).sum(dim=(1, 2)) / scored.sum()
    # As in the H-score, both kinds of image weigh the same, and rejecting a misclassified one costs little.
    unknown, strange = torch.stack(labelling.unknown), (truth < 0).float()
    known = (1 - strange) * (0.3 + 0.7 * (labelling.probs.argmax(dim=1) == truth))
    weights = F.normalize(F.normalize(strange, p=1, dim=0) + known / (1 - strange).sum(), p=1, dim=0)
    missed = F.binary_cross_entropy_with_logits(unknown, strange.expand_as(unknown), weights) * len(truth)

    weight, bias, _ = head_of(inputs, labelling)
    own = inputs.spaces[0].coordinates[scored], inputs.logits[scored], truth[scored]
    gains, fits = [], []
    for coordinates, logits, labels in (own, episode.domain):
        adapted = logits + coordinates @ weight + bias
        gains.append(soft_accuracy(adapted, labels) - soft_accuracy(logits, labels))
        fits.append(F.cross_entropy(labelling.penalty.sharpness * adapted, labels))
    fit = (entropies.mean() + entropies[-1] + 0.3 * fits[0]) / math.log(inputs.logits.shape[1] + 3)
    return (
        fit
        + missed * (1.5 if len(inputs.spaces) > 1 else 0.7)
        - 3 * gains[0]
        + harm * sum(F.relu(-gain - 0.003) for gain in gains)
    )


def trained(episodes, steps, harm, rate, network=None):
    random.seed(0)
    torch.manual_seed(0)
    if network is None:
        network = Propagation()
        for last in (network.mixture, network.target_mixture, network.anchor):
            last.weight.data.mul_(0.1)
            last.bias.data.zero_()
    matrices = [weight for weight in network.parameters() if weight.ndim == 2 and min(weight.shape) > 16]
    others = [weight for weight in network.parameters() if not any(weight is matrix for matrix in matrices)]
    optimisers = [
        torch.optim.Muon(matrices, lr=1.5 * rate, weight_decay=0.03, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=rate, weight_decay=0.01, fused=True),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 50, 1 - step / steps))
        for optimiser in optimisers
    ]
    episodes, total = [episode for episode in episodes if not episode.misstated], 0.0
    for step in range(1, steps + 1):
        summed = [torch.zeros_like(weight) for weight in network.parameters()]
        for episode in random.sample(episodes, BATCH):
            value = loss(network, converted(episode, torch.float32), harm)
            gradients = torch.autograd.grad(value, list(network.parameters()))
            # Clipped one by one: a harmful episode has a gradient many times the others'.
            size = float(torch.nn.utils.get_total_norm(gradients))
            torch._foreach_add_(summed, gradients, alpha=1 / max(1.0, size / 10))
            total += value.item()
        for weight, gradient in zip(network.parameters(), summed, strict=True):
            weight.grad = gradient
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            schedule.step()
        if step % 250 == 0:
            print(f"step {step}: loss {total / 250 / BATCH:.3f}", flush=True)
            total = 0.0
    return network.eval()
