"""Files as people have them, through the command line and in every loader."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import audoformer
from audoformer.data import classes, list_files, listing
from audoformer.data.loaders.batches import Batches
from audoformer.data.loaders.decoder import dali_installed
from tests.data import test_archives as packing
from tests.support import CLASSES, QUICK, predictions, weights, write_images

LOADERS = [
    "torch",
    "memory",
    pytest.param("dali", marks=pytest.mark.skipif(not dali_installed(), reason="no DALI")),
]
ADAPT = "adapt --model {model} --epochs 1 --device cpu --precision fp32"


@pytest.fixture
def clean(tmp_path, target_images):
    """Each image's path under `Real World/images`, and its class."""
    root = shutil.copytree(target_images, tmp_path / "Real World/images")
    return [(str(file.relative_to(tmp_path)), file.parent.name) for file in sorted(root.rglob("*.jpg"))]


def layouts(tmp_path, clean):
    """The same labelled images in each way that they can come."""
    for litter in (".DS_Store", "mug/._a.jpg", "mug/Thumbs.db", ".ipynb_checkpoints/a.jpg", "raw/notes.txt"):
        (tmp_path / "Real World/images" / litter).parent.mkdir(exist_ok=True)
        (tmp_path / "Real World/images" / litter).touch()
    yield "Real World"
    (tmp_path / "linked").mkdir()
    for name in CLASSES:
        (tmp_path / "linked" / name.replace("_", " ").title()).symlink_to(
            tmp_path / "Real World/images" / name
        )
    yield "linked"
    lines = [f"{path.replace('/', chr(92))} {CLASSES.index(name)}\r\n\r\n" for path, name in reversed(clean)]
    (tmp_path / "image_list.txt").write_bytes("".join(lines).encode("utf-8-sig"))
    yield "image_list.txt"
    rows = ["sep=;", "File;Class", *(f"{path};{name}" for path, name in clean), ";"]
    (tmp_path / "excel.csv").write_bytes("\r\n".join(rows).encode("utf-16"))
    yield "excel.csv"


@pytest.mark.parametrize("loader", LOADERS)
def test_every_layout_gives_the_clean_folders_run(command, tmp_path, clean, loader):
    def adapted(data):
        assert command(f"{ADAPT} --loader {loader} --data '{data}' --out {{tmp}}/o --overwrite")[0] == 0
        summary = json.loads((tmp_path / "o/summary.json").read_text())
        assert (
            summary["backends"]["loader"] == loader and len(predictions(tmp_path / "o/predictions.csv")) == 37
        )
        return weights(tmp_path / "o"), summary["class_accuracy_after"]

    expected, accuracy = adapted("{target}")
    for data in layouts(tmp_path, clean):
        torch.testing.assert_close(adapted(tmp_path / data), (expected, accuracy), rtol=0, atol=0)

    (tmp_path / "paths.txt").write_text("\n".join(path for path, _ in clean))
    for number, (path, _) in enumerate(clean):
        (tmp_path / f"dated/2026/0{number % 2}").mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / path, tmp_path / f"dated/2026/0{number % 2}")
    for data in ("paths.txt", "dated"):
        torch.testing.assert_close(adapted(tmp_path / data), (expected, None), rtol=0, atol=0)


@pytest.mark.parametrize("loader", LOADERS)
def test_every_format_gets_the_prediction_of_the_picture_it_shows(command, tmp_path, loader):
    grey = np.add.outer(np.linspace(0, 60, 48), np.linspace(20, 190, 64)).astype(np.uint8)
    plain, turned = Image.fromarray(grey).convert("RGB"), Image.Exif()
    turned[0x0112] = 6
    (folder := tmp_path / "formats").mkdir()
    plain.save(folder / "a.png")
    plain.save(folder / "png.jpg", "PNG")
    plain.save(folder / "写真.webp", lossless=True)
    plain.save(folder / "b.BMP")
    plain.convert("CMYK").save(folder / "cmyk.jpeg", quality=100)
    plain.rotate(90, expand=True).save(folder / "turned.JPG", quality=100, exif=turned)
    plain.convert("RGBA").save(folder / "=cmd().png")
    Image.fromarray(grey).convert("P").save(folder / "palette.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "deep.tiff")
    assert command(f"predict --model {{model}} --data {folder} --out {{tmp}}/p.csv --loader {loader}")[0] == 0
    rows = predictions(tmp_path / "p.csv")
    assert len(rows) == 9 and len({row["label"] for row in rows}) == 1
    assert np.ptp([float(row["confidence"]) for row in rows]) < 0.01


@pytest.mark.parametrize("loader", LOADERS)
def test_bad_images_are_named_together_or_skipped_and_listed(command, tmp_path, target_images, loader):
    data = shutil.copytree(target_images, tmp_path / "data")
    (data / "mug/cut.jpg").write_bytes((data / "mug/mug_0.jpg").read_bytes()[:-150])
    (data / "bike/empty.png").touch()
    Image.new("1", (10_001, 10_000)).save(data / "bike/huge.png")
    shutil.copytree(data / "back_pack", data / "zebra")
    line, names = (
        f"{ADAPT} --loader {loader} --data {data} --out {{tmp}}/o",
        ("cut.jpg", "empty.png", "huge.png", "zebra"),
    )
    status, _, err = command(line)
    assert status == 2 and all(name in err for name in names) and not (tmp_path / "o").exists()
    assert command(line + " --skip-bad")[0] == 0
    summary = json.loads((tmp_path / "o/summary.json").read_text())
    assert (summary["images"], summary["scored_images"]) == (50, 37)
    assert all(name in " ".join(summary["warnings"]) for name in names)


@pytest.mark.parametrize("layout", ["zip", "shards with names", "parquet shards"])
def test_an_archive_gives_its_folders_run_and_its_images_are_found_again(
    command, tmp_path, target_images, source_model, layout
):
    files = [(f"{f.parent.name}/{f.name}", f.read_bytes()) for f in sorted(target_images.rglob("*.jpg"))]
    data, run = packing.LAYOUTS[layout](tmp_path / "data", files), tmp_path / "packed"
    for place, out in ((target_images, tmp_path / "plain"), (data, run)):
        assert command(f"{ADAPT} --loader torch --data {place} --out {out}")[0] == 0
    torch.testing.assert_close(weights(run), weights(tmp_path / "plain"), rtol=0, atol=0)
    scores = audoformer.evaluate(source_model, data, **QUICK)
    assert scores == audoformer.evaluate(source_model, target_images, **QUICK)
    assert audoformer.evaluate(run, run / "predictions.csv", **QUICK).accuracy == 100
    rows = [f"{row['path']},{row['label']}" for row in predictions(run / "predictions.csv")[:5]]
    (tmp_path / "few.csv").write_text("\n".join(rows))
    told = audoformer.adapt(
        source_model, data, tmp_path / "told", labels=tmp_path / "few.csv", **QUICK | {"epochs": 0}
    )
    assert (told.images, told.scored_images) == (37, 32)


def test_label_column_is_a_flag_a_keyword_and_a_config_key(command, tmp_path, clean, source_model):
    rows = [f"{path},0,{CLASSES.index(name)}" for path, name in clean]
    (tmp_path / "l.csv").write_text("\n".join(["path,coarse_label,fine_label", *rows]))
    (tmp_path / "c.yaml").write_text("label_column: fine_label")
    (tmp_path / "few.csv").write_text("path,label\n{},{}".format(*clean[0]))
    status, _, err = command("evaluate --model {model} --data {tmp}/l.csv")
    assert status == 2 and "`fine_label`" in err and "--label-column" in err
    assert command("predict --model {model} --data {tmp}/l.csv --out {tmp}/p.csv")[0] == 0
    scores = audoformer.evaluate(source_model, tmp_path / "l.csv", label_column="fine_label", **QUICK)
    assert scores == audoformer.evaluate(source_model, tmp_path / "Real World", **QUICK)
    for way in ("--label-column fine_label", "--config {tmp}/c.yaml"):
        line = "adapt --model {model} --data {tmp}/l.csv --labels {tmp}/few.csv --epochs 0 --out {tmp}/o"
        assert command(f"{line} --overwrite {way}")[0] == 0
        assert json.loads((tmp_path / "o/summary.json").read_text())["scored_images"] == 36


def test_escape_codes_in_names_reach_the_terminal_as_text(command, tmp_path, target_images):
    data, codes = shutil.copytree(target_images, tmp_path / "data"), "\x1b]0;x\x07\x9b2J\u202e"
    shutil.copytree(data / "mug", data / f"class{codes}")
    (data / f"mug/file{codes}.jpg").touch()
    for flag in ("", "--skip-bad"):
        err = command(f"evaluate --model {{model}} --data {data} {flag}")[2]
        assert all(rf"{name}\x1b]0;x\x07\x9b2J\u202e" in err for name in ("class", "file"))
        assert err.replace("\n", "").isprintable()


def test_a_skewed_split_shows_both_accuracies(command, tmp_path, source_images):
    files = [*sorted((source_images / "mug").iterdir())[:18], *sorted((source_images / "bike").iterdir())[:2]]
    (tmp_path / "l.csv").write_text(
        "".join(f"{file},{'mug' if at < 18 else 'back_pack'}\n" for at, file in enumerate(files))
    )
    out = " ".join(command("evaluate --model {model} --data {tmp}/l.csv")[1].split())
    assert "accuracy 90.0% mean class accuracy 50.0%" in out


@pytest.mark.parametrize(
    ("module", "limit", "line"),
    [
        (listing, "MAX_IMAGES", "--data {source}"),
        (list_files, "MAX_IMAGES", "--data {tmp}/l.txt"),
        (list_files, "_MAX_BYTES", "--data {tmp}/l.txt"),
        (classes, "MAX_CLASSES", "--data {source}"),
    ],
)
def test_input_past_a_limit_is_refused_before_any_image_is_read(
    command, tmp_path, monkeypatch, module, limit, line
):
    (tmp_path / "l.txt").write_text("a.jpg 0\n" * 9)
    monkeypatch.setattr(module, limit, 2)
    monkeypatch.setattr(Image, "open", None)
    status, _, err = command("source --out {tmp}/o " + line)
    assert status == 2 and "limit of 2" in err


def test_predict_keeps_three_numbers_an_image_and_no_embedding(command, monkeypatch):
    shapes = []
    monkeypatch.setattr(Batches, "share_results", lambda _, table: shapes.append(table.shape))
    assert command("predict --model {model} --data {target}/mug --out {tmp}/p.csv --batch-size 4")[0] == 0
    assert shapes == [(12, 3)]


def test_a_review_of_an_archives_images_is_checked_and_trained_on(tmp_path, source_model):
    photos, checks = write_images(tmp_path / "photos", (20, 20, 20), seed=1, haze=0.6), []
    files = [(f"{f.parent.name}/{f.name}", f.read_bytes()) for f in sorted(photos.rglob("*.jpg"))]
    for data in (photos, packing.write_tar(tmp_path / "a.tar", files)):
        audoformer.adapt(source_model, data, run := tmp_path / f"run{len(checks)}", **QUICK | {"epochs": 0})
        rows = [f"{row['path']},{row['path'].split('/')[-2]}" for row in predictions(run / "review.csv")]
        (run / "review.csv").write_text("\n".join(["path,label", *rows]))
        checks.append(audoformer.check(run, quiet=True))
    assert checks[0] == checks[1] and checks[1].labelled == len(rows) > 0
    told = audoformer.adapt(
        source_model, data, tmp_path / "told", labels=run / "review.csv", **QUICK | {"epochs": 0}
    )
    assert (told.images, told.scored_images) == (60, 60 - len(rows))
