"""`review.csv`, and what `check` makes of it."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
from safetensors.numpy import load_file, save_file

import audoformer
from audoformer import InputError
from audoformer.reports.interval import _refutes, gain_interval, labels_needed
from tests.support import CLASSES, QUICK, TINY, predictions, write_images

ONE_PASS = QUICK | {"epochs": 0}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("fotos é"), (60, 60, 60), seed=1, haze=0.6)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, source_model, photos):
    out = tmp_path_factory.mktemp("run")
    return out, audoformer.adapt(source_model, photos, out, **ONE_PASS)


@pytest.fixture
def run(tmp_path, finished):
    return shutil.copytree(finished[0], tmp_path / "run")


def listed(run):
    with (run / "review.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill(run, label=lambda path: Path(path).parent.name, encoding="utf-8", separator=",", paths=None):
    rows = [
        ("path", "label"),
        *((path, label(path)) for path in paths or [row["path"] for row in listed(run)]),
    ]
    with (run / "review.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)


def test_thirty_changed_images_are_drawn_and_the_report_does_not_give_the_answer_away(
    tmp_path, finished, source_model, photos
):
    run = tmp_path / "unlabelled"
    audoformer.adapt(source_model, finished[0] / "predictions.csv", run, label_column="none", **ONE_PASS)
    old = {row.path: row.label for row in audoformer.predict(source_model, photos, **QUICK)}
    new = {row["path"]: row["label"] for row in predictions(run / "predictions.csv")}
    rows, page = listed(run), audoformer.report(run, quiet=True).read_text()
    assert len({row["path"] for row in rows}) == 30
    for line, row in enumerate(rows, 2):
        assert row["label"] == "" and old[row["path"]] != new[row["path"]]
        assert (
            "<b>Row {}</b><br>{}<br>or {}<".format(line, *sorted((old[row["path"]], new[row["path"]])))
            in page
        )
        assert page.count(f'<figure title="{Path(row["path"]).name}"') == 1
    assert "No labels yet" in str(audoformer.check(run))


@pytest.mark.parametrize(("encoding", "separator"), [("utf-8", ","), ("utf-8-sig", ";"), ("utf-16", "\t")])
def test_the_interval_holds_the_true_gain_and_closes_on_it(run, finished, encoding, separator):
    summary = finished[1]
    gain, paths = summary.accuracy_after - summary.accuracy_before, [row["path"] for row in listed(run)]
    fill(
        run,
        lambda path: f" {Path(path).parent.name.replace('_', ' ').title()}",
        encoding,
        separator,
        paths[::-1],
    )
    result = audoformer.check(run)
    assert (result.verdict, result.labelled, result.changed) == ("better", 30, summary.changed_predictions)
    assert result.low <= gain <= result.high
    assert re.search(r"better by [\d.]+ points, 95% interval [\d.]+ to [\d.]+", str(result))
    assert audoformer.check(run, more=1000, quiet=True) == result
    lines = (run / "review.csv").read_text(encoding).splitlines()[1:]
    fill(run, paths=[line.split(separator)[0] for line in lines])
    result = audoformer.check(run)
    assert (result.low, result.gain, result.high) == pytest.approx((gain,) * 3)


def resave_predictions(run, key, separator=","):
    """As a spreadsheet would, after sorting."""
    rows = sorted(predictions(run / "predictions.csv"), key=key)
    with (run / "predictions.csv").open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]), delimiter=separator)
        table.writeheader()
        for row in rows:
            table.writerow(
                row | {"confidence": row["confidence"].replace(".", "," if separator == ";" else ".")}
            )


@pytest.mark.parametrize("names_are_stored", [True, False])
@pytest.mark.parametrize(("column", "separator"), [("confidence", ","), ("label", ";")])
def test_sorting_the_predictions_changes_no_answer(run, names_are_stored, column, separator):
    fill(run)
    expected = audoformer.check(run)
    if not names_are_stored:  # as up to format 3
        analysis = load_file(run / "analysis.safetensors")
        analysis.pop("names", None)
        save_file(analysis, run / "analysis.safetensors")
    resave_predictions(run, lambda row: row[column], separator)
    assert audoformer.check(run) == expected


def test_an_earlier_run_whose_order_is_lost_is_refused(run):
    analysis = load_file(run / "analysis.safetensors")
    analysis.pop("names", None)
    for name in ("predicted_after", "confidence_after"):  # as if a list file had given the images backwards
        analysis[name] = analysis[name][::-1].copy()
    save_file(analysis, run / "analysis.safetensors")
    with pytest.raises(InputError, match=r"predictions\.csv was sorted or edited"):
        audoformer.check(run)


def test_overwriting_with_a_blank_review_says_where_the_labels_are(run, source_model, photos):
    def adapt_again():
        audoformer.adapt(source_model, photos, run, labels=run / "review.csv", overwrite=True, **ONE_PASS)

    with pytest.raises(InputError, match=r"has no labels yet\. Give some with `review"):
        adapt_again()
    fill(run)
    adapt_again()
    with pytest.raises(InputError, match=r"set aside .* Give --labels .*review-filled-1\.csv"):
        adapt_again()


@pytest.mark.parametrize("filled", [False, True])
def test_overwriting_leaves_only_the_pictures_that_labels_need(tmp_path, source_model, photos, filled):
    from torchvision.datasets import ImageFolder

    audoformer.adapt(source_model, ImageFolder(photos), tmp_path, **ONE_PASS)
    needed = {tmp_path / row["path"] for row in listed(tmp_path) if filled}
    if filled:
        fill(tmp_path, lambda _: "mug")
    assert len(list(tmp_path.rglob("*.png"))) > 30
    audoformer.adapt(source_model, photos, tmp_path, overwrite=True, **ONE_PASS)
    assert set(tmp_path.rglob("*.png")) == needed and (tmp_path / "review").exists() == filled


def test_blank_rows_may_be_deleted_and_classes_given_by_number(run):
    audoformer.check(run, more=15, quiet=True)
    later = [row["path"] for row in listed(run)[15:]]
    fill(run, lambda path: CLASSES.index(Path(path).parent.name), paths=later)
    assert (audoformer.check(run).labelled, audoformer.check(run).verdict) == (30, "better")


@pytest.mark.parametrize("names", [["1", "2", "3"], ["01", "02", "03"], ["0", "2", "1"]], ids=str)
def test_numbers_among_numbered_classes_give_the_true_gain_or_a_refusal(run, names):
    def checked(labels, heading="label"):
        fill(run, lambda path: labels[CLASSES.index(Path(path).parent.name)], paths=paths)
        (file := run / "review.csv").write_bytes(file.read_bytes().replace(b"label", heading.encode(), 1))
        return audoformer.check(run, quiet=True)

    paths = [row["path"] for row in listed(run) + predictions(run / "predictions.csv")]
    truth, config = checked(CLASSES), json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"class_names": names}))
    assert checked("012", "class_index") == checked(list(map(int, names)), "class_name") == truth
    with pytest.raises(InputError, match=r"could be the class .* Head the column `class_name`"):
        checked("121")
    if "0" not in names:
        assert checked("012") == checked(names) == truth
        with pytest.raises(InputError, match="some numbers are names"):
            checked("033")


def test_the_command_says_how_many_more_labels_it_needs(command, run):
    first = {row["path"] for row in listed(run)[:2]}
    fill(run, lambda path: Path(path).parent.name if path in first else "?")
    status, out, _ = command(f"check {run}")
    assert status == 0 and re.search(r"Undecided.*from 2 labels.*needs about \d+ more", out)
    assert json.loads(command(f"check {run} --json")[1])["verdict"] == "undecided"


def test_a_damaged_models_report_says_so_first(run, source_model, photos):
    old = {row.path: row.label for row in audoformer.predict(source_model, photos, **QUICK)}
    fill(run, old.get)
    assert audoformer.check(run).verdict == "worse"
    assert (
        re.findall("<h2>(.*?)</h2>", audoformer.report(run, quiet=True).read_text())[0]
        == "Keep the original model: by your labels the adapted one is worse"
    )


def test_a_misspelt_class_is_refused_with_its_line(run):
    fill(run, lambda _: "mugg")
    with pytest.raises(InputError, match="line 2: 'mugg' is not one of the classes"):
        audoformer.check(run)
    fill(run, lambda _: "None")
    assert (audoformer.check(run).gain, audoformer.check(run).labelled) == (0, 30)


def test_the_filled_file_trains_the_next_run_which_it_cannot_then_score(run, tmp_path, source_model, photos):
    fill(run)
    filled = (run / "review.csv").read_bytes()
    summary = audoformer.adapt(
        source_model, photos, run, labels=run / "review.csv", overwrite=True, **ONE_PASS
    )
    assert summary.scored_images == 150 and (run / "review-filled-1.csv").read_bytes() == filled
    later = tmp_path / "later"
    assert audoformer.adapt(run, photos, later, **ONE_PASS).scored_images == 150
    for folder in (run, later):
        (folder / "review.csv").write_bytes(filled)
        assert audoformer.check(folder, quiet=True).labelled == 0


def test_a_datasets_items_can_be_reviewed_too(tmp_path, source_model, photos):
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(photos)
    audoformer.adapt(source_model, dataset, tmp_path / "a", **ONE_PASS)
    fill(
        tmp_path / "a", lambda path: dataset.classes[dataset.targets[int(re.search(r"item-(\d+)", path)[1])]]
    )
    assert audoformer.check(tmp_path / "a").verdict == "better"
    summary = audoformer.adapt(
        source_model, dataset, tmp_path / "b", labels=tmp_path / "a/review.csv", **ONE_PASS
    )
    assert (summary.images, summary.scored_images) == (180, 150)
    other = ImageFolder(write_images(tmp_path / "other", (60, 60, 60), seed=9, haze=0.6))
    summary = audoformer.adapt(
        source_model, other, tmp_path / "c", labels=tmp_path / "a/review.csv", **ONE_PASS
    )
    assert (summary.images, summary.scored_images) == (210, 180)  # no label went to an item by its position


@pytest.mark.parametrize(
    ("new", "old", "neither"),
    [(20, 20, 0), (30, 30, 40), (500, 500, 0), (900, 60, 40), (2, 0, 78), (150, 350, 500)],
)
def test_the_interval_holds_the_truth_however_often_one_looks(new, old, neither):
    """A user who stops at the first wrong interval does the worst that any rule for stopping can."""
    random, scores = np.random.default_rng(0), np.repeat([1, -1, 0], [new, old, neither])
    misses = 0
    for trial in range(1000):
        drawn = random.permutation(scores)[:300]
        wrong = _refutes(drawn, new - old, len(scores)) | _refutes(-drawn, old - new, len(scores))
        misses += wrong.any()
        if trial < 100:  # the interval leaves the truth out only where a gambler has refuted it
            stop = wrong.argmax() if wrong.any() else random.integers(len(drawn))
            _, low, high = gain_interval(drawn[: stop + 1].tolist(), len(scores))
            assert low <= new - old <= high or wrong[stop]
    assert misses <= 50


def test_equal_models_are_seldom_told_apart_by_labelling_until_it_is_decided():
    random, scores = np.random.default_rng(1), np.repeat([1, -1, 0], [200, 200, 50])

    def is_ever_decided(drawn):
        intervals = (gain_interval(drawn[:count], len(scores)) for count in range(5, 61, 5))
        return any(low > 0 or high < 0 for _, low, high in intervals)

    assert sum(is_ever_decided(random.permutation(scores).tolist()) for _ in range(100)) <= 5


def test_the_labels_that_are_asked_for_would_decide_it():
    scores = [1, -1, 1, 0] * 5
    more = labels_needed(scores, 500)
    assert [gain_interval((scores * 25)[:n], 500)[1] > 0 for n in (19 + more, 20 + more)] == [False, True]
    assert labels_needed([-score for score in scores], 500) == more and labels_needed([1, -1] * 15, 50) == 20


def test_a_large_head_gets_a_draft_of_its_classes_that_works(tmp_path, target_images):
    module = timm.create_model("vit_tiny_patch16_224", **TINY)
    summary = audoformer.adapt(module, target_images, tmp_path / "a", **ONE_PASS)
    assert any("--classes" in warning and "classes-draft.txt" in warning for warning in summary.warnings)
    narrowed = audoformer.load(module, classes=tmp_path / "a/classes-draft.txt")
    commonest = [row.label for row in audoformer.predict(module, target_images, **QUICK)]
    assert 2 <= len(narrowed.classes) < 37 and narrowed.classes[0] == max(commonest, key=commonest.count)
