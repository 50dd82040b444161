"""`adapt`: from a model and images to a run.

    images --> repair the features on a sample --> embed --> Adapter.fit --> perhaps fine-tune
           --> verdict and estimated accuracy --> the run folder

Each step keeps its change to the model or undoes it, so the run may hand back the original.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from torch import Tensor

from audoformer.core import memory
from audoformer.core.caller_state import default_torch_state
from audoformer.core.evidence import Evidence
from audoformer.data.image_set import ImageSet, list_data, locations_in
from audoformer.data.reader import ImageReader
from audoformer.jobs import fine_tuning
from audoformer.jobs.adapted_run import describe_run
from audoformer.jobs.arguments import Data, Location, Model, Setting
from audoformer.jobs.assessment import assess, judge_repair
from audoformer.jobs.choosing import choose
from audoformer.jobs.features import FeatureSource
from audoformer.jobs.given_evidence import GivenEvidence, open_given_evidence
from audoformer.jobs.job import Job, open_run_folder, require_enough
from audoformer.jobs.machine import running
from audoformer.jobs.repair import Repair, images_to_judge_on, may_repair, repair_features
from audoformer.jobs.result import Adapted, Features, Result
from audoformer.jobs.self_training import self_train
from audoformer.jobs.unused_settings import refuse_unused, unused_in_adaptation
from audoformer.models.embedding.embed import embed
from audoformer.models.encoder import Encoder
from audoformer.models.fingerprint import Fingerprint, fingerprint
from audoformer.models.head_update import absorb_exactly, head_inputs, through_head
from audoformer.models.libraries.rebuilding import record
from audoformer.models.network import AudoFormer
from audoformer.models.normalisation import remember_norm_layers
from audoformer.runs.lineage import Lineage
from audoformer.runs.opening import open_model
from audoformer.runs.predictions import decide
from audoformer.runs.results import Summary
from audoformer.settings import is_guarded
from audoformer.training.feeds import PixelFeed
from audoformer.training.forward import embed_from_feed
from audoformer.training.placing import views_to_cache
from audoformer_kernels import knn

_UNDONE = "A repair of the features was undone, since the model is expected to do better without it."


@default_torch_state()
def adapt(
    model: Model,
    data: Data,
    out: Location,
    *,
    config: Location | None = None,
    overwrite: bool = False,
    resume: bool = False,
    quiet: bool = False,
    **settings: Setting,
) -> Summary:
    """Adapt a model to images.

    Args:
        model: any classifier that ends in a linear layer. It is never changed.
        data: the images. Labels that come with them only score the result.
        out: the run folder to write.
        config: a YAML file of settings, which the keywords win over.
        overwrite: replace a run that `out` holds. It never replaces a file of yours, or one that you edited.
        resume: go on from the last checkpoint in `out`, if there is one.
        quiet: print nothing.
        settings: such as `epochs=0`, `guide` and `unknown`. `labels` takes all that `data` does,
            and `method` a subclass of `Adaptation` too, whose own settings are then keywords.

    Returns:
        The fields of the run's `summary.json`, with the verdict in `health`.
    """
    labelled = extract_labels(settings)
    chosen = choose(settings, config, "adapt")
    refuse_unused(chosen, settings)
    folder = open_run_folder("adapt", out, overwrite, resume, chosen, data, labelled, config, model=model)
    job = Job("adapt", chosen, folder, quiet)
    network, job.settings = open_model(model, job.asked, device=job.device)
    given_evidence = open_given_evidence(job, network, labelled)
    lineage = prepare_model(job, network, model)
    job.warn_of_unused(unused_in_adaptation(network, job.settings))
    return adapt_model(job, network, lineage, data, given_evidence)


def adapt_model(job: Job, model: AudoFormer, lineage: Lineage, data: Data, given: GivenEvidence) -> Summary:
    """The steps of the picture above. They change `model`, which is the job's own copy."""
    images, embeddings, from_guide = _read_and_embed(job, model, data, given)
    labels = given.labels_of(images).to(job.device)
    job.inputs["images"] = images.digest()
    if given.labels:
        job.inputs["given_labels"] = images.digest(labels)

    with job.folder.locked():
        summary = job.finished_already()
        if summary:
            return summary
        with job.working(model, images):
            # The feed decodes and caches all that training needs, so it is opened only if it is used.
            open_feed = functools.cache(lambda: fine_tuning.open_feed(job, model, images))
            if embeddings is None:
                embeddings = embed_from_feed(model, open_feed(), job.settings, job.processes)
            source = FeatureSource(
                job, model, images, given.class_shares, labels, from_guide, embeddings, job.fingerprint
            )
            compares_all = _compares_every_image(job, images, lineage)
            if compares_all:
                source.outputs(len(images))  # while the model is still the original

            original, repair, repaired = _repair(job, model, images, lineage, source)
            old = decide(model, source.outputs(len(images)) if compares_all else original.outputs)
            earlier = _remembered_images(lineage, original.evidence) if repaired is original else None
            adapted = _fine_tune_or_change_head(job, model, open_feed, repaired, earlier)

            result = Result(original, repair, repaired, adapted, earlier)
            assessment = assess(job, model, result, data)
            run = describe_run(job, model, images, lineage, given, result, old, assessment)
        return job.finish(run.files, images, run.before, run.after, run.labels, **run.findings)


def prepare_model(job: Job, model: AudoFormer, given_as: Any) -> Lineage:
    """Settle how far the job may go with this model, and read what the model's own run has stored."""
    settings = job.settings
    record(model.backbone)
    known = fingerprint(model)
    lineage = Lineage(model, given_as, known)
    if settings.is_automatic:
        # Only a change to the head can avoid forgetting a chain's earlier images.
        if settings.epochs and (lineage.memory or not fine_tuning.can_learn(model, settings)):
            settings = replace(settings, epochs=0)
    elif lineage.memory and settings.epochs:
        job.reporter.warn(
            "Fine-tuning an adapted model can lose accuracy on the earlier kinds of image. "
            "--epochs 0 keeps it."
        )
    fine_tuning.require_trainable(model, settings)
    fine_tuning.require_domain_masks(model, settings)
    job.take_model(model, settings, known)
    return lineage


def extract_labels(settings: dict[str, Setting]) -> object:
    """The `labels` keyword. It may be a dataset or several locations, so only its name stays a setting."""
    labelled = settings.get("labels")
    if labelled is not None:
        settings["labels"] = ", ".join(map(str, locations_in(labelled))) or "a dataset"
    return labelled


def _read_and_embed(
    job: Job, model: AudoFormer, data: Data, given: GivenEvidence
) -> tuple[ImageSet, Tensor | None, dict[str, Tensor]]:
    """The one reading of the files: the images, the model's embeddings, and the guide's outputs.

    The embeddings are None if training will cache the frozen blocks' output: they then come from that cache.
    Some are NaN if they wait for the repair.
    """
    settings = job.settings
    encoders: list[Encoder] = []
    fingerprints: list[Fingerprint] = []
    preprocessings = [model.preprocessing]
    repairs = may_repair(model, settings)
    embeds_now = settings.is_automatic or repairs or not views_to_cache(model, settings, settings.epochs)
    if embeds_now:
        encoders.append(model.eval())
        fingerprints.append(job.fingerprint)
    if given.guide and given.guide_fingerprint:
        encoders.append(given.guide.encoder)
        fingerprints.append(given.guide_fingerprint)
        preprocessings.append(given.guide.encoder.preprocessing)

    with job.reporter.showing_bars(), running(settings):
        options = job.read_options(lambda: model.preprocessing)
        listing = list_data(data, model.classes, job.reporter, "optional", options, given.images)
        keep_pixels = repairs or settings.epochs > 0
        # On a card, the reader tries its back ends on a small case. The search's is tried at the same time.
        with job.reporter.relaying_warnings(), ThreadPoolExecutor(1) as thread:
            wanted = "reference" if settings.reference else settings.knn
            search_trial = thread.submit(knn.resolve_backend, job.device, wanted)
            reader = ImageReader(listing, preprocessings, settings, job.device, job.reporter, keep_pixels)
        job.backends["knn"] = search_trial.result()
        to_train = model if settings.epochs else None
        # A repair would waste the original's embeddings. They cost a card nothing, since it computes them
        # while the files are decoded, and waiting would mean decoding again if the pixels are not kept.
        waits = repairs and job.device.type == "cpu" and reader.keeps_pixels
        postponed = model if all(job.processes.collect(waits)) else None
        tables = embed(encoders, reader.batches(), settings, job.reporter, fingerprints, to_train, postponed)
        images = reader.finish()
        tables = [table[images.positions].to(job.device) for table in tables]
    require_enough(images)
    job.backends["loader"] = reader.loader
    model.to(job.device)

    from_guide = {}
    if given.guide:
        from_guide = given.guide.evidence(tables[-1])
        given.guide = None  # its memory goes to the steps that follow
    return images, tables[0] if embeds_now else None, from_guide


def _compares_every_image(job: Job, images: ImageSet, lineage: Lineage) -> bool:
    """Whether the original must classify every image, even if a repair that was judged on a sample stays.

    Labels need that for the score. Those of a chain's earlier runs may also have been drawn from that very
    sample, whose other images are then no fair one. A card has embedded every image already.
    """
    has_labels = (images.labels >= 0) | lineage.were_labelled(images.digests)
    return bool(has_labels.any()) or job.device.type != "cpu"


def _repair(
    job: Job, model: AudoFormer, images: ImageSet, lineage: Lineage, source: FeatureSource
) -> tuple[Features, Repair, Features]:
    """Try a repair of the model's features, and undo it if it must not stay.

    Returns the original's features, the repair, and the features of every image after it. If a repair stays,
    the original's features are only those of the images that it was judged on.
    """
    # New features would lose a chain's earlier images. There the cheap repair is only tried, to say its gain.
    protects_chain = job.settings.is_automatic and lineage.memory is not None
    count = images_to_judge_on(model, job.settings, source.labels)
    original = source.features(count)
    undo = remember_norm_layers(model.backbone)

    repair = repair_features(job, model, images, original.evidence)
    if not protects_chain:
        trained = self_train(job, model, images, original.adapter, original.evidence, original.outputs)
        repair = trained or repair

    if repair.kept != "original":
        changed = source.for_changed_backbone()
        judgement = judge_repair(job, original, repair, changed.features(count))
        # Unlike cards may round differently, so all processes take the first one's decision.
        estimate, is_better = job.processes.collect(judgement)[0]
        if is_better and not protects_chain:
            return original, repair, changed.features(len(images))
        undo()
        if is_better:
            job.reporter.say("A repair of the features was undone, to keep the earlier images.")
            repair = Repair("original", [], held_back=estimate)
        else:
            repair = Repair("original", [_UNDONE])
    original = source.features(len(images))
    return original, repair, original


def _remembered_images(lineage: Lineage, evidence: Evidence) -> memory.Memory | None:
    """A sample of the images of the chain's earlier runs, if it is in the space that the head reads now."""
    earlier = lineage.memory
    if earlier and earlier.evidence.embeddings.shape[1] == evidence.embeddings.shape[1]:
        return earlier
    return None


def _fine_tune_or_change_head(
    job: Job,
    model: AudoFormer,
    open_feed: Callable[[], PixelFeed],
    features: Features,
    earlier: memory.Memory | None,
) -> Adapted:
    """Leaves the model as it is to be saved: fine-tuned, with the fitted head, or as it came."""
    settings = job.settings
    fit, before = features.fit, features.outputs
    if not is_guarded(settings):
        return fine_tuning.train_as_told(job, model, open_feed(), fit, before)

    notes: tuple[str, ...] = ()
    trains = settings.epochs > 0
    if trains and settings.is_automatic:
        trains = all(job.processes.collect(fine_tuning.is_worth_fine_tuning(fit)))
    if trains:
        result = fine_tuning.train_and_check(job, model, open_feed(), fit, before)
        if isinstance(result, Adapted):
            return result
        notes = (result.reason,)

    verdict = fit.verdict
    head = fit.head
    if earlier and not verdict.is_harmful:
        head = memory.limit_forgetting(
            head, fit.sample.evidence, earlier.evidence, fit.sample.inputs.prior > 0
        )
        limited = fit.sample.verdict_on(head.apply(head_inputs(model, before), before.logits))
        if limited.rank > verdict.rank:
            verdict = limited
    if verdict.is_harmful:
        return Adapted("original", before, verdict, fit.holdout.agreement, notes)
    absorb_exactly(model, head, before.embeddings)
    return Adapted("head", through_head(model, before), verdict, fit.holdout.agreement, notes)
