"""`Adapter`, the public estimator: it checks its arguments, keeps the state, and calls `fitting.fit`."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from audoformer.core import adapter_file, earlier_pickles, fitting, health, memory
from audoformer.core.adapter_state import AdapterState, Results
from audoformer.core.arguments import Array, as_evidence, as_prior, as_tensor
from audoformer.core.caller_state import default_torch_state
from audoformer.core.evidence import NO_LABEL, NONE_OF_THE_CLASSES, Evidence
from audoformer.core.outputs import Outputs
from audoformer.core.sample import Options
from audoformer.core.space import NEIGHBOURS
from audoformer.core.suggestions import Pool, suggestions
from audoformer.core.unknown import THRESHOLD
from audoformer.errors import InputError
from audoformer_kernels.knn import resolve_backend

Result = Tensor | NDArray[Any]
_MANY_UNKNOWN = 0.15  # the share of the images at which a fit without `unknown` warns
_LITTLE_AGREEMENT = 0.5  # the share of the labels under which the guide's answers cause a warning

earlier_pickles.register_former_classes()


@contextmanager
def _plain_fp32() -> Iterator[None]:
    """Work in fp32 without gradients, whatever autocast, default dtype or device the caller has set."""
    with default_torch_state(), torch.no_grad():
        yield


class NotFittedError(InputError, AttributeError):
    """An AttributeError too, as in scikit-learn, so that `hasattr(adapter, "labels_")` works."""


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
        self._state: AdapterState | None = None
        self._fit: fitting.Fit | None = None
        """The last fit in full, for `fit_of`. It is not stored."""

    @_plain_fp32()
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
            labels: [N], the true class where it is known, -2 for an image that is known to be of none of
                the classes, and -1 elsewhere.
        """
        batch = as_evidence(embeddings, logits, labels, guide_embeddings, guide_logits)
        self._add_batch(None, batch, _has_tensor(embeddings, logits, guide_embeddings, guide_logits))
        self._results()
        return self

    @_plain_fp32()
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
        batch = as_evidence(embeddings, logits, labels, guide_embeddings, guide_logits)
        batch = batch.map(torch.clone)  # the caller may reuse its arrays
        earlier = self._state.memory.bounded() if self._state else None
        self._add_batch(earlier, batch, _has_tensor(embeddings, logits, guide_embeddings, guide_logits))
        return self

    @_plain_fp32()
    def predict_proba(
        self,
        embeddings: Array,
        logits: Array,
        *,
        guide_embeddings: Array | None = None,
        guide_logits: Array | None = None,
    ) -> Result:
        """[N, C] probabilities by the fitted head, from the original's outputs, calibrated for new images.

        With the guide's outputs too, as they were given to the fit, it is the answer of both models together.
        """
        results = self._results()
        rows = as_evidence(embeddings, logits, None, guide_embeddings, guide_logits)
        _require_same_widths(rows, self._fitted_state().memory.evidence)
        head = results.head.to(rows.logits.device)
        probs = torch.empty_like(rows.logits)
        for place, tile in rows.tiles():
            adapted = head.apply(tile.embeddings, tile.logits)
            if results.guide_head and len(tile.spaces) > 1:
                adapted = results.guide_head.combined(adapted, tile)
            probs[place] = adapted.softmax(dim=1)
        return _as_result(probs, _has_tensor(embeddings, logits))

    @_plain_fp32()
    def predict(self, embeddings: Array, logits: Array) -> Result:
        """[N] classes by the fitted head. With `unknown`, -1 is none of them."""
        results = self._results()
        rows = as_evidence(embeddings, logits)
        _require_same_widths(rows, self._fitted_state().memory.evidence)
        adapted = results.head.to(rows.logits.device).apply(rows.embeddings, rows.logits)
        labels = adapted.argmax(dim=1)
        if results.detector:
            labels[results.detector.scores(rows.embeddings, adapted) > THRESHOLD] = -1
        return _as_result(labels, _has_tensor(embeddings, logits))

    @_plain_fp32()
    def suggest(self, n: int) -> Result:
        """The indices of the `n` rows most worth labelling, the best first, as `labels_` counts them.

        Rows that came with a label are left out, so there may be fewer. They are no random sample, and
        must not be used to measure accuracy.
        """
        if isinstance(n, bool) or not isinstance(n, Integral) or n < 0:
            raise InputError(f"`n` must be a whole number of at least 0, not {n!r}.")
        results, state = self._results(), self._fitted_state()
        earlier_rows = len(results.labels) - len(state.unlabelled)
        eligible = torch.cat([state.unlabelled.new_zeros(earlier_rows), state.unlabelled])
        rows = suggestions(results.pool, eligible, int(n), state.options.seed)
        return _as_result(rows - earlier_rows, state.gives_tensors)

    @_plain_fp32()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the adapter to a versioned file, with its fit and its sample of the images' embeddings."""
        parameters = {name: _as_json(name, value) for name, value in self.get_params().items()}
        adapter_file.write(Path(path).expanduser(), parameters, self._state)

    @classmethod
    @_plain_fp32()
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read an adapter that `save` wrote, onto the CPU. The file cannot run code."""
        parameters, state = adapter_file.read(Path(path).expanduser())
        adapter = cls().set_params(**parameters)
        adapter._state = state
        return adapter

    @property
    def labels_(self) -> Result:
        """[N] classes from all the evidence together. With `unknown`, -1 is none of them."""
        return self._of_last_batch(self._results().labels)

    @property
    def probabilities_(self) -> Result:
        """[N, C], from all the evidence together. The largest of a row is at its label, unless that is -1."""
        return self._of_last_batch(self._results().probs)

    @property
    def unknown_scores_(self) -> Result:
        """[N], from 0 to 1; over 0.5, an image is taken to be of no class."""
        return self._of_last_batch(self._results().unknown_scores)

    @property
    def health_(self) -> dict[str, Any]:
        """A run summary's `health`: the "verdict", its "reasons" and the "next_step"."""
        return self._results().health

    @property
    def warnings_(self) -> list[str]:
        """What a run would print as warnings."""
        figures, state = self.health_["evidence"], self._fitted_state()
        warnings = []
        agreement = figures["guide_agreement"]
        if agreement is not None and agreement < _LITTLE_AGREEMENT:
            warnings.append(
                f"The guide's own answers match only {agreement:.0%} of the labels. "
                "Check the class names, their order and the prompt."
            )
        some_are_labelled_so = bool((state.memory.evidence.labels == NONE_OF_THE_CLASSES).any())
        if not state.options.unknown and (figures["unknown_share"] > _MANY_UNKNOWN or some_are_labelled_so):
            warnings.append(
                f"About {figures['unknown_share']:.0%} of the images look like none of the classes. "
                "If some are of no class, --unknown (unknown=True) gives them no label."
            )
        return warnings

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments. `deep` is there for scikit-learn."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: object) -> Self:
        """Change the constructor's arguments, for the next fit."""
        known = self.get_params()
        for name in params:
            if name not in known:
                raise InputError(f"Adapter has no parameter {name!r}. It has {', '.join(known)}.")
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self.get_params().items())
        return f"{type(self).__name__}({shown})"

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    @_plain_fp32()
    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the state in the form of `save`, so that it names no internal class."""
        return vars(self) | {"_state": adapter_file.to_bytes({}, self._state), "_fit": None}

    @_plain_fp32()
    def __setstate__(self, attributes: dict[str, Any]) -> None:
        attributes = dict(attributes)
        if "_state" in attributes:
            _, state = adapter_file.from_bytes(attributes["_state"])
        else:
            state = earlier_pickles.take_state(attributes)
        vars(self).update(attributes, _state=state, _fit=None)

    def _add_batch(self, earlier: memory.Memory | None, batch: Evidence, gives_tensors: bool) -> None:
        options = self._checked_options(batch.logits)
        rows = memory.joined(earlier, batch, options.seed)
        self._state = AdapterState(options, rows, batch.labels == NO_LABEL, gives_tensors)
        self._fit = None

    def _checked_options(self, logits: Tensor) -> Options:
        for name, least in (("seed", 0), ("neighbours", 1)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or int(value) < least:
                raise InputError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
        if not isinstance(self.unknown, bool | np.bool_):
            raise InputError(f"`unknown` must be True or False, not {self.unknown!r}.")
        try:
            resolve_backend(logits.device, self.knn)
        except (ValueError, RuntimeError, ImportError) as error:
            raise InputError(f"`knn`: {error}") from error
        prior = as_prior(self.class_shares, logits.shape[1])
        if prior is not None:
            prior = prior.to(logits.device)
        return Options(prior, bool(self.unknown), int(self.seed), int(self.neighbours), self.knn)

    def _fitted_state(self) -> AdapterState:
        if self._state is None:
            raise NotFittedError("This Adapter is not fitted yet. Call `fit` or `partial_fit` first.")
        return self._state

    @_plain_fp32()
    def _results(self) -> Results:
        """The results, after making the fit if `partial_fit` has left it waiting."""
        state = self._fitted_state()
        if state.results is None:
            fit = fit_of(self)
            is_labelled = fit.sample.evidence.labels != NO_LABEL
            state.results = Results(
                head=fit.head,
                guide_head=fit.guide_head,
                detector=fit.detector if state.options.unknown else None,
                probs=fit.probs,
                unknown_scores=fit.unknown_scores,
                labels=fit.labels,
                pool=Pool(fit.sample.inputs.spaces[0].points, is_labelled, fit.sample.rows, fit.sample.nodes),
                health=self._health(fit, state.memory.evidence),
            )
            state.memory = state.memory.bounded()  # a copy, so the caller may now overwrite its arrays
        return state.results

    def _health(self, fit: fitting.Fit, evidence: Evidence) -> dict[str, Any]:
        embeddings = evidence.embeddings
        before = Outputs(embeddings, evidence.logits, None, None, embeddings)
        after = before._replace(logits=fit.head.apply(embeddings, evidence.logits))
        assumed_shares = "stated"
        if isinstance(self.class_shares, str):
            assumed_shares = "estimated" if self.class_shares == "auto" else "equal"
        guide_agreement = None
        if evidence.guide_logits is not None:
            agrees = evidence.guide_logits.argmax(dim=1) == fit.probs.argmax(dim=1)
            guide_agreement = float(agrees.float().mean())
        return {
            **fit.verdict._asdict(),
            "assumed_shares": assumed_shares,
            **health.compare(fit.sample, before, after),
            "evidence": {
                "labels": int((evidence.labels != NO_LABEL).sum()),
                "unknown_share": float((fit.unknown_scores > THRESHOLD).float().mean()),
                "guide_agreement": guide_agreement,
                "earlier_images": 0,
            },
        }

    def _of_last_batch(self, values: Tensor) -> Result:
        state = self._fitted_state()
        return _as_result(values[-len(state.unlabelled) :], state.gives_tensors)


@_plain_fp32()
def fit_of(adapter: Adapter) -> fitting.Fit:
    """The adapter's fit in full, for a run, which puts the head into its model."""
    if adapter._fit is None:
        state = adapter._fitted_state()
        adapter._fit = fitting.fit(state.memory, state.options)
    return adapter._fit


def _require_same_widths(rows: Evidence, fitted: Evidence) -> None:
    """New rows may leave the guide out altogether. All else must be as wide as it was in the fit."""
    names = ["embeddings", "logits"]
    if len(rows.spaces) > 1:
        names += ["guide_embeddings", "guide_logits"]
    for name in names:
        now, then = _columns(getattr(rows, name)), _columns(getattr(fitted, name))
        if now != then:
            raise InputError(f"`{name}` has {now:,} columns, and had {then:,} in the fit.")


def _columns(matrix: Tensor | None) -> int:
    return 0 if matrix is None else matrix.shape[1]


def _as_json(name: str, parameter: Any) -> Any:
    """A parameter with any array, tensor or NumPy number in it as plain Python values."""
    if isinstance(parameter, str | int):
        return parameter
    return as_tensor(name, parameter).tolist()


def _has_tensor(*arguments: Array | None) -> bool:
    return any(isinstance(argument, Tensor) for argument in arguments)


def _as_result(values: Tensor, gives_tensors: bool) -> Result:
    return values if gives_tensors else values.cpu().numpy()
