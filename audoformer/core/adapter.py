"""`Adapter`: all that decides a label, on tensors or arrays."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from audoformer.core import memory
from audoformer.core.arguments import Array, as_class_shares, as_evidence
from audoformer.core.copies import GraphCache
from audoformer.core.evidence import Evidence
from audoformer.core.fitter import Findings, Fitter
from audoformer.core.head import HeadUpdate
from audoformer.core.labelling import NEIGHBOURS
from audoformer.core.outputs import Outputs
from audoformer.core.tiles import by_rows
from audoformer.errors import InputError
from audoformer_kernels.knn import resolve_backend

Result = Tensor | NDArray[Any]


class NotFittedError(InputError, AttributeError):
    """An AttributeError too, as in scikit-learn, so that `hasattr(adapter, "labels_")` works."""


class _Fit(NamedTuple):
    head: HeadUpdate
    probs: Tensor
    findings: Findings


class Adapter:
    """Adapts a classifier's linear head to unlabelled images, from their embeddings and logits.

    Arrays in give arrays out, and tensors give tensors on their device. No input is changed.

    Args:
        class_shares: "auto" finds out whether the classes are equally common, and "equal" assumes it.
            A share or a count for each class states them.
        unknown: whether some images may belong to none of the classes.
        seed: for all that is drawn at random. PyTorch's global generator is left alone.
        neighbours: how many similar images each image is joined to.
        knn: the back end of the neighbour search: "auto", "torch", "faiss" or "reference".
    """

    def __init__(
        self,
        class_shares: Literal["auto", "equal"] | Array = "auto",
        unknown: bool = False,
        seed: int = 0,
        *,
        neighbours: int = NEIGHBOURS,
        knn: str = "auto",
    ) -> None:
        self.class_shares = class_shares
        self.unknown = unknown
        self.seed = seed
        self.neighbours = neighbours
        self.knn = knn
        self._rows: memory.Memory | None = None
        """The remembered images, and then the last call's."""
        self._last_count = 0
        self._gives_tensors = False
        self._fit: _Fit | None = None

    def fit(
        self,
        embeddings: Array,
        logits: Array,
        *,
        guide_embeddings: Array | None = None,
        guide_logits: Array | None = None,
        labels: Array | None = None,
    ) -> Self:
        """Label these images and fit the head to them, forgetting any earlier ones.

        Args:
            embeddings: [N, D], what the classifier's last linear layer reads.
            logits: [N, C], what that layer gives, before any softmax.
            guide_embeddings: [N, G], the same images by a second, independent model.
            guide_logits: [N, C], that model's scores for the same classes, if it knows their names.
            labels: [N], the true class where it is known and -1 elsewhere.
        """
        self._take(None, embeddings, logits, guide_embeddings, guide_logits, labels)
        self._fitted()
        return self._own_rows()

    def partial_fit(
        self,
        embeddings: Array,
        logits: Array,
        *,
        guide_embeddings: Array | None = None,
        guide_logits: Array | None = None,
        labels: Array | None = None,
    ) -> Self:
        """Add a batch to a bounded sample of the earlier images. The arguments are those of `fit`.

        `logits` are always the original model's, and every batch comes with the same guide or with none.
        The fit itself waits until a result is read, so small batches cost little. `labels_`,
        `probabilities_` and `unknown_scores_` are then those of the last batch.
        """
        first = self._rows is None
        self._take(self._rows, embeddings, logits, guide_embeddings, guide_logits, labels)
        return self._own_rows() if first else self

    def predict_proba(self, embeddings: Array, logits: Array) -> Result:
        """[N, C] calibrated probabilities by the fitted head, from the original model's outputs."""
        _, adapted = self._through_head(embeddings, logits)
        return _as_result(adapted.softmax(dim=1), _has_tensor(embeddings, logits))

    def predict(self, embeddings: Array, logits: Array) -> Result:
        """[N] classes by the fitted head. With `unknown`, -1 is none of them."""
        rows, adapted = self._through_head(embeddings, logits)
        labels, detector = adapted.argmax(dim=1), self._fitted().findings.detector
        if detector is not None:
            with _in_fp32(rows.device):
                labels = labels.where(detector.scores(rows, adapted) <= detector.threshold.item(), -1)
        return _as_result(labels, _has_tensor(embeddings, logits))

    @property
    def labels_(self) -> Result:
        """[N] classes from all the evidence together. With `unknown`, -1 is none of them."""
        return self._of_last_call(self._fitted().findings.labels)

    @property
    def probabilities_(self) -> Result:
        """[N, C], calibrated. The largest of a row is at its label, unless that is -1."""
        return self._of_last_call(self._fitted().probs)

    @property
    def unknown_scores_(self) -> Result:
        """[N], from 0 to 1; higher is stranger."""
        return self._of_last_call(self._fitted().findings.unknown_scores)

    @property
    def health_(self) -> dict[str, Any]:
        """A run summary's `health`: the "verdict", its "reasons", and the weights under "evidence"."""
        return self._fitted().findings.health

    @property
    def warnings_(self) -> list[str]:
        """What a run would print as warnings."""
        return self._fitted().findings.warnings

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments. `deep` is there for scikit-learn."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: object) -> Self:
        """Change the constructor's arguments, for the next fit."""
        if strange := params.keys() - (known := self.get_params()).keys():
            raise InputError(f"Adapter has no parameter {min(strange)!r}. It has {', '.join(known)}.")
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self.get_params().items())
        return f"{type(self).__name__}({shown})"

    def __sklearn_is_fitted__(self) -> bool:
        return self._rows is not None

    def _take(self, earlier: memory.Memory | None, *arguments: Array | None) -> None:
        evidence = as_evidence(**dict(zip(Evidence._fields, arguments, strict=True)))
        fitter = self._new_fitter(evidence.logits)
        batch = evidence._replace(labels=evidence.given).present()
        self._rows = memory.joined(earlier and memory.bounded(earlier), batch, fitter.seed)
        self._fitter, self._fit = fitter, None
        self._last_count, self._gives_tensors = len(evidence.logits), _has_tensor(*arguments[:-1])

    def _own_rows(self) -> Self:
        """The caller may now overwrite its arrays. `fit` copies only the sample that is left of them."""
        self._rows = {name: part.clone() for name, part in (self._rows or {}).items()}
        return self

    def _new_fitter(self, logits: Tensor) -> Fitter:
        for name, least in (("seed", 0), ("neighbours", 1)):
            if not isinstance(value := getattr(self, name), Integral) or int(value) < least:
                raise InputError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
        if not isinstance(self.unknown, bool | np.bool_):
            raise InputError(f"`unknown` must be True or False, not {self.unknown!r}.")
        try:
            backend = resolve_backend(logits.device, self.knn)
        except (ValueError, RuntimeError, ImportError) as error:
            raise InputError(f"`knn`: {error}") from error
        shares = as_class_shares(self.class_shares, logits.shape[1])
        return Fitter(shares, int(self.neighbours), backend, {}, bool(self.unknown), int(self.seed))

    def _fitted(self) -> _Fit:
        if self._rows is None:
            raise NotFittedError("This Adapter is not fitted yet. Call `fit` or `partial_fit` first.")
        if self._fit is None:
            rows = {name: part for name, part in self._rows.items() if name in Evidence._fields}
            if not (rows["labels"] >= 0).any():
                del rows["labels"]
            with _in_fp32(rows["logits"].device):
                self._fit = _fit_once(replace(self._fitter, state={}, graphs=GraphCache()), Evidence(**rows))
            self._rows = memory.bounded(self._rows)
        return self._fit

    def _through_head(self, embeddings: Array, logits: Array) -> tuple[Tensor, Tensor]:
        head, rows = self._fitted().head, as_evidence(embeddings=embeddings, logits=logits)
        for name, part, width in zip(("embeddings", "logits"), rows[:2], head.weight.shape, strict=True):
            if part.shape[1] != width:
                raise InputError(f"`{name}` has {part.shape[1]:,} columns, and had {width:,} in the fit.")
        head = head._replace(weight=head.weight.to(rows.logits), bias=head.bias.to(rows.logits))
        with _in_fp32(rows.logits.device):
            return rows.embeddings, head.apply(rows.embeddings, rows.logits)

    def _of_last_call(self, values: Tensor) -> Result:
        return _as_result(values[-self._last_count :], self._gives_tensors)


def _fit_once(fitter: Fitter, evidence: Evidence) -> _Fit:
    head, embeddings = fitter(evidence, calibrated=True).head, evidence.embeddings
    adapted = head.apply(embeddings, evidence.logits)
    before, after = (Outputs(embeddings, part, None, None, embeddings) for part in (evidence.logits, adapted))
    findings = fitter.conclude(evidence, before, after)
    return _Fit(head, by_rows(_led_by, findings.labels, adapted, out=adapted), findings._replace(memory={}))


def _led_by(labels: Tensor, logits: Tensor) -> Tensor:
    """The softmax. Where the head could not follow a label, that class and its favourite change places."""
    probs = logits.softmax(dim=1)
    top, favourite = probs.max(dim=1, keepdim=True)
    wanted = labels[:, None].where(labels[:, None] >= 0, favourite)
    return probs.scatter(1, favourite, probs.gather(1, wanted)).scatter(1, wanted, top)


@contextmanager
def _in_fp32(device: torch.device) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _has_tensor(*arguments: Array | None) -> bool:
    return any(isinstance(argument, Tensor) for argument in arguments)


def _as_result(values: Tensor, as_tensor: bool) -> Result:
    return values if as_tensor else values.cpu().numpy()
