"""Trains the labelling network on episodes. The gradient also passes through the fit of the head."""

import math
import random

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from audoformer.core.features import standardised
from audoformer.core.head import fit_head
from audoformer.core.propagation import Propagation
from benchmarks.suite.cuts import NO_CLASS
from benchmarks.suite.training.episodes import read_episodes

BATCH = 4
GAIN_WEIGHT = 3
_TOLERATED_LOSS = 0.003
_MOST_GRADIENT_NORM = 10
_WARM_UP_STEPS = 50
_REPORT_EVERY = 250


def train_and_write(out, start_file, episode_files, held_out, steps, harm_weight, learning_rate):
    """One phase of training, from `start_file` or from scratch, on the data sets that are not `held_out`."""
    random.seed(0)
    torch.manual_seed(0)
    network = _new_network() if start_file is None else read_network(start_file)
    # The network should trust a stated prior, so only the judge meets wrong ones.
    episodes = [
        episode
        for episode in read_episodes(episode_files)
        if episode.dataset not in held_out and not episode.prior_is_wrong
    ]
    optimisers = _optimisers(network, learning_rate)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: min((step + 1) / _WARM_UP_STEPS, 1 - step / steps)
        )
        for optimiser in optimisers
    ]

    recent_loss = 0.0
    for step in range(1, steps + 1):
        recent_loss += _set_gradients(network, random.choices(episodes, k=BATCH), harm_weight)
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            schedule.step()
        if step % _REPORT_EVERY == 0:
            print(f"step {step} of {steps}: loss {recent_loss / _REPORT_EVERY:.3f}", flush=True)
            recent_loss = 0.0
    save_file(network.state_dict(), out)


def write_mixture(out, first, second, share):
    """The weights that lie `share` of the way from the file `first` to the file `second`."""
    towards = load_file(second)
    save_file({name: weight.lerp(towards[name], share) for name, weight in load_file(first).items()}, out)


def read_network(file):
    network = Propagation()
    network.load_state_dict(load_file(file))
    return network


def fitted_head(inputs, labelling):
    space = inputs.spaces[0]
    return fit_head(space.coordinates, space.variances, inputs.logits, labelling.targets, labelling.penalty)


def episode_loss(network, episode, harm_weight):
    """Cross-entropies, less a reward for the head's gain, plus `harm_weight` times any loss of accuracy."""
    inputs = episode.inputs
    scored = episode.scored
    labelling = network(inputs)

    is_true = (inputs.candidates == episode.truth[:, None]) & scored[:, None]
    log_probs = torch.stack(labelling.scores).log_softmax(dim=2)
    entropy_by_round = -(log_probs * is_true).sum(dim=(1, 2)) / scored.sum()

    head = fitted_head(inputs, labelling)
    truth = episode.truth[scored]
    before = inputs.logits[scored]
    after = head.apply(inputs.spaces[0].coordinates[scored], before)
    later_after = head.apply(episode.later_coordinates, episode.later_logits)
    head_entropy = F.cross_entropy(labelling.penalty.sharpness * after, truth)
    gain = _soft_gain(before, after, truth)
    later_gain = _soft_gain(episode.later_logits, later_after, episode.later_truth)

    entropy = entropy_by_round.mean() + entropy_by_round[-1] + 0.3 * head_entropy
    harm = F.relu(-gain - _TOLERATED_LOSS) + F.relu(-later_gain - _TOLERATED_LOSS)
    unknown_weight = 1.5 if len(inputs.spaces) > 1 else 0.7  # unknown images are easier to find with a guide
    return (
        entropy / math.log(len(inputs.prior) + 3)
        + unknown_weight * _unknown_loss(labelling, episode.truth)
        - GAIN_WEIGHT * gain
        + harm_weight * harm
    )


def _soft_gain(before, after, truth):
    """The change in accuracy, made differentiable by a sharp softmax."""

    def soft_accuracy(logits):
        return (10 * standardised(logits)).softmax(dim=1).gather(1, truth[:, None]).mean()

    return soft_accuracy(after) - soft_accuracy(before)


def _unknown_loss(labelling, truth):
    """As in the H-score, known and unknown images weigh the same, and rejecting a wrong one costs little."""
    is_unknown = (truth == NO_CLASS).float()
    is_known = 1 - is_unknown
    is_right = labelling.probs.argmax(dim=1) == truth
    weights = is_unknown / is_unknown.sum().clamp(min=1) + is_known * (0.3 + 0.7 * is_right) / is_known.sum()
    logits = torch.stack(labelling.unknown)
    return F.binary_cross_entropy_with_logits(logits, is_unknown.expand_as(logits), weights / weights.mean())


def _set_gradients(network, batch, harm_weight):
    """Sum the episodes' gradients into the network, and return their mean loss.

    Each is clipped on its own, since a harmful episode has a gradient many times the others'.
    """
    parameters = list(network.parameters())
    sums = [torch.zeros_like(parameter) for parameter in parameters]
    total_loss = 0.0
    for episode in batch:
        loss = episode_loss(network, episode.to(torch.float32), harm_weight)
        gradients = torch.autograd.grad(loss, parameters)
        norm = float(torch.nn.utils.get_total_norm(gradients, error_if_nonfinite=True))
        for total, gradient in zip(sums, gradients, strict=True):
            total.add_(gradient, alpha=1 / max(1.0, norm / _MOST_GRADIENT_NORM))
        total_loss += loss.item()
    for parameter, total in zip(parameters, sums, strict=True):
        parameter.grad = total
    return total_loss / len(batch)


def _new_network():
    """Its output layers start small, so that it starts near the model's own predictions."""
    network = Propagation()
    for layer in (network.mixture, network.target_mixture, network.penalty):
        layer.weight.data.mul_(0.1)
        layer.bias.data.zero_()
    return network


def _optimisers(network, learning_rate):
    """Muon for the hidden layers' matrices, and AdamW for the rest."""
    matrices = []
    others = []
    for parameter in network.parameters():
        is_hidden_matrix = parameter.ndim == 2 and min(parameter.shape) > 16
        (matrices if is_hidden_matrix else others).append(parameter)
    return [
        torch.optim.Muon(matrices, lr=1.5 * learning_rate, weight_decay=0.03, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=learning_rate, weight_decay=0.01, fused=True),
    ]
