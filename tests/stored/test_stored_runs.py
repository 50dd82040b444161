"""What earlier releases stored still opens. The archives are never written again."""

import json
import tarfile
from pathlib import Path

import pytest
import timm
import torch

import audoformer
from audoformer.runs.migrations import FORMAT_VERSION
from tests.support import CLASSES, QUICK, predictions


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), autouse=True)
def stored(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"version_{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.mark.parametrize(
    "run", ["source", "adapted", "from-timm", "from-a-module", "from-transformers", "from-a-timm-resnet"]
)
def test_a_run_predicts_as_it_did_reports_and_adapts(run):
    if not Path(run).exists():
        pytest.skip("this version could not store such a run")
    labels, confidences = zip(*json.loads(Path("expected.json").read_text())[run], strict=True)
    rows = audoformer.predict(run, "photos", **QUICK)
    assert tuple(row.label for row in rows) == labels
    assert [row.confidence for row in rows] == pytest.approx(confidences, abs=1e-3)
    assert audoformer.load(run).classes == CLASSES
    section = "held-out accuracy" if run == "source" else "Class shares"
    assert section in audoformer.report(run, quiet=True).read_text()
    summary = audoformer.adapt(run, "photos", "again", config="config.yaml", **QUICK)
    assert summary.accuracy_before == audoformer.evaluate(run, "photos", **QUICK).accuracy
    assert (summary.inputs["epochs"], summary.inputs["alpha"]) == (3, 0.2)


def test_a_checkpoint_resumes_to_the_stored_result(stored):
    summary = audoformer.adapt("source", "photos", "interrupted", config="config.yaml", resume=True, **QUICK)
    assert summary.resumed_from_step == 2
    resumed, unbroken = (predictions(Path(run) / "predictions.csv") for run in ("interrupted", "adapted"))
    assert [row["label"] for row in resumed] == [row["label"] for row in unbroken]
    if stored >= 3:
        assert confidences_in(resumed) == pytest.approx(confidences_in(unbroken), abs=1e-2)
        return
    # Earlier versions labelled the images in another way, and a run resumes with today's labelling. So its
    # confidences are near those of today's unbroken run. Every label is right, so none may have fallen.
    settings = {name: summary.inputs[name] for name in ("lr", "beta")}
    audoformer.adapt("source", "photos", "today", config="config.yaml", **settings, **QUICK)
    today = predictions(Path("today/predictions.csv"))
    assert confidences_in(resumed) == pytest.approx(confidences_in(today), abs=0.03)
    assert summary.accuracy_after == 100
    assert all(
        new >= old - 1e-2 for new, old in zip(confidences_in(resumed), confidences_in(unbroken), strict=True)
    )


def confidences_in(rows):
    return [float(row["confidence"]) for row in rows]


def test_a_run_still_goes_back_to_timm():
    audoformer.export("from-timm", "exported")
    ours, images = audoformer.load("from-timm"), torch.rand(2, 3, 32, 32)
    theirs = timm.create_model("local-dir:exported", pretrained=True).eval()
    torch.testing.assert_close(theirs(images).amax(dim=1), ours(images).amax(dim=1))
