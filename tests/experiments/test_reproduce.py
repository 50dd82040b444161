import json
import os
import statistics

import pytest

import audoformer
from audoformer import InputError
from audoformer.experiments import paper, workspace
from audoformer.experiments import reproduce as module
from audoformer.experiments.datasets import find_dataset
from audoformer.experiments.sweep import sweep
from audoformer.experiments.tables import Table
from tests.support import CLASSES, QUICK, predictions, write_images

SMALL = QUICK | {"image_size": 32, "train_blocks": 0, "source_epochs": 1, "epochs": 1}


@pytest.fixture
def reproduce(tmp_path, backbone, monkeypatch):
    monkeypatch.setitem(module.BACKBONES, "vit-b", str(backbone))

    def call(dataset, folders, **options):
        for seed, folder in enumerate(folders):
            if not (tmp_path / "root" / folder).exists():
                write_images(tmp_path / "root" / folder, (6, 5, 5), seed, haze=0.2 * seed, tint=60)
        return module.reproduce(dataset, tmp_path / "root", tmp_path / "out", **SMALL | options)

    return call


def summaries(folder, pattern):
    return [json.loads(file.read_text()) for file in sorted(folder.glob(f"{pattern}/summary.json"))]


def test_office31_with_its_ablations(reproduce, tmp_path):
    tables = reproduce(
        "office31", ["amazon/images", "dslr/images", "webcam/images"], methods=["audoformer"], ablations=True
    )
    out = tmp_path / "out"
    source, source_paper, ours, theirs = predictions(out / "office31-comparison.csv")
    assert list(ours)[3:] == ["A-D", "A-W", "D-A", "D-W", "W-A", "W-D", "mean"]
    assert (theirs["from"], theirs["A-D"], theirs["mean"], source_paper["mean"]) == (
        "paper",
        "97.80",
        "93.00",
        "86.20",
    )
    adapted = summaries(out / "adapted", "*-audoformer-*")
    full = [summary for summary in adapted if summary["backends"]["mmd"] is None]
    assert sorted(summary["inputs"]["beta"] for summary in adapted) == [0] * 6 + [0.1] * 6
    assert [float(value) for value in list(ours.values())[3:9]] == pytest.approx(
        [s["accuracy_after"] for s in full], abs=0.01
    )
    assert float(source["mean"]) == pytest.approx(
        statistics.fmean(s["accuracy_before"] for s in full), abs=0.01
    )

    assert [row[1:2] + row[3:] for row in tables["losses"].text_rows()] == [
        ["Source only", "86.2"],
        ["L_im", "91.3"],
        ["L_im + L_cst", "92.5"],
        ["L_im + L_cst + L_cmk", "93.0"],
    ]
    assert tables["losses"].rows[2][2] == tables["comparison"].rows[2][-1]
    assert tables["adm"].rows[1][4] == tables["comparison"].rows[0][-1]
    counts = [len(list((out / kind).iterdir())) for kind in ("sources", "adapted", "evaluated")]
    assert counts == [3 + 3, 3 * 6, 6]


def test_an_interrupted_experiment_picks_up_and_changed_settings_run_again(reproduce, tmp_path, monkeypatch):
    adapt, calls = audoformer.adapt, []

    def counted(*arguments, **options):
        calls.append(options["method"])
        if len(calls) == 3:
            raise KeyboardInterrupt
        return adapt(*arguments, **options)

    monkeypatch.setattr("audoformer.experiments.workspace.adapt", counted)
    options = {"methods": ["shot", "aad"], "tasks": ["Rw-Ar"], "seeds": [0, 1], "alpha": 0.2}
    folders = ["Art", "Real World"]
    with pytest.raises(KeyboardInterrupt):
        reproduce("office-home", folders, **options)
    table = reproduce("office-home", folders, **options)["comparison"]
    assert calls == ["shot", "shot", "aad", "aad", "aad"]
    assert table.text_rows()[1] == ["vit-b", "Source only", "paper", "78.2", "78.2"]
    assert "±" in table.text_rows()[2][3]
    reproduce("office-home", folders, **options | {"alpha": 0.5, "loader": "torch"})
    assert calls[5:] == ["shot", "shot"]
    assert len(list((tmp_path / "out/sources").iterdir())) == 2


def test_visda_is_scored_by_class(reproduce, tmp_path):
    table = reproduce("visda-c", ["train", "validation"], methods=["gsfda"], preset="paper")["comparison"]
    assert table.heading[3:] == [*CLASSES, "mean"]
    (run,) = (tmp_path / "out/adapted").iterdir()
    right = [
        [row["label"] == name for row in predictions(run / "predictions.csv") if f"/{name}/" in row["path"]]
        for name in CLASSES
    ]
    expected = [100 * statistics.fmean(marks) for marks in right]
    assert [cell[0] for cell in table.rows[1][3:]] == pytest.approx([*expected, statistics.fmean(expected)])
    settings = json.loads((run / "config.json").read_text())["settings"]
    assert (settings["lr"], settings["neighbours"]) == (1e-3, 10)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ("imagenet", {}, "office31, office-home, visda-c"),
        ("office31", {}, "no folder 'dslr'"),
        ("office31", {"tasks": ["A-X"]}, "A-D, A-W"),
        ("office31", {"methods": ["magic"]}, "magic"),
        ("office31", {"seeds": ["x"]}, "whole number"),
        ("office31", {"seed": 1}, "--seeds"),
    ],
)
def test_a_wrong_request_is_refused_before_any_work(reproduce, tmp_path, dataset, options, message):
    with pytest.raises(InputError, match=message):
        reproduce(dataset, ["amazon", "webcam"], **options)
    assert not (tmp_path / "out").exists()


def test_the_papers_rows_have_a_figure_for_each_task_and_average_as_printed():
    for name, backbones in paper.COMPARISON.items():
        for *figures, mean in (row for rows in backbones.values() for row in rows.values()):
            assert len(figures) == (12 if name == "visda-c" else len(find_dataset(name).tasks))
            assert statistics.fmean(figures) == pytest.approx(mean, abs=0.3)


def test_users_text_stays_text_in_every_format(tmp_path):
    Table("50% of it", ["=name", "a|b"], [["<b>x_1", [1.0, 2.0]]]).write(tmp_path / "t")
    assert (tmp_path / "t.csv").read_text().splitlines() == ["'=name,a|b", "<b>x_1,1.50"]
    assert (tmp_path / "t.md").read_text().splitlines()[2::2] == [
        r"| =name | a\|b |",
        r"| \<b>x\_1 | 1.5 ± 0.7 |",
    ]
    assert r"\caption{50\% of it}" in (tmp_path / "t.tex").read_text()
    assert r"<b>x\_1 & 1.5 $\pm$ 0.7 \\" in (tmp_path / "t.tex").read_text()


def test_a_sweep_runs_the_grid_and_shares_source_models(tmp_path, backbone, source_images, target_images):
    vary = {"alpha": [0, 1], "label_smoothing": [0, 0.2]}
    sweep(target_images, tmp_path, vary, source=source_images, backbone=backbone, **SMALL)
    rows = predictions(tmp_path / "sweep.csv")
    assert [(row["alpha"], row["label_smoothing"]) for row in rows] == [
        (a, s) for a in ("0.0", "1.0") for s in ("0.0", "0.2")
    ]
    accuracies = sorted(summary["accuracy_after"] for summary in summaries(tmp_path / "adapted", "*"))
    assert sorted(float(row["after"]) for row in rows) == pytest.approx(accuracies, abs=0.01)
    assert len(list((tmp_path / "sources").iterdir())) == 2
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_a_sweep_tells_the_models_image_size_from_the_default_one(tmp_path, source_model, target_images):
    for size in (None, 224):
        sweep(
            target_images,
            tmp_path,
            {"epochs": [1]},
            model=source_model,
            image_size=size,
            train_blocks=0,
            **QUICK,
        )
    assert len(list((tmp_path / "adapted").iterdir())) == 2


def test_a_sweep_can_train_more_blocks_than_its_model_did(tmp_path, backbone, source_images, target_images):
    audoformer.train_source(
        source_images, tmp_path / "m", backbone=backbone, image_size=32, train_blocks=1, **QUICK
    )
    sweep(target_images, tmp_path, {"train_blocks": [1, "all"]}, model=tmp_path / "m", epochs=1, **QUICK)
    assert [row["train_blocks"] for row in predictions(tmp_path / "sweep.csv")] == ["1", "all"]
    assert {run["inputs"]["train_blocks"] for run in summaries(tmp_path / "adapted", "*")} == {1, None}


def test_a_sweep_runs_again_when_its_file_of_shares_changes(tmp_path, source_model, target_images):
    for text in ("mug: 1\nbike: 1", "mug: 9\nbike: 1"):
        (file := tmp_path / "shares.txt").write_text(text)
        sweep(target_images, tmp_path, {"epochs": [1]}, model=source_model, class_shares=file, **QUICK)
    assert len(list((tmp_path / "adapted").iterdir())) == 2


@pytest.fixture
def sweep_runs(tmp_path, source_model, monkeypatch):
    """Sweeps one point on `tmp_path`/target, and returns how many adaptations that took."""
    write_images(tmp_path / "target", (4, 4, 4), seed=1, haze=0.6)
    calls = []
    monkeypatch.setattr(
        workspace,
        "adapt",
        lambda *arguments, **options: calls.append(audoformer.adapt(*arguments, **options)),
    )

    def call(target="target", **options):
        calls.clear()
        options = QUICK | {"model": source_model, "epochs": 0} | options
        sweep(tmp_path / target, tmp_path / "out", {"seed": [0]}, **options)
        return len(calls)

    return call


def test_a_run_is_reused_only_for_the_same_images_and_labels(sweep_runs, tmp_path, monkeypatch):
    assert sweep_runs() == 1
    os.utime(tmp_path / "target/mug/mug_0.jpg", (0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(workspace, "open_model", None)
        patch.setattr("audoformer.data.checking.read_images", None)
        assert sweep_runs() == 0
    (tmp_path / "target/mug/mug_0.jpg").rename(tmp_path / "target/bike/mug_0.jpg")
    assert sweep_runs() == 1
    write_images(tmp_path / "target", (5, 5, 5), seed=1, haze=0.6)
    assert sweep_runs() == 1
    write_images(tmp_path / "target", (5, 5, 5), seed=2, haze=0.6)
    assert sweep_runs() == 1


def test_a_run_is_not_reused_for_another_label_column(sweep_runs, tmp_path):
    rows = [f"{file},{file.parent.name},mug" for file in sorted(tmp_path.glob("target/*/*.jpg"))]
    (tmp_path / "list.csv").write_text("\n".join(["path,first,second", *rows]))
    assert [sweep_runs("list.csv", label_column=name) for name in ("first", "second", "first")] == [1, 1, 0]


def test_a_setting_that_was_left_out_differs_from_its_default(sweep_runs):
    assert [sweep_runs(), sweep_runs(epochs=None), sweep_runs(train_blocks="all")] == [1, 1, 1]


def test_a_run_is_not_reused_once_a_folder_of_labels_has_changed(sweep_runs, tmp_path):
    labels = write_images(tmp_path / "labels", (1, 1, 1), seed=3)
    assert [sweep_runs(labels=labels), sweep_runs(labels=labels)] == [1, 0]
    write_images(labels, (2, 1, 1), seed=3)
    assert sweep_runs(labels=labels) == 1


def name_as_earlier_releases_did(out):
    for folder in list(out.glob("*/*-*/")):
        folder.rename(folder.with_name(folder.name.rpartition("-")[0]))


@pytest.mark.parametrize("change", ["images", "classes", "swap", "labels"])
def test_a_run_of_an_earlier_release_is_reused_until_its_data_changes(sweep_runs, tmp_path, change):
    labels = write_images(tmp_path / "labels", (1, 1, 1), seed=3)
    assert sweep_runs(labels=labels) == 1
    name_as_earlier_releases_did(tmp_path / "out")
    assert sweep_runs(labels=labels) == 0

    mug, bike = tmp_path / "target/mug/mug_0.jpg", tmp_path / "target/bike/bike_0.jpg"
    if change == "images":
        mug.unlink()
    elif change == "classes":
        mug.rename(bike.with_name("z.jpg"))
    elif change == "swap":
        contents = mug.read_bytes(), bike.read_bytes()
        bike.write_bytes(contents[0])
        mug.write_bytes(contents[1])
    else:
        (labels / "mug/mug_0.jpg").rename(labels / "bike/mug_0.jpg")
    assert sweep_runs(labels=labels) == 1
    assert len(list((tmp_path / "out/adapted").iterdir())) == 2


def test_a_source_model_of_an_earlier_release_is_reused_until_its_data_changes(reproduce, tmp_path):
    def count_sources():
        reproduce("office31", ["amazon", "dslr"], methods=["audoformer"], tasks=["A-D"], epochs=0)
        return len(list((tmp_path / "out/sources").iterdir()))

    assert count_sources() == 1
    name_as_earlier_releases_did(tmp_path / "out")
    assert count_sources() == 1
    (tmp_path / "root/amazon/mug/mug_0.jpg").unlink()
    assert count_sources() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "gsfda: --epochs 0 would change nothing"),
        ({"epochs": 0, "methods": ["audoformer"], "ablations": True}, "im: --epochs 0 would change nothing"),
        ({"unknown": True, "preset": "paper"}, "audoformer: --unknown needs --pseudo-labels graph"),
        ({"prompt": "a {}"}, "--prompt has no effect"),
    ],
)
def test_every_method_is_checked_before_any_work(reproduce, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        reproduce("office31", ["amazon", "dslr"], tasks=["A-D"], **options)
    assert not (tmp_path / "out").exists()


def test_every_point_is_checked_before_any_work(tmp_path, source_model, target_images):
    with pytest.raises(InputError, match="--epochs 0 would change nothing"):
        sweep(target_images, tmp_path / "out", {"epochs": [1, 0]}, model=source_model, method="im", **QUICK)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "line",
    [
        "sweep --model {model} --target {target} --vary seed=0",
        "reproduce office31 --root {tmp} --tasks A-D --methods audoformer --backbones {vit} --image-size 32",
    ],
)
def test_labels_may_be_repeated(command, tmp_path, source_images, target_images, line):
    (tmp_path / "amazon").symlink_to(source_images)
    (tmp_path / "dslr").symlink_to(target_images)
    write_images(tmp_path / "a", (1, 1, 1), seed=3)
    write_images(tmp_path / "b", (2, 1, 1), seed=4)
    status, _, errors = command(line + " --epochs 0 --out {tmp}/out --labels {tmp}/a --labels {tmp}/b")
    assert status == 0, errors
    (summary,) = summaries(tmp_path / "out/adapted", "*")
    assert (summary["images"], summary["scored_images"]) == (37 + 3 + 4, 37)
