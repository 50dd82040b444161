"""What the user gives beside the model and the images: a guide, true labels and class shares."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from audoformer.data.class_files import read_shares
from audoformer.data.given_labels import NONE_OF_THE_CLASSES, GivenLabels, read_given_labels
from audoformer.data.image_set import ImageSet
from audoformer.data.sources import Source
from audoformer.errors import InputError
from audoformer.jobs.job import Job
from audoformer.models.fingerprint import Fingerprint, fingerprint
from audoformer.models.libraries.guides import Guide, open_guide
from audoformer.models.libraries.prompts import describe_prompts
from audoformer.models.network import AudoFormer
from audoformer.runs import migrations
from audoformer.settings import Settings, is_guarded


@dataclass
class GivenEvidence:
    class_shares: str | list[float]
    """As `Adapter` takes them."""
    labels: GivenLabels | None = None
    guide: Guide | None = None
    guide_location: str = ""
    """Where to find the guide again, from any folder."""
    guide_prompts: list[str] = field(default_factory=list)
    guide_fingerprint: Fingerprint | None = None

    @property
    def images(self) -> list[Source]:
        """The labelled images, which are added to the target set if they are not in it."""
        return self.labels.sources if self.labels else []

    def labels_of(self, images: ImageSet) -> Tensor:
        """Each image's given label, or -1."""
        return self.labels.for_images(images) if self.labels else torch.full((len(images),), -1)


def open_given_evidence(job: Job, model: AudoFormer, labelled: Any) -> GivenEvidence:
    """`labelled` is the `labels` keyword as it was given. Without it, a config file may name some."""
    settings = job.settings
    require_usable_evidence(settings)
    given = GivenEvidence(settings.class_shares)
    if settings.class_shares not in ("auto", "equal"):
        given.class_shares = read_shares(settings.class_shares, model.classes).tolist()
        job.inputs["stated_shares"] = given.class_shares

    if model.prompts:
        job.reporter.say(f"The model is asked {describe_prompts(model.prompts)}")
    if settings.guide:
        job.reporter.say(f"Opening the guide, for {len(model.classes):,} classes")
        given.guide = open_guide(settings.guide, model.classes, settings.prompt, job.device)
        given.guide_prompts = list(given.guide.prompts)
        given.guide_fingerprint = fingerprint(given.guide.encoder)
        folder = Path(settings.guide).expanduser()
        given.guide_location = str(folder.resolve()) if folder.exists() else settings.guide
        job.inputs["guides_weights"] = given.guide_fingerprint.digest
        if given.guide.prompts:
            job.reporter.say(f"The guide is asked {describe_prompts(given.guide.prompts)}")
        else:
            job.reporter.say("The guide is used as a plain encoder.")

    if labelled is None:
        labelled = settings.labels
    if labelled is not None:
        options = job.read_options(lambda: model.preprocessing)
        with job.reporter.showing_bars():
            given.labels = read_given_labels(
                labelled, model.classes, settings.skip_bad, options, job.reporter
            )
        given.labels = _settle_labels_of_no_class(job, given.labels)
    return given


def _settle_labels_of_no_class(job: Job, labels: GivenLabels) -> GivenLabels:
    """A label of "none" turns --unknown on, unless the user has set that."""
    if not migrations.takes_labels_of_no_class(job.inputs["began_as"]):
        with_a_class = GivenLabels([], {})
        for source, (digest, label) in zip(labels.sources, labels.by_digest.items(), strict=True):
            if label != NONE_OF_THE_CLASSES:
                with_a_class.sources.append(source)
                with_a_class.by_digest[digest] = label
        return with_a_class
    if NONE_OF_THE_CLASSES in labels.by_digest.values() and "unknown" not in job.chosen:
        job.reporter.say("Some labels say that an image is of no class, so --unknown is on.")
        job.settings = replace(job.settings, unknown=True)
    return labels


def require_usable_evidence(settings: Settings) -> None:
    if settings.epochs == 0 and not is_guarded(settings):
        raise InputError(
            "--epochs 0 would change nothing: only the default method, with --refit and its own labels, "
            "fits the head without training."
        )
    for name in ("guide", "labels", "unknown"):
        if getattr(settings, name) and settings.pseudo_labels != "graph":
            raise InputError(f"--{name} needs --pseudo-labels graph; the paper's centroids cannot use it.")
