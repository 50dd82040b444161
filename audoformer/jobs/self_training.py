"""Repair the features of a model that has no statistics to renew, such as a transformer, by self-training."""

from dataclasses import replace

import torch
from torch import Tensor

from audoformer.core.adapter import Adapter, fit_of
from audoformer.core.candidates import confident_labels, self_training_may_pay
from audoformer.core.evidence import Evidence
from audoformer.core.outputs import Outputs
from audoformer.data.image_set import ImageSet
from audoformer.jobs import fine_tuning
from audoformer.jobs.job import Job
from audoformer.jobs.repair import Repair, affordable_images
from audoformer.models.head_update import head_inputs, head_outputs
from audoformer.models.network import AudoFormer
from audoformer.models.normalisation import has_statistics, scales_and_offsets
from audoformer.settings import Settings
from audoformer.training.methods.self_training import SelfTraining
from audoformer.training.trainer import Trainer

_EPOCHS = 4
_PASSES_IN_AN_EPOCH = 3  # one to label, one forward and one backward
_BATCH_SIZE = 32
_FIRST_MOVE = 0.2  # see `Trainer`
_FEWEST_IMAGES = 100
_MOST_IMAGES = 1024
_OVER_THE_BUDGET = (
    "Training was not tried: this model is too large for the default's budget. --epochs 4 asks for it."
)


def self_train(
    job: Job, model: AudoFormer, images: ImageSet, adapter: Adapter, evidence: Evidence, outputs: Outputs
) -> Repair | None:
    """Train `model` where that is likely to pay, and return None elsewhere.

    `outputs` are the model's, and `adapter` has been fitted to the `evidence` that holds them.
    """
    if len(images) < _FEWEST_IMAGES or not _may_self_train(model, job.settings):
        return None
    # Unlike cards may round differently, so all processes take the first one's decision and labels.
    if not job.processes.collect(self_training_may_pay(fit_of(adapter)))[0]:
        return None
    affordable = affordable_images(job, model, images, passes=_EPOCHS * _PASSES_IN_AN_EPOCH)
    if affordable < _FEWEST_IMAGES:
        return Repair("original", [_OVER_THE_BUDGET])
    # The images are in the order of a hash, so the first ones are a fair sample.
    count = min(len(images), affordable, _MOST_IMAGES)
    rows = torch.arange(count)
    sample = evidence.rows(rows.to(job.device))

    def label(bank: Outputs) -> Tensor:
        latest = head_outputs(model, bank.embeddings)
        renewed = sample._replace(embeddings=head_inputs(model, latest), logits=latest.logits)
        fit = fit_of(Adapter(**adapter.get_params()).fit(**renewed._asdict()))
        return job.processes.collect(confident_labels(fit, sample.labels).cpu())[0].to(job.device)

    job.reporter.say(f"Self-training the normalisation layers on {count:,} images:")
    fine_tuning.check_mirroring(job, model, images)
    trainer = Trainer(
        model,
        SelfTraining(label),
        job.open_feed(model, images, _EPOCHS, needs_pixels=True, runs_adm=False),
        replace(job.settings, batch_size=min(job.settings.batch_size, _BATCH_SIZE)),
        job.processes,
        job.reporter,
        epochs=_EPOCHS,
        train_indices=rows,
        eval_indices=rows,
        first_move=_FIRST_MOVE,
        log=job.folder.log,
    )
    trainer.run(first_outputs=outputs.map(lambda part: part[:count]))
    model.eval()
    return Repair("fine-tuned", [])


def _may_self_train(model: AudoFormer, settings: Settings) -> bool:
    if not (settings.is_automatic and settings.repairs):
        return False
    if settings.epochs:  # with a guide, fine-tuning of all the weights follows the head's fit
        return False
    if has_statistics(model.backbone):  # after new statistics, self-training gained nothing
        return False
    return fine_tuning.can_learn(model, settings) and bool(scales_and_offsets(model.backbone))
