"""The weights file says what it was trained on, and the networks' inputs stay within what they have seen."""

import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from audoformer import Adapter, InputError
from audoformer.core import features, judge, weights
from audoformer.core.adapter import fit_of
from benchmarks.suite import folds
from tests.core.seen_by import target

CPU = torch.device("cpu")


def test_saving_the_shipped_networks_again_gives_the_same_digest(tmp_path):
    provenance = weights.read_metadata(weights.FILE)
    assert provenance.pop("inputs") == weights.INPUT_NAMES
    weights.save_networks(weights.load_networks(CPU), tmp_path / "again", provenance)
    assert hashlib.sha256((tmp_path / "again").read_bytes()).hexdigest() == weights.digest()


@pytest.mark.parametrize("group", [*weights.INPUT_NAMES, "no names"])
def test_weights_for_other_inputs_are_refused(tmp_path, monkeypatch, group):
    metadata = None
    if group != "no names":
        names = weights.INPUT_NAMES | {group: weights.INPUT_NAMES[group][::-1]}
        metadata = {"audoformer": json.dumps({"inputs": names})}
    save_file(load_file(weights.FILE), tmp_path / "other", metadata)
    monkeypatch.setattr(weights, "FILE", tmp_path / "other")
    with pytest.raises(InputError, match="trained on other inputs"):
        weights.load_networks(CPU)


def test_every_named_feature_is_computed():
    task = target()
    labels = task.labels.where(torch.arange(200) < 12, -1)
    adapter = Adapter(class_shares=[1, 2, 1, 2, 1]).fit(*task[:2], **task.guide, labels=labels)
    columns = fit_of(adapter).sample.inputs.features.flatten(0, 1).T
    assert [name for name, column in zip(features.FEATURES, columns, strict=True) if not column.any()] == []


def test_the_judges_inputs_stop_growing_with_the_number_of_images(monkeypatch):
    monkeypatch.setattr(judge, "MOST_IMAGES", 600)

    def counted_inputs(each):
        task = target(each=each, noise=1.5, error=3.0)
        sample = fit_of(Adapter().fit(*task[:2])).sample
        values = judge.judge_inputs(sample.inputs, sample.labelling, sample.labelling.probs)
        return [
            float(values[judge.STATISTICS.index(name)]) for name in ("gain_significance", "changed_count")
        ]

    # Unbounded, they would grow by half the logarithm of 2.5, which is 0.46.
    assert counted_inputs(each=300) == pytest.approx(counted_inputs(each=120), abs=0.15)


def test_each_data_set_has_a_committed_fold_that_never_saw_it():
    shipped = weights.digest()
    for dataset in weights.read_metadata(weights.FILE)["trained_on"]:
        with folds.networks_without(dataset):
            assert dataset not in weights.read_metadata(weights.FILE)["trained_on"]
            assert weights.digest() != shipped
            weights.load_networks(CPU)
