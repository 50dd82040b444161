"""Adaptation: encode the images, fit an `Adapter`, perhaps fine-tune, and write the run."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import torch

from audoformer.core import health, memory
from audoformer.core.adapter import Adapter, fit_of
from audoformer.core.evidence import Evidence
from audoformer.core.fitting import Fit
from audoformer.core.outputs import Outputs
from audoformer.core.space import NEIGHBOURS
from audoformer.core.unknown import fit_detector
from audoformer.core.verdict import Verdict
from audoformer.data.class_files import read_shares
from audoformer.data.given_labels import read_given_labels
from audoformer.data.image_set import list_data, open_images
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.reader import ImageReader
from audoformer.errors import InputError, TrainingError
from audoformer.jobs import fine_tuning
from audoformer.jobs.classes_draft import suggest_classes
from audoformer.jobs.machine import running
from audoformer.jobs.stage import Outcome, Stage
from audoformer.jobs.target_files import TargetFiles
from audoformer.models.embedding.embed import embed
from audoformer.models.fingerprint import fingerprint
from audoformer.models.head_update import absorb_exactly, head_inputs, head_outputs, through_head
from audoformer.models.libraries.guides import open_guide
from audoformer.models.libraries.rebuilding import record
from audoformer.models.network import AudoFormer
from audoformer.reports.wording import advice_by_labels
from audoformer.runs.folder import RunFolder
from audoformer.runs.lineage import Lineage
from audoformer.runs.predictions import Decision, decide
from audoformer.runs.scores import score
from audoformer.runs.storage import model_files
from audoformer.settings import Settings, asks_for_steps, is_guarded
from audoformer.training.feeds import PixelFeed
from audoformer.training.plan import Plan
from audoformer.training.runner import Runner
from audoformer_kernels import knn, mmd


class Adapted(NamedTuple):
    kept: Literal["original", "head", "fine-tuned"]
    outputs: Outputs
    verdict: Verdict
    holdout_agreement: float


class AdaptationStage(Stage):
    job = "adapt"
    doing = "Adapting to"
    lineage: Lineage

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        data: Any,
        classes: list[str],
        preprocessing: Preprocessing,
        labelled: Any,
        quiet: bool,
    ) -> None:
        """`labelled` is what --labels gives: a location, a `Dataset` or None."""
        super().__init__(settings, folder, quiet)
        reporter = self.reporter
        _require_workable(settings)
        if settings.class_shares not in ("auto", "equal"):
            self.inputs["stated_shares"] = read_shares(settings.class_shares, classes).tolist()
        self._guide = open_guide(settings.guide, classes, settings.prompt) if settings.guide else None
        self.reading = replace(self.reading, preprocessing=lambda: preprocessing)
        self._labels = None
        if labelled is not None:
            with reporter.showing_bars():
                self._labels = read_given_labels(labelled, classes, settings.skip_bad, self.reading, reporter)
        further = self._labels.sources if self._labels else ()
        self._data, self._classes, self._further = data, classes, further
        self._open = partial(
            open_images, data, classes, settings.skip_bad, reporter, "optional", self.reading, further
        )
        self._seconds_opening = time.perf_counter() - self._started

    def check_images(self) -> None:
        """For `run`, which refuses a bad target before it has a model to encode it with."""
        with self.reporter.showing_bars():
            self.opened(self._open())

    def prepare_from(
        self, model: AudoFormer, lineage: Lineage, settings: Settings, chosen: Mapping[str, Any]
    ) -> None:
        self._started = time.perf_counter() - self._seconds_opening
        self.lineage = lineage
        self._may_skip_training = "epochs" not in chosen and not asks_for_steps(chosen)
        # Only a change to the head can be held away from the earlier images.
        if self._may_skip_training and (lineage.memory or not fine_tuning.can_learn(model, settings)):
            settings = replace(settings, epochs=0)
        elif lineage.memory and settings.epochs:
            self.reporter.warn(
                "Fine-tuning an adapted model can lose accuracy on the earlier kinds of image. "
                "--epochs 0 keeps it."
            )
        fine_tuning.require_trainable(model, settings)
        record(model.backbone)
        self._take(model, settings)
        # A resume with other settings is refused before the pass; the model and images are compared after.
        self.folder.earlier_work({name: value for name, value in self.inputs.items() if name != "model"})
        with self.reporter.showing_bars(), running(settings):
            self._read_and_encode()
        self._plan()

    def _read_and_encode(self) -> None:
        model, settings, device, guide = self.model.eval(), self.settings, self.processes.device, self._guide
        # Training that is sure to cache views takes its first outputs from them, and spares a pass.
        by_views = settings.epochs and not self._may_skip_training and model.backbone.state_shape
        networks = [model] * (not (by_views and settings.cached_views)) + ([guide.network] if guide else [])
        listing = list_data(self._data, self._classes, self.reporter, "optional", self.reading, self._further)
        preprocessings = [network.preprocessing for network in (model, *networks)]
        reader = ImageReader(listing, preprocessings, settings, device, self.reporter, bool(settings.epochs))
        trained = model if settings.epochs else None
        fingerprints = [fingerprint(network) for network in networks]
        tables = embed(networks, reader.batches(), settings, self.reporter, fingerprints, trained)
        self.opened(images := reader.finish())
        self.backends["loader"] = reader.loader
        rows = {n: table[images.positions].to(device) for n, table in zip(networks, tables, strict=True)}
        self._embeddings = rows.get(model)
        self._from_guide = guide.evidence(rows[guide.network]) if guide else {}
        self._guide = None  # its memory then goes to training
        self._given = self._labels.for_images(images) if self._labels else torch.full((len(images),), -1)
        self.inputs["images"] = images.digest()
        if self._labels:
            self.inputs["given_labels"] = images.digest(self._given)

    def plan(self) -> list[Plan]:
        model, settings, device = self.model, self.settings, self.processes.device
        self.backends["knn"] = (
            "reference" if settings.reference else knn.resolve_backend(device, settings.knn)
        )
        if not settings.epochs:
            return []
        if settings.beta and settings.method == Settings.method:
            self.backends["mmd"] = "reference" if settings.reference else mmd.resolve_backend(device)
        return fine_tuning.plans_for(
            model, settings, len(self.images), device, self.folder.beginning.always_has_adm
        )

    def work(self) -> Outcome:
        before = self._first_outputs()
        old = decide(self.model, before)
        evidence = Evidence(
            head_inputs(self.model, before),
            before.logits,
            self._given.to(self.processes.device),
            **self._from_guide,
        )
        adapter = self._adapter().fit(**evidence._asdict())
        adapted = self._adapt(fit_of(adapter), evidence, before)
        return self._write(adapter, evidence, before, old, adapted)

    @cached_property
    def _feed(self) -> PixelFeed:
        return self.open_feed()

    def _first_outputs(self) -> Outputs:
        model = self.model.to(self.processes.device).train(bool(self.plans))
        model.adm_use = "never"
        if (embeddings := self._embeddings) is not None:
            outputs = head_outputs(model, embeddings)
        else:
            runner = Runner(model, self._feed, self.processes, self.backends["precision"])
            outputs = runner.observe(torch.arange(len(self.images)), self.reporter)
        if not (outputs.embeddings.isfinite().all() and outputs.logits.isfinite().all()):
            raise TrainingError("The model's output is not finite on these images. Try --precision fp32.")
        return outputs

    def _adapter(self) -> Adapter:
        settings = self.settings
        shares = self.inputs.get("stated_shares", settings.class_shares)
        neighbours = settings.neighbours if settings.method == Settings.method else None
        return Adapter(
            shares,
            settings.unknown,
            settings.seed,
            neighbours=neighbours or NEIGHBOURS,
            knn=self.backends["knn"],
        )

    def _adapt(self, fit: Fit, evidence: Evidence, before: Outputs) -> Adapted:
        """Leaves the model as it is to be saved."""
        verdict = fit.verdict
        if self.plans and (
            not self._may_skip_training or all(self.processes.collect(fine_tuning.may_pay(fit)))
        ):
            guarded = partial(fine_tuning.fine_tune, processes=self.processes)
            train = guarded if is_guarded(self.settings) else fine_tuning.train_as_told
            result = train(self.plans[-1], fit, before, lambda: self.train(self._feed))
            if isinstance(result, fine_tuning.Trained):
                verdict = result.verdict.rejecting(float((fit.labels < 0).float().mean()))
                return Adapted("fine-tuned", result.outputs, verdict, result.holdout_agreement)
            verdict = verdict._replace(reasons=[*verdict.reasons, result.reason])
        head = fit.head
        if (earlier := self._earlier_images(evidence)) and not verdict.is_harmful:
            head = memory.limit_forgetting(head, fit.sample.evidence, earlier.evidence, fit.sample.inputs.prior > 0)
            spared = fit.sample.verdict_on(head.apply(evidence.embeddings, evidence.logits))
            verdict = max(verdict, spared, key=lambda one: one.rank)
        if verdict.is_harmful:
            return Adapted("original", before, verdict, fit.holdout.agreement)
        absorb_exactly(self.model, head, before.embeddings)
        return Adapted("head", through_head(self.model, before), verdict, fit.holdout.agreement)

    def _earlier_images(self, now: Evidence) -> memory.Memory | None:
        earlier = self.lineage.memory
        return (
            earlier if earlier and earlier.evidence.embeddings.shape[1] == now.embeddings.shape[1] else None
        )

    def _renew_detector(self, after: Outputs, fit: Fit) -> None:
        model, rows = self.model, slice(memory.capacity(len(self.model.classes)))
        if model.detector and not self.settings.unknown:
            self.reporter.warn("The model found images of no class. Without --unknown, the new one does not.")
        scored = after.embeddings[rows], after.logits[rows], fit.unknown_scores[rows]
        model.detector = fit_detector(*scored) if self.settings.unknown else None

    def _write(
        self, adapter: Adapter, evidence: Evidence, before: Outputs, old: Decision, adapted: Adapted
    ) -> Outcome:
        model, images, settings = self.model, self.images, self.settings
        fit, after = fit_of(adapter), adapted.outputs
        if adapted.kept != "original":
            self._renew_detector(after, fit)
        given = self._given >= 0
        trained_on = given | self.lineage.were_labelled(images.digests)
        target = TargetFiles(images, model, old, before, after, trained_on)
        labels = images.labels.where(~trained_on, -1)

        earlier = self._earlier_images(evidence)
        found = adapter.health_ | adapted.verdict._asdict() | health.compare(fit.sample, before, after)
        found["evidence"]["earlier_images"] = len(earlier.keys) if earlier else 0
        if settings.method != Settings.method:
            found["assumed_shares"] = "equal"
        scores = [score(predicted, labels, images.classes) for predicted in target.predicted]
        if scores[0] and scores[1]:
            found |= advice_by_labels(scores[0].accuracy, scores[1].accuracy, adapted.verdict)
        for warning in adapter.warnings_ if settings.method == Settings.method else ():
            self.reporter.warn(warning)
        if adapted.verdict.is_harmful and adapted.kept != "original":
            self.reporter.warn(f"The verdict is {adapted.verdict.verdict}. {adapted.verdict.reasons[0]}")

        now = Evidence(head_inputs(model, after), after.logits, evidence.labels)
        labelled = [
            digest for digest, is_given in zip(images.digests, given.tolist(), strict=True) if is_given
        ]
        files = model_files(model, self.stored_settings, self.lineage.described(self.inputs["model"]))
        files |= self.lineage.next_file(
            memory.joined(earlier, now, settings.seed).bounded(), fit.guide_head, labelled
        )
        combined = fit.labels if fit.guide_head or labelled else None
        files |= target.files(adapter, evidence.guide_logits, combined, settings.seed)
        if settings.classes is None:
            files |= suggest_classes(
                images.classes, before.logits.argmax(dim=1).cpu(), self.folder.path, self.reporter
            )
        return Outcome(files, *target.predicted, labels, found, adapted.kept, adapted.holdout_agreement)


def _require_workable(settings: Settings) -> None:
    if settings.epochs == 0 and not is_guarded(settings):
        raise InputError(
            "--epochs 0 would change nothing: only the default method, with --refit and its own labels, "
            "fits the head without training."
        )
    evidence = [name for name in ("guide", "labels", "unknown") if getattr(settings, name)]
    if evidence and settings.pseudo_labels != "graph":
        raise InputError(f"--{evidence[0]} needs --pseudo-labels graph; the paper's centroids cannot use it.")
