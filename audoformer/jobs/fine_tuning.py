"""Fine-tuning, which may follow the head's fit, and the check that decides whether it is kept."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core import health
from audoformer.core.fitting import Fit
from audoformer.core.later_images import calibrating_scale
from audoformer.core.outputs import Outputs
from audoformer.data.image_set import ImageSet
from audoformer.data.sampling import Stream
from audoformer.errors import InputError
from audoformer.jobs.choosing import adaptation
from audoformer.jobs.job import Job
from audoformer.jobs.result import Adapted
from audoformer.models.fingerprint import in_eval_mode
from audoformer.models.head_update import absorb_exactly, head_inputs, head_outputs, refit, through_head
from audoformer.models.module_backbone import ModuleBackbone, probe_images
from audoformer.models.network import AdmUse, AudoFormer, DomainMasks
from audoformer.models.vit_backbone import require_vit
from audoformer.runtime.hardware import autocast, choose_precision
from audoformer.runtime.launch import is_writer
from audoformer.settings import Settings, reads_adm
from audoformer.training.feeds import PixelFeed
from audoformer.training.method_calls import seeded
from audoformer.training.methods.audoformer import AudoFormerMethod
from audoformer.training.methods.distillation import Distillation
from audoformer.training.methods.gsfda import Gsfda
from audoformer.training.optimiser import LONGEST_MOVE
from audoformer.training.placing import views_to_cache
from audoformer.training.trainer import STOP, Trainer
from audoformer_kernels import mmd

_GOING_WRONG = 2.0  # standard errors under the head alone, at which training stops
_MUCH_TO_LEARN = 30.0  # points of holdout agreement short of 100
_ROOM_TO_LEARN = 90.0  # the head's holdout agreement, in percent
_IMAGES_TO_MIRROR = 64
_CLEARLY_MORE_CHANGED = 0.1  # a share of those images


class NotKept(NamedTuple):
    """Fine-tuning was undone, and the model is as it was before."""

    reason: str


def require_trainable(model: AudoFormer, settings: Settings) -> None:
    if settings.method == AudoFormerMethod.name and reads_adm(settings):
        require_vit(model.backbone, "The paper's ADM (--preset paper, --adm-loss, --pseudo-labels centroids)")
    if settings.epochs and not can_learn(model, settings):
        raise InputError(
            "No gradient reaches any weight before this model's head: --train-blocks leaves none, or the "
            "model turns gradients off. Use --epochs 0."
        )


def require_domain_masks(model: AudoFormer, settings: Settings) -> None:
    if settings.method == Gsfda.name and not isinstance(model.masks, DomainMasks):
        raise InputError("--method gsfda needs a model with domain masks, from `source --method gsfda`.")


def can_learn(model: AudoFormer, settings: Settings) -> bool:
    """Whether a gradient reaches any weight before the classifier."""
    model.backbone.require_blocks(settings.train_blocks)
    if len(model.neck):
        return True
    model.backbone.train_last(settings.train_blocks)
    if not isinstance(model.backbone, ModuleBackbone):
        return any(weight.requires_grad for weight in model.backbone.parameters())
    with torch.enable_grad():
        return model.backbone.embed(probe_images(model.preprocessing.input_shape, 1)).requires_grad


def needs_new_adm(model: AudoFormer, settings: Settings) -> bool:
    """Whether an ADM has to be distilled before the adaptation."""
    wants_adm = bool(settings.adm) or reads_adm(settings)
    return settings.method == AudoFormerMethod.name and model.adm is None and wants_adm


def adm_use_in_training(model: AudoFormer, settings: Settings) -> AdmUse:
    has_adm = model.adm is not None or needs_new_adm(model, settings)
    if settings.method != AudoFormerMethod.name or not has_adm:
        return "never"
    return "always" if settings.adm_loss else "in passes"


def check_mirroring(job: Job, model: AudoFormer, images: ImageSet) -> None:
    """Unless the user chose --flip, turn it off for a model whose classes a mirror changes."""
    if job.settings.flip and job.settings.checks_flip and _mirroring_changes_classes(job, model, images):
        job.reporter.say("Images are not mirrored in training, since that changes the model's predictions.")
        job.settings = replace(job.settings, flip=False)


def open_feed(job: Job, model: AudoFormer, images: ImageSet) -> PixelFeed:
    needs_pixels = adaptation(job.settings.method).needs_pixels
    # A single cached view is the centre crop, which is never mirrored.
    if views_to_cache(model, job.settings, job.settings.epochs, needs_pixels) != 1:
        check_mirroring(job, model, images)
    runs_adm = adm_use_in_training(model, job.settings) != "never"
    return job.open_feed(model, images, job.settings.epochs, needs_pixels, runs_adm)


def is_worth_fine_tuning(fit: Fit) -> bool:
    """Whether the labels know much that the head could not learn, and the result could be kept."""
    has_room = fit.holdout.agreement < _ROOM_TO_LEARN
    return has_room and fit.sample.shows_every_class and not fit.verdict.is_harmful


def train_as_told(job: Job, model: AudoFormer, feed: PixelFeed, fit: Fit, before: Outputs) -> Adapted:
    """For a method or a rate that the user chose. The result is kept, whatever its verdict."""
    settings = job.settings
    refits = settings.method == AudoFormerMethod.name and settings.refit
    if refits and settings.pseudo_labels == "graph":
        absorb_exactly(model, fit.head, before.embeddings)
    trainer = _train(job, model, feed, fit, before, torch.arange(len(before.logits)))
    after = trainer.observe(trainer.eval_indices)
    if refits:
        assert isinstance(trainer.method, AudoFormerMethod)
        refit(model, after, trainer.method.targets_of(slice(None)))
        after = through_head(model, after)
    return Adapted("fine-tuned", after, None, fit.sample.agreement_with(after.logits))


def train_and_check(
    job: Job, model: AudoFormer, feed: PixelFeed, fit: Fit, before: Outputs
) -> Adapted | NotKept:
    """Train without the held-out images. On those, it must do as well as a head that never saw them."""
    held_out = fit.holdout.rows[fit.labels[fit.holdout.rows] >= 0].cpu()
    everyone = torch.arange(len(before.logits))
    # Beyond the labelling's sample, an image has only the head's own label, which teaches little.
    trainable = fit.sample.rows.cpu() if job.settings.trains_on_a_sample else everyone
    # Each process has made its own fit, and unlike cards may round differently, so all take the first one's.
    own_choices = trainable, held_out, fit.holdout.agreement
    trainable, held_out, head_agreement = job.processes.collect(own_choices)[0]
    train_indices = trainable[~torch.isin(trainable, held_out)]
    if len(train_indices) < 2:
        train_indices, held_out = everyone, held_out[:0]
    rows = held_out.to(job.device)

    def chances_of_being_right(logits: Tensor) -> Tensor:
        """For each held-out image, the probability that the labelling gives to the predicted class."""
        return fit.probs[rows].gather(1, logits.argmax(dim=1, keepdim=True))[:, 0]

    by_the_head = chances_of_being_right(
        fit.holdout.head.apply(head_inputs(model, before)[rows], before.logits[rows])
    )

    def validate(trainer: Trainer, epoch: int) -> dict[str, Any]:
        if epoch == 0 or not len(held_out):
            return {}
        leads = chances_of_being_right(trainer.observe(held_out).logits) - by_the_head
        figures: dict[str, Any] = {"holdout_lead": 100 * float(leads.mean())}
        if leads.sum() < -_GOING_WRONG * max(float(leads.norm()), 1):
            figures[STOP] = True
        return figures

    original_adm = model.adm
    original_state = {key: value.to("cpu", copy=True) for key, value in model.changing_state().items()}

    def undone(reason: str) -> NotKept:
        model.adm = original_adm
        model.load_state_dict(original_state, strict=False)
        return NotKept(f"Fine-tuning was not kept: {reason}.")

    # The less the head has left to learn, the more there is to lose by moving.
    first_move = LONGEST_MOVE * min(max((100 - head_agreement) / _MUCH_TO_LEARN, 0.1), 1)
    absorb_exactly(model, fit.holdout.head, before.embeddings)
    trainer = _train(job, model, feed, fit, before, train_indices, first_move, validate)
    after = trainer.observe(everyone)
    if trainer.stopped_early:
        return undone("it was going wrong on the held-out images, and stopped early")
    if not (len(held_out) and fit.sample.shows_every_class):
        return undone("some classes have too few images here to show that it keeps them")

    targets = _soft_labels(fit)
    refit(model, after, targets.index_fill(0, rows, 0))
    unseen = through_head(model, after).logits[rows]
    if (chances_of_being_right(unseen) - by_the_head).sum() < 0:
        return undone("on the held-out images it did worse than the head alone")

    refit(model, after, targets, calibrating_scale(unseen, fit.probs[rows], torch.ones_like(unseen)))
    after = through_head(model, after)
    verdict = fit.sample.verdict_on(after.logits)
    if verdict.is_harmful or verdict.rank > fit.verdict.rank:
        return undone("it was riskier than the head alone")
    agreed = int((unseen.argmax(dim=1) == fit.labels[rows]).sum())
    return Adapted("fine-tuned", after, verdict, 100 * agreed / len(rows))


@torch.no_grad()
def _mirroring_changes_classes(job: Job, model: AudoFormer, images: ImageSet) -> bool:
    """Whether a mirror changes clearly more predictions than a small move does, as with digits or text."""
    backbone = model.backbone
    precision = choose_precision(job.settings.precision, job.device)

    def predicted(inputs: Tensor) -> Tensor:
        with in_eval_mode(model), autocast(job.device, precision):
            embeddings = torch.cat([backbone.embed(part) for part in backbone.chunks(inputs)])
        return head_outputs(model, embeddings.float()).logits.argmax(dim=1)

    plain = images.inputs(torch.arange(min(len(images), _IMAGES_TO_MIRROR)))
    step = max(plain.shape[3] // 16, 1)
    moved = F.pad(plain, (step, -step, step, -step), mode="replicate")
    labels = predicted(plain)
    changed_by_mirror = (predicted(plain.flip(3)) != labels).float().mean()
    changed_by_move = (predicted(moved) != labels).float().mean()
    return job.processes.collect(bool(changed_by_mirror > changed_by_move + _CLEARLY_MORE_CHANGED))[0]


def _soft_labels(fit: Fit) -> Tensor:
    """[N, classes]. The row of an image of no class is all 0."""
    return fit.probs * (fit.labels >= 0)[:, None]


def _train(
    job: Job,
    model: AudoFormer,
    feed: PixelFeed,
    fit: Fit,
    before: Outputs,
    train_indices: Tensor,
    first_move: float | None = None,
    validate: Callable[[Trainer, int], dict[str, Any]] | None = None,
) -> Trainer:
    """Run the chosen method, after distilling an ADM if it needs one."""
    settings = job.settings
    everyone = torch.arange(len(before.logits))
    adm_use = adm_use_in_training(model, settings)
    phase = 0
    if needs_new_adm(model, settings):
        _distil_adm(job, model, feed, everyone)
        job.reporter.say("Adapting:")
        phase = 1

    with seeded(settings.seed, Stream.METHOD, 0, job.device):
        method = adaptation(settings.method)()
    if isinstance(method, AudoFormerMethod):
        method.targets = _soft_labels(fit)
        estimates_shares = settings.class_shares == "auto"
        method.class_prior = fit.probs.mean(dim=0) if estimates_shares else fit.sample.inputs.prior
        if settings.beta:
            with job.reporter.relaying_warnings():
                job.backends["mmd"] = "reference" if settings.reference else mmd.resolve_backend(job.device)
    # The outputs are known already, unless the ADM's are needed too.
    first_outputs = through_head(model, before) if adm_use == "never" else None
    trainer = Trainer(
        model,
        method,
        feed,
        settings,
        job.processes,
        job.reporter,
        epochs=settings.epochs,
        train_indices=train_indices,
        eval_indices=everyone,
        adm_use=adm_use,
        first_move=first_move,
        log=job.folder.log,
    )
    if validate:
        trainer.validate = partial(validate, trainer)
    if is_writer():
        trainer.describe_bank = partial(health.measure, before)
    trainer.run(job.checkpoints(phase), first_outputs)
    job.backends["compile"] = trainer.is_compiled
    return trainer


def _distil_adm(job: Job, model: AudoFormer, feed: PixelFeed, everyone: Tensor) -> None:
    model.add_adm(job.settings.seed)
    model.to(job.device)
    if job.resumed and job.resumed["phase"] > 0:
        return  # the checkpoint holds the distilled ADM
    job.reporter.say("Distilling an ADM, since the model has none:")
    trainer = Trainer(
        model,
        Distillation(),
        feed,
        job.settings,
        job.processes,
        job.reporter,
        epochs=job.settings.distil_epochs,
        train_indices=everyone,
        eval_indices=everyone[:0],
        adm_use="always",
        log=lambda line: job.folder.log(line | {"event": "distil"}),
    )
    trainer.run(job.checkpoints(0))
