"""An adapter that is saved or pickled, by this release or an earlier one, answers the same and goes on."""

import json
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from audoformer import Adapter, InputError
from audoformer.core import adapter_file
from tests.core.seen_by import target

TASK = target(classes=6).only_classes(range(5))
LATER = target(classes=6, each=5, seed=1).only_classes(range(5))
RESULTS = "labels_", "probabilities_", "unknown_scores_"
RELEASES = "0.1.0", "0.2.0"


def fitted():
    labels = TASK.labels.where(torch.arange(240) < 12, -1)
    return Adapter(np.ones(5), unknown=True, seed=np.int64(2)).fit(*TASK[:2], **TASK.guide, labels=labels)


def through_a_file(adapter, folder):
    adapter.save(folder / "new" / "adapter.safetensors")
    return Adapter.load(str(folder / "new" / "adapter.safetensors"))


def through_a_pickle(adapter, folder):
    return pickle.loads(pickle.dumps(adapter))


def answers(adapter):
    found = [getattr(adapter, name) for name in RESULTS]
    found += [adapter.predict(*LATER[:2]), adapter.predict_proba(*LATER[:2], **LATER.guide)]
    found += [adapter.suggest(7)]
    return [part.tolist() for part in found], adapter.health_, adapter.warnings_


@pytest.mark.parametrize("stored", [through_a_file, through_a_pickle])
def test_a_stored_adapter_answers_the_same_and_goes_on(stored, tmp_path):
    adapter = fitted()
    copy = stored(adapter, tmp_path)
    assert answers(copy) == answers(adapter)
    for one in (adapter, copy):
        one.partial_fit(*LATER[:2], **LATER.guide)
    waiting = stored(copy, tmp_path)
    assert answers(waiting) == answers(adapter)


@pytest.mark.parametrize("stored", [through_a_file, through_a_pickle])
def test_an_unfitted_adapter_keeps_its_parameters(stored, tmp_path):
    adapter = Adapter([3, 1], True, 4, neighbours=5, knn="torch")
    copy = stored(adapter, tmp_path)
    assert copy.get_params() == adapter.get_params() and not hasattr(copy, "labels_")


def test_a_pickle_names_no_internal_class_and_keeps_the_users_attributes():
    adapter = Adapter().fit(*TASK[:2])
    adapter.camera = "north"
    content = pickle.dumps(adapter)
    strings = [value for _, value, _ in pickletools.genops(content) if isinstance(value, str)]
    assert [name for name in strings if "." in name] == ["audoformer.core.adapter"]
    assert pickle.loads(content).camera == "north"


def test_a_file_that_is_no_adapter_is_refused_and_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    fitted().save(tmp_path / "whole")
    contents = {
        "cut": (tmp_path / "whole").read_bytes()[:-100],
        "empty": b"",
        "pickle": pickle.dumps(Payload()),
        "weights": safetensors.torch.save({"weight": torch.ones(2)}),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name}: it is damaged, or is not a file that"):
            Adapter.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="missing: No such file"):
        Adapter.load(tmp_path / "missing")


def test_a_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as later_release:
        later_release.setattr(adapter_file, "VERSION", adapter_file.VERSION + 1)
        Adapter().save(tmp_path / "adapter")
    with pytest.raises(InputError, match="Upgrade AudoFormer"):
        Adapter.load(tmp_path / "adapter")


def test_a_save_that_fails_leaves_nothing_behind(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(InputError, match="Cannot write"):
        Adapter().save(tmp_path / "folder")
    assert [path.name for path in tmp_path.rglob("*")] == ["folder"]


def stored_by(release):
    return np.load(Path(__file__).parents[1] / "stored" / f"adapter_{release}.npz")


@pytest.mark.parametrize("name", ["plain", "evidence"])
@pytest.mark.parametrize("release", RELEASES)
def test_an_earlier_releases_pickle_answers_as_it_did(release, name, tmp_path):
    stored = stored_by(release)
    rows = stored["embeddings"], stored["logits"]
    opened = pickle.loads(stored[f"{name}.pickle"].tobytes())
    for adapter in (opened, through_a_file(opened, tmp_path)):
        assert np.array_equal(adapter.predict(*rows), stored[f"{name}.predict"])
        np.testing.assert_allclose(adapter.predict_proba(*rows), stored[f"{name}.predict_proba"], atol=1e-5)
        for result in RESULTS:
            assert np.array_equal(getattr(adapter, result), stored[f"{name}.{result}"])
        assert isinstance(adapter.labels_, torch.Tensor if name == "plain" else np.ndarray)
        assert json.loads(json.dumps(adapter.health_))["verdict"] == stored[f"{name}.verdict"]
        assert isinstance(adapter.warnings_, list) and len(adapter.suggest(5)) == 5


def test_the_guide_and_the_suggestions_of_release_2_are_kept():
    stored = stored_by("0.2.0")
    adapter = pickle.loads(stored["evidence.pickle"].tobytes())
    guide = {name: stored[name] for name in ("guide_embeddings", "guide_logits")}
    probs = adapter.predict_proba(stored["embeddings"], stored["logits"], **guide)
    np.testing.assert_allclose(probs, stored["evidence.with_guide"], atol=1e-5)
    assert np.array_equal(adapter.suggest(5), stored["evidence.suggest"])


@pytest.mark.parametrize("name", ["plain", "evidence", "pending"])
@pytest.mark.parametrize("release", RELEASES)
def test_an_earlier_releases_pickle_goes_on(release, name):
    stored = stored_by(release)
    given = ["embeddings", "logits"]
    if name == "evidence":
        given += ["guide_embeddings", "guide_logits"]
    labels = np.where(np.arange(72) < 8, stored["truth"], -1) if name == "evidence" else None

    adapter = pickle.loads(stored[f"{name}.pickle"].tobytes())
    adapter.partial_fit(**{part: stored[part][48:] for part in given})
    at_once = Adapter(**adapter.get_params()).fit(**{part: stored[part] for part in given}, labels=labels)
    assert np.array_equal(adapter.probabilities_, at_once.probabilities_[48:])


@pytest.mark.parametrize("release", RELEASES)
def test_an_earlier_releases_pickle_that_was_not_yet_fitted(release):
    stored = stored_by(release)
    unfitted = pickle.loads(stored["unfitted.pickle"].tobytes())
    assert vars(unfitted) == vars(Adapter("equal", neighbours=4))
    pending = pickle.loads(stored["pending.pickle"].tobytes())
    at_once = Adapter(**pending.get_params()).fit(stored["embeddings"][:48], stored["logits"][:48])
    assert np.array_equal(pending.probabilities_, at_once.probabilities_[24:])
