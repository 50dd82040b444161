"""What may follow the head's fit: training, and the check that decides whether it is kept."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from audoformer.core import health
from audoformer.core.fitting import Fit
from audoformer.core.later_images import calibrating_scale
from audoformer.core.outputs import Outputs
from audoformer.core.verdict import Verdict
from audoformer.data.sampling import Stream
from audoformer.errors import InputError
from audoformer.models.head_update import absorb_exactly, head_inputs, refit, through_head
from audoformer.models.module_backbone import ModuleBackbone, probe_images
from audoformer.models.network import AdmUse, AudoFormer, DomainMasks
from audoformer.models.vit_backbone import require_vit
from audoformer.reports.wording import NOT_KEPT
from audoformer.runtime.launch import is_writer
from audoformer.runtime.processes import Processes
from audoformer.settings import Settings, reads_adm
from audoformer.training.loop import Loop
from audoformer.training.methods import adaptation
from audoformer.training.methods.audoformer import AudoFormerMethod
from audoformer.training.methods.distillation import Distillation
from audoformer.training.methods.gsfda import Gsfda
from audoformer.training.methods.source import Observe
from audoformer.training.plan import LONGEST_MOVE, STOP, Plan
from audoformer.training.stepping import seeded

_GOING_WRONG = 2.0  # standard errors under the head alone, at which training stops
_MUCH_TO_LEARN = 30.0  # points of holdout agreement short of 100
_ROOM_TO_LEARN = 90.0  # the head's holdout agreement, in percent


class Trained(NamedTuple):
    outputs: Outputs
    verdict: Verdict
    holdout_agreement: float


class Refused(NamedTuple):
    """The model is as it was before the head's fit."""

    reason: str


def require_trainable(model: AudoFormer, settings: Settings) -> None:
    if settings.method == AudoFormerMethod.name and reads_adm(settings):
        require_vit(model.backbone, "The paper's ADM (--preset paper, --adm-loss, --pseudo-labels centroids)")
    if settings.method == Gsfda.name and not isinstance(model.masks, DomainMasks):
        raise InputError("--method gsfda needs a model with domain masks, from `source --method gsfda`.")
    if not can_learn(model, settings):
        raise InputError(
            "No gradient reaches any weight before this model's head: --train-blocks leaves none, or the "
            "model turns gradients off. Use --epochs 0."
        )


def can_learn(model: AudoFormer, settings: Settings) -> bool:
    model.backbone.require_blocks(settings.train_blocks)
    if not settings.epochs or len(model.neck):
        return True
    model.backbone.train_last(settings.train_blocks)
    if not isinstance(model.backbone, ModuleBackbone):
        return any(weight.requires_grad for weight in model.backbone.parameters())
    with torch.enable_grad():
        return model.backbone.embed(probe_images(model.preprocessing.input_shape, 1)).requires_grad


def may_pay(fit: Fit) -> bool:
    """Whether the labels know much that the head could not learn, and the result could be kept."""
    return (
        fit.holdout.agreement < _ROOM_TO_LEARN and fit.sample.shows_every_class and not fit.verdict.is_harmful
    )


def plans_for(
    model: AudoFormer, settings: Settings, count: int, device: torch.device, adm: bool
) -> list[Plan]:
    """The method's, after that of distilling an ADM if one is needed, or if `adm` asks for one."""
    with seeded(settings.seed, Stream.METHOD, 0, device):
        method = adaptation(settings.method)()
    ours, everyone, plans = isinstance(method, AudoFormerMethod), torch.arange(count), []
    if ours and model.adm is None and (adm or reads_adm(settings)):
        model.add_adm(settings.seed)
        plans = [
            Plan(Distillation(), model, settings, settings.distil_epochs, everyone, everyone[:0], "always")
        ]
    use: AdmUse = "never" if not ours or model.adm is None else "always" if settings.adm_loss else "in passes"
    return [
        *plans,
        Plan(method, model, settings, settings.epochs, everyone, everyone, use),
    ]


def train_as_told(plan: Plan, fit: Fit, before: Outputs, train: Callable[[], Loop]) -> Trained:
    model, method, settings = plan.model, plan.method, plan.settings
    refits = isinstance(method, AudoFormerMethod) and settings.refit
    if refits and settings.pseudo_labels == "graph":
        absorb_exactly(model, fit.head, before.embeddings)
    after = _trained(plan, fit, before, train).observe(plan.eval_indices)
    if refits:
        assert isinstance(method, AudoFormerMethod)
        refit(model, after, method.targets_of(slice(None)))
        after = through_head(model, after)
    return Trained(after, fit.sample.verdict_on(after.logits), fit.sample.agreement_with(after.logits))


def fine_tune(
    plan: Plan, fit: Fit, before: Outputs, train: Callable[[], Loop], processes: Processes
) -> Trained | Refused:
    """Trains without the held-out images, on which it must do as well as a head that never saw them."""
    # Each process has made its own fit, and unlike cards may round differently.
    own = fit.holdout.rows[fit.labels[fit.holdout.rows] >= 0].cpu(), fit.holdout.agreement
    held, agreement = processes.collect(own)[0]
    model, held = plan.model, held.to(fit.labels.device)
    original = {key: value.to("cpu", copy=True) for key, value in model.changing_state().items()}
    others = plan.train_indices[~torch.isin(plan.train_indices, held.cpu())]
    plan.train_indices, held = (others, held) if len(others) > 1 else (plan.train_indices, held[:0])

    def accuracies(logits: Tensor) -> Tensor:
        return fit.probs[held].gather(1, logits.argmax(dim=1, keepdim=True))[:, 0]

    by_the_head = accuracies(fit.holdout.head.apply(head_inputs(model, before)[held], before.logits[held]))

    def validate(epoch: int, observe: Observe) -> dict[str, Any]:
        if not (epoch and len(held)):
            return {}
        leads = accuracies(observe(held.cpu()).logits) - by_the_head
        going_wrong = bool(leads.sum() < -_GOING_WRONG * max(float(leads.norm()), 1))
        return {"holdout_lead": 100 * float(leads.mean())} | ({STOP: True} if going_wrong else {})

    # The less the head has left to learn, the more there is to lose by moving.
    plan.first_move = LONGEST_MOVE * min(max((100 - agreement) / _MUCH_TO_LEARN, 0.1), 1)
    plan.validate = validate
    absorb_exactly(model, fit.holdout.head, before.embeddings)
    loop = _trained(plan, fit, before, train)
    after, targets = loop.observe(plan.eval_indices), _targets(fit)
    if loop.stopped_early:
        reason = "it was going wrong on the held-out images, and stopped early"
    elif not (len(held) and fit.sample.shows_every_class):
        reason = "some classes have too few images here to show that it keeps them"
    else:
        refit(model, after, targets.index_fill(0, held, 0))
        unseen = through_head(model, after).logits[held]
        reason = "on the held-out images it did worse than the head alone"
        if (accuracies(unseen) - by_the_head).sum() >= 0:
            refit(model, after, targets, calibrating_scale(unseen, fit.probs[held], torch.ones_like(unseen)))
            after = through_head(model, after)
            verdict, reason = fit.sample.verdict_on(after.logits), "it was riskier than the head alone"
            if not verdict.is_harmful and verdict.rank <= fit.verdict.rank:
                agreed = int((unseen.argmax(dim=1) == fit.labels[held]).sum())
                return Trained(after, verdict, 100 * agreed / len(held))
    model.load_state_dict(original, strict=False)
    return Refused(f"{NOT_KEPT}: {reason}.")


def _targets(fit: Fit) -> Tensor:
    return fit.probs * (fit.labels >= 0)[:, None]


def _trained(plan: Plan, fit: Fit, before: Outputs, train: Callable[[], Loop]) -> Loop:
    if isinstance(method := plan.method, AudoFormerMethod):
        method.targets = _targets(fit)
        estimated = plan.settings.class_shares == "auto"
        method.class_prior = fit.probs.mean(dim=0) if estimated else fit.sample.inputs.prior
    if plan.adm_use == "never":
        plan.first_outputs = through_head(plan.model, before)
    if is_writer():
        plan.describe = lambda bank: health.measure(before, bank)
    return train()
