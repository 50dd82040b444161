"""`source`: train a model on labelled images."""

import functools
from typing import Any

import torch
from torch import nn

from audoformer.core import memory
from audoformer.core.caller_state import default_torch_state
from audoformer.core.drift import ClassStatistics
from audoformer.core.outputs import Outputs
from audoformer.data.image_set import ImageSet, open_images
from audoformer.jobs.arguments import Data, Location, Setting
from audoformer.jobs.choosing import choose
from audoformer.jobs.job import Job, open_run_folder, require_enough
from audoformer.jobs.unused_settings import unused_in_the_source_stage
from audoformer.models.fingerprint import fingerprint
from audoformer.models.libraries.rebuilding import record
from audoformer.models.network import AudoFormer
from audoformer.runs.lineage import source_file
from audoformer.runs.opening import open_encoder, with_new_heads
from audoformer.runs.results import Summary
from audoformer.runs.storage import model_files
from audoformer.training.methods.gsfda import Gsfda, MaskedSourceTraining
from audoformer.training.methods.source import SourceTraining
from audoformer.training.optimiser import LONGEST_MOVE
from audoformer.training.trainer import Trainer


@default_torch_state()
def train_source(
    data: Data,
    out: Location,
    *,
    config: Location | None = None,
    overwrite: bool = False,
    resume: bool = False,
    quiet: bool = False,
    **settings: Setting,
) -> Summary:
    """Train a model on labelled images.

    Args:
        data: the images, each with a class.
        out: the run folder to write.
        config: a YAML file of settings, which the keywords win over.
        overwrite: replace a run that `out` holds. It never replaces a file of yours, or one that you edited.
        resume: go on from the last checkpoint in `out`, if there is one.
        quiet: print nothing.
        settings: such as `backbone`, which may also be a live module, and `epochs`.

    Returns:
        The fields of the run's `summary.json`. Its accuracies are on the held-out images.
    """
    module = take_live_backbone(settings)
    chosen = choose(settings, config, "source")
    job = Job(
        "source", chosen, open_run_folder("source", out, overwrite, resume, chosen, data, config), quiet
    )
    model, images = open_source(job, data, module)
    job.warn_of_unused(unused_in_the_source_stage(model, job.settings))
    with job.folder.locked():
        return job.finished_already() or train(job, model, images)


def take_live_backbone(settings: dict[str, Setting]) -> nn.Module | None:
    """Take a live module out of the settings, which must be stored as JSON."""
    module = settings.get("backbone")
    if not isinstance(module, nn.Module):
        return None
    del settings["backbone"]
    return module


def open_source(job: Job, data: Data, module: nn.Module | None) -> tuple[AudoFormer, ImageSet]:
    """The checked images, and a model with an untrained head for their classes."""
    # The backbone is opened when it is first needed, so that bad images are refused before a download.
    opened = functools.cache(lambda: open_encoder(job.asked, module))
    options = job.read_options(lambda: opened()[0].preprocessing)
    with job.reporter.showing_bars():
        images = open_images(data, None, job.settings.skip_bad, job.reporter, options=options)
    require_enough(images)
    job.inputs["images_or_labels"] = images.digest(images.labels)

    encoder, settings = opened()
    model = with_new_heads(encoder, images.classes, settings)
    record(model.backbone)
    job.take_model(model, settings, fingerprint(model))
    return model, images


def train(job: Job, model: AudoFormer, images: ImageSet) -> Summary:
    """Train, keep the epoch that does best on the held-out images, and write the run."""
    settings = job.settings
    training = MaskedSourceTraining if settings.method == Gsfda.name else SourceTraining
    method = training(model, settings, images.labels)
    with job.working(model, images):
        has_adm = model.adm is not None
        feed = job.open_feed(model, images, settings.source_epochs, needs_pixels=False, runs_adm=has_adm)
        if settings.cache_dir not in (None, "off") and not feed.gives_state:
            job.reporter.warn("--cache-dir stays empty: `source` caches only the views of --train-blocks.")
        trainer = Trainer(
            model,
            method,
            feed,
            settings,
            job.processes,
            job.reporter,
            epochs=settings.source_epochs,
            train_indices=method.trained_on,
            eval_indices=method.held_out,
            adm_use="always" if has_adm else "never",
            first_move=None if settings.lr else LONGEST_MOVE / 2,
            log=job.folder.log,
        )

        def validate(epoch: int) -> dict[str, Any]:
            if epoch > 0:
                return method.validate(trainer.observe)
            if settings.lr is None and settings.source_refit:
                return method.probe(trainer.observe)
            return {}

        trainer.validate = validate
        trainer.run(job.checkpoints())
        job.backends["compile"] = trainer.is_compiled
        after = method.finish(trainer.observe)
        if not len(method.held_out):
            job.reporter.warn("No source image was held out, so the last epoch is kept, unscored.")
        statistics = _class_statistics(trainer, images, after)
        files = model_files(model, job.stored_settings) | source_file(fingerprint(model), statistics)

    predicted_before = trainer.before.logits.argmax(dim=1).cpu()
    predicted_after = after.logits.argmax(dim=1).cpu()
    changed = int((predicted_before != predicted_after).sum())
    labels = images.labels[method.held_out]
    return job.finish(files, images, predicted_before, predicted_after, labels, changed)


def _class_statistics(trainer: Trainer, images: ImageSet, held_out: Outputs) -> ClassStatistics:
    """What `monitor` compares with. Held-out images come first: training draws the others to their class."""
    classes = len(images.classes)
    room = max(memory.capacity(classes) - len(trainer.eval_indices), 0)
    further = trainer.train_indices[:room]
    embeddings = torch.cat([held_out.embeddings, trainer.observe(further).embeddings]).cpu()
    return ClassStatistics.of(embeddings, images.labels[torch.cat([trainer.eval_indices, further])], classes)
