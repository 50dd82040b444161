"""Trains the judge on what really happens in episodes that the labelling network was not trained on."""

import random

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from audoformer.core.judge import JUDGE_INPUTS, STATISTICS, changed_percent, judge_inputs
from audoformer.core.weights import Networks, save_networks
from benchmarks.suite.cuts import accuracy, is_loss
from benchmarks.suite.training.episodes import read_episodes
from benchmarks.suite.training.labelling import fitted_head, read_network
from benchmarks.suite.training.tasks import SYNTHETIC

SHARES_OF_THE_CHANGE = (1.0, 0.6, 0.3)
BATCH = 256
LEARNING_RATE = 3e-3
_FEATURE_NOISE = 0.3


@torch.no_grad()
def write_outcomes(out, network_file, episode_files, datasets, synthetic_part):
    """The judge's inputs, the gain and whether it is a loss, for four changes to each episode's head.

    The episodes are those of `datasets`, and some synthetic ones: `synthetic_part` (i, n) is part i of n.
    """
    random.seed(0)
    torch.manual_seed(0)
    network = read_network(network_file)
    episodes = read_episodes(episode_files)
    part, parts = synthetic_part
    real = [episode for episode in episodes if episode.dataset in datasets]
    synthetic = [episode for episode in episodes if episode.dataset == SYNTHETIC][part::parts]

    values = []
    gains = []
    losses = []
    for stored in real + synthetic:
        episode = stored.to(torch.float32)
        inputs = episode.inputs
        truth = episode.truth[episode.scored]
        labelling = network(inputs)
        head = fitted_head(inputs, labelling)
        changes = [head.times(share) for share in SHARES_OF_THE_CHANGE] + [_rash_change(inputs, head)]
        for change in changes:
            adapted = change.apply(inputs.spaces[0].coordinates, inputs.logits)
            later = change.apply(episode.later_coordinates, episode.later_logits)
            gain = accuracy(adapted[episode.scored], truth) - accuracy(inputs.logits[episode.scored], truth)
            later_gain = accuracy(later, episode.later_truth) - accuracy(
                episode.later_logits, episode.later_truth
            )
            values.append(judge_inputs(inputs, labelling, adapted))
            gains.append(gain)
            losses.append(float(is_loss(gain, len(truth), later_gain)))
    save_file(
        {"inputs": torch.stack(values), "gain": torch.tensor(gains), "is_loss": torch.tensor(losses)}, out
    )


def _rash_change(inputs, head):
    """A change such as another method might make: too long a step, equal shares by force, or noise."""
    draw = random.random()
    if draw < 0.4:
        return head.times(random.uniform(1.5, 4))
    if draw < 0.8:
        return head._replace(bias=-inputs.logits.mean(dim=0))
    return head._replace(weight=head.weight + 0.1 * random.random() * torch.randn_like(head.weight))


def train_and_write_both(out, network_file, outcome_files, steps, provenance):
    """Train a judge, and write it with the labelling network as a weights file for the core."""
    torch.manual_seed(0)
    networks = Networks()
    networks.propagation = read_network(network_file)
    parts = [load_file(file) for file in outcome_files]
    outcomes = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    optimiser = torch.optim.AdamW(networks.judge.parameters(), LEARNING_RATE, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, LEARNING_RATE, total_steps=steps, pct_start=0.05
    )
    # The pooled features could give away the data set, so noise is added to them.
    noise = torch.tensor([0.0 if name in STATISTICS else _FEATURE_NOISE for name in JUDGE_INPUTS])
    for rows in torch.randint(len(outcomes["gain"]), (steps, BATCH)):
        values = outcomes["inputs"][rows]
        risk, gain = networks.judge(values + noise * torch.randn_like(values))
        risk_loss = F.binary_cross_entropy_with_logits(risk, outcomes["is_loss"][rows])
        # The more predictions change, the less exactly the gain can be known.
        gain_loss = ((gain - outcomes["gain"][rows]) / (changed_percent(values) + 5)).square().mean()
        optimiser.zero_grad()
        (risk_loss + 3 * gain_loss).backward()
        optimiser.step()
        schedule.step()
    save_networks(networks, out, provenance)
