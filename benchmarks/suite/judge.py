"""Trains the judge on what really happens to episodes that the labelling network was not trained on."""

import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.fitting import STEPS
from audoformer.core.judge import FIGURES, Judge, changed_percent, judge_inputs
from benchmarks.suite.episodes import converted
from benchmarks.suite.propagation import head_of


class Outcomes(NamedTuple):
    signs: Tensor
    lost: Tensor
    gain: Tensor


def _accuracy(logits, truth):
    return 100 * float((logits.argmax(dim=1) == truth).float().mean())


def _rash_change(inputs, head):
    """One such as another method might make: too long a step, equal shares by force, or noise."""
    draw = random.random()
    if draw < 0.4:
        return head.times(random.uniform(1.5, 4))
    if draw < 0.8:
        return head._replace(bias=-inputs.logits.mean(dim=0))
    return head._replace(weight=head.weight + 0.1 * random.random() * torch.randn_like(head.weight))


@torch.no_grad()
def outcomes(network, episodes):
    random.seed(0)
    torch.manual_seed(0)
    found = []
    for episode in episodes:
        _, inputs, truth, (coordinates, logits, later), _ = converted(episode, torch.float32)
        labelling, scored = network(inputs), (truth >= 0) & (inputs.labels < 0)
        head = head_of(inputs, labelling)
        for change in [*map(head.times, STEPS), _rash_change(inputs, head)]:
            adapted = change.apply(inputs.spaces[0].coordinates, inputs.logits)
            gain = _accuracy(adapted[scored], truth[scored]) - _accuracy(inputs.logits[scored], truth[scored])
            on_domain = _accuracy(change.apply(coordinates, logits), later) - _accuracy(logits, later)
            lost = gain < min(-2, -200 / int(scored.sum())) - 1e-3 or on_domain < -2
            found.append(
                (judge_inputs(inputs, labelling, adapted), torch.tensor(float(lost)), torch.tensor(gain))
            )
    return Outcomes(*map(torch.stack, zip(*found, strict=True)))


def trained(parts, steps=20_000, noise=0.3, decay=0.1):
    torch.manual_seed(0)
    seen, lost, gained = map(torch.cat, zip(*parts, strict=True))
    judge = Judge()
    optimiser = torch.optim.AdamW(judge.parameters(), 3e-3, weight_decay=decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps, pct_start=0.05)
    # The pooled features could name a data set, so they are blurred.
    blur = noise * (torch.arange(seen.shape[1]) >= FIGURES)
    for rows in torch.randint(len(lost), (steps, 256)):
        risk, gain = judge(seen[rows] + blur * torch.randn_like(seen[rows]))
        changed = changed_percent(seen[rows])
        misses = ((gain - gained[rows]) / (changed + 5)).square().mean()
        optimiser.zero_grad()
        (F.binary_cross_entropy_with_logits(risk, lost[rows]) + 3 * misses).backward()
        optimiser.step()
        schedule.step()
    return judge.eval()
