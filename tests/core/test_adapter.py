"""`Adapter` as an estimator: what it takes, what it gives, and what it leaves alone."""

import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from audoformer import Adapter, InputError
from tests.core.seen_by import accuracy, target

TASK = target()
FEW = TASK.labels.where(torch.arange(len(TASK.labels)) < 12, -1)
ALL = {"embeddings": TASK.embeddings, "logits": TASK.logits, **TASK.guide, "labels": FEW}
RESULTS = "labels_", "probabilities_", "unknown_scores_"


@pytest.fixture(scope="module")
def fitted():
    return Adapter(unknown=True).fit(**ALL)


def test_the_manual_s_example_runs_without_the_heavy_libraries():
    page = (Path(__file__).parents[2] / "docs" / "adapter.md").read_text()
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", page))
    checks = (
        "import sys\n"
        "assert (adapter.predict(embeddings, logits) == truth).mean() > (logits.argmax(1) == truth).mean()\n"
        "assert not {'timm', 'transformers', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", f"{code}\n{checks}"], check=True)


def test_results_fit_together(fitted):
    known = fitted.labels_ >= 0
    assert fitted.probabilities_.shape == TASK.logits.shape
    torch.testing.assert_close(fitted.probabilities_.sum(dim=1), torch.ones(len(known)))
    assert torch.equal(fitted.probabilities_.argmax(dim=1)[known], fitted.labels_[known])
    assert torch.equal(fitted.unknown_scores_ <= 0.5, known)
    assert json.loads(json.dumps(fitted.health_, allow_nan=False))["evidence"]["labels"] == 12


def read_only(tensor):
    array = tensor.numpy().copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("convert", "kind"),
    [
        (read_only, np.ndarray),
        (lambda tensor: tensor.flip(0).numpy()[::-1], np.ndarray),
        (torch.Tensor.tolist, np.ndarray),
        (torch.Tensor.double, torch.Tensor),
        (lambda tensor: tensor.float().clone().requires_grad_(), torch.Tensor),
    ],
    ids=["read-only", "reversed", "lists", "float64", "requires_grad"],
)
@pytest.mark.filterwarnings("error")
def test_every_form_of_input_gives_the_same_results_in_its_own_form(convert, kind, fitted):
    adapter = Adapter(unknown=True).fit(**{name: convert(part) for name, part in ALL.items()})
    for name in RESULTS:
        assert isinstance(result := getattr(adapter, name), kind)
        assert np.array_equal(result, getattr(fitted, name))
    assert isinstance(adapter.predict_proba(convert(TASK.embeddings), convert(TASK.logits)), kind)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_it_works_in_fp32_on_half_inputs_and_under_autocast(dtype):
    rows = TASK.embeddings.to(dtype), TASK.logits.to(dtype)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        probs = Adapter().fit(*rows).predict_proba(*rows)
    rows = [part.float() for part in rows]
    assert torch.equal(probs, Adapter().fit(*rows).predict_proba(*rows))


def test_the_callers_default_dtype_and_device_make_no_difference(fitted):
    rows = TASK.embeddings, TASK.logits
    expected = [fitted.probabilities_, fitted.predict_proba(*rows), fitted.predict(*rows), fitted.suggest(5)]
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.autocast("cpu", torch.bfloat16):
            adapter = pickle.loads(pickle.dumps(Adapter(unknown=True).partial_fit(**ALL)))
            found = [adapter.probabilities_, adapter.predict_proba(*rows), adapter.predict(*rows)]
            found.append(adapter.suggest(5))
            assert torch.ones(1).is_meta and torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(map(torch.equal, found, expected))


def test_inputs_and_the_global_generator_are_left_alone():
    given, state = {name: part.clone() for name, part in ALL.items()}, torch.get_rng_state()
    Adapter(unknown=True).fit(**given).predict(given["embeddings"], given["logits"])
    assert all(torch.equal(given[name], part) for name, part in ALL.items())
    assert torch.equal(torch.get_rng_state(), state)


def test_a_second_fit_forgets_the_first(fitted):
    other = target(classes=3)
    again = Adapter(unknown=True).fit(other.embeddings, other.logits).fit(**ALL)
    assert torch.equal(again.probabilities_, fitted.probabilities_)


def test_it_pickles(fitted):
    copy, rows = pickle.loads(pickle.dumps(fitted)), (TASK.embeddings, TASK.logits)
    assert torch.equal(copy.predict_proba(*rows), fitted.predict_proba(*rows))
    assert torch.equal(copy.predict(*rows), fitted.predict(*rows))
    assert copy.health_ == fitted.health_


def test_scikit_learn_can_clone_it(fitted):
    clone = pytest.importorskip("sklearn.base").clone(fitted).set_params(seed=3)
    assert clone.get_params() == fitted.get_params() | {"seed": 3}
    assert not hasattr(clone, "labels_")
    with pytest.raises(InputError, match="no parameter 'sead'"):
        clone.set_params(sead=1)


def test_before_a_fit_it_says_so():
    with pytest.raises(InputError, match="not fitted"):
        Adapter().predict_proba(TASK.embeddings, TASK.logits)


def test_stated_shares_may_be_counts():
    task = TASK.rows(TASK.labels < 2)
    adapter = Adapter(class_shares=[40, 40, 0, 0, 0]).fit(task.embeddings, task.logits)
    assert adapter.health_["assumed_shares"] == "stated"
    assert set(adapter.labels_.tolist()) == {0, 1}
    assert accuracy(adapter.labels_, task.labels) > accuracy(task.logits, task.labels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"embeddings": TASK.embeddings[1:]}, "`embeddings` has 199 rows and `logits` has 200"),
        ({"embeddings": TASK.embeddings[0]}, "must be a matrix"),
        ({"embeddings": TASK.embeddings[:0]}, "must be a matrix"),
        ({"embeddings": None}, "`embeddings` is None"),
        ({"embeddings": [[1.0], [1.0, 2.0]]}, "not an array of numbers"),
        ({"embeddings": TASK.embeddings.to_sparse()}, "dense"),
        ({"logits": TASK.logits[:, :1]}, "a column for each class"),
        ({"logits": TASK.logits.index_fill(0, torch.tensor(7), torch.nan)}, "`logits` has a NaN.* row 7"),
        ({"guide_embeddings": TASK.guide_embeddings * torch.inf}, "`guide_embeddings` has a NaN"),
        ({"guide_logits": TASK.guide_logits[:, :4]}, "`guide_logits` has 4 classes"),
        ({"logits": TASK.logits.softmax(dim=1)}, "`logits` holds probabilities"),
        ({"logits": TASK.logits.softmax(dim=1).round(decimals=2)}, "`logits` holds probabilities"),
        ({"guide_logits": 100 * TASK.guide_logits.softmax(dim=1)}, "`guide_logits` holds probabilities"),
        ({"labels": FEW[:12]}, "Use -1 for no label"),
        ({"labels": FEW + 1}, "row 4 has 5"),
        ({"labels": FEW - 2}, "row 12 has -3"),
        ({"labels": FEW + 0.5}, "whole numbers"),
        ({"labels": ["mug"] * 200}, "not an array of numbers"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        Adapter().fit(**ALL | change)


@pytest.mark.parametrize(
    "params",
    [
        {"class_shares": "even"},
        {"class_shares": [1, 1]},
        {"class_shares": [1, 1, 1, 1, -1]},
        {"class_shares": [0] * 5},
        {"unknown": "yes"},
        {"seed": 0.5},
        {"neighbours": 0},
        {"knn": "annoy"},
    ],
    ids=str,
)
def test_a_bad_parameter_is_named(params):
    with pytest.raises(InputError, match=next(iter(params))):
        Adapter(**params).fit(**ALL)


def test_the_logarithms_of_probabilities_serve_as_logits():
    rows, logs = (TASK.embeddings, TASK.logits), (TASK.embeddings, TASK.logits.log_softmax(dim=1))
    adapter = Adapter().fit(*rows)
    assert accuracy(Adapter().fit(*logs).predict(*logs), adapter.predict(*rows)) > 0.95
    with pytest.raises(InputError, match="holds probabilities"):
        adapter.predict(TASK.embeddings, TASK.logits.softmax(dim=1))


def test_new_rows_must_be_as_wide_as_the_fitted_ones(fitted):
    with pytest.raises(InputError, match="`embeddings` has 3 columns, and had 48"):
        fitted.predict_proba(TASK.embeddings[:, :3], TASK.logits)


@pytest.mark.parametrize(
    "task",
    [
        *(TASK.rows(slice(count)) for count in (1, 2, 3, 7)),
        TASK.rows(torch.zeros(30, dtype=torch.long)),
        TASK.rows(TASK.labels == 0),
        TASK._replace(logits=0 * TASK.logits, guide_logits=0 * TASK.logits),
        TASK._replace(embeddings=0 * TASK.embeddings, guide_embeddings=TASK.guide_embeddings[:, :1]),
        TASK.only_classes([0, 1]),
    ],
    ids=["1", "2", "3", "7", "one image", "one class", "no logits", "no embeddings", "two classes"],
)
def test_degenerate_targets_give_finite_results(task):
    first = task.labels.where(torch.arange(len(task.labels)) == 0, -1)
    for evidence in ({}, task.guide, {"guide_embeddings": task.guide_embeddings, "labels": first}):
        adapter = Adapter(unknown=True).fit(task.embeddings, task.logits, **evidence)
        assert all(getattr(adapter, name).isfinite().all() for name in RESULTS)
        assert adapter.predict(TASK.embeddings, torch.zeros(200, task.logits.shape[1])).shape == (200,)
        json.dumps(adapter.health_, allow_nan=False)


@pytest.mark.parametrize("left_out", ["labels", "guide_logits"])
def test_tensors_stay_on_the_card(left_out, card, monkeypatch):
    monkeypatch.setattr("audoformer.core.memory._LEAST_ROWS", 150)
    evidence = ALL | {left_out: None}
    on_card = {name: part.to(card) for name, part in evidence.items() if part is not None}
    adapter, on_host = Adapter(unknown=True).fit(**on_card), Adapter(unknown=True).fit(**evidence)
    assert all(getattr(adapter, name).device == card for name in RESULTS)
    assert accuracy(adapter.labels_.cpu(), on_host.labels_) > 0.98
    assert adapter.predict(on_card["embeddings"], on_card["logits"]).device == card
    assert adapter.predict(TASK.embeddings, TASK.logits).device.type == "cpu"
    assert on_host.partial_fit(**on_card).labels_.device == card
    with pytest.raises(InputError, match="`embeddings` on cuda:0, `logits` on cpu"):
        adapter.fit(on_card["embeddings"], TASK.logits)
