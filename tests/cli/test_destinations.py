"""Every command that writes, against every kind of destination."""

import ast
import itertools
import re
import shutil
import tarfile
from pathlib import Path
from typing import NamedTuple

import pytest
import timm
import torch
from filelock import FileLock

import audoformer
from audoformer.cli import main
from audoformer.jobs import digits
from audoformer.runs.destination.ledger import LEDGER
from audoformer.training.trainer import Trainer
from tests.support import CLASSES, QUICK, TINY, predictions, write_images

ROOT = Path(__file__).parents[2]
SMALL = "--image-size 16 --source-epochs 1 --epochs 0"
ADAPT = "adapt --model {source_model} --data {images} --epochs 0"


class Writer(NamedTuple):
    line: str
    """It writes in `{out}`, and is given every flag that could let it replace a file."""
    files: str
    """What it writes there; first, one that a user might edit."""
    lock: str = ".lock"


WRITERS = {
    "source": Writer(
        "source --data {images} --backbone {vit} --image-size 16 --epochs 1 --out {out} --overwrite",
        "config.json model.safetensors summary.json metrics.jsonl checkpoint.safetensors .lock",
    ),
    "adapt": Writer(
        ADAPT + " --out {out} --overwrite",
        "predictions.csv config.json model.safetensors report.html review.csv analysis.safetensors "
        "lineage.safetensors new-metrics.jsonl",
    ),
    "resume": Writer(
        ADAPT + " --out {out} --overwrite --resume --seed {seed}",
        "predictions.csv summary.json checkpoint.safetensors",
    ),
    "run": Writer(
        "run --source {images} --target {images} --backbone {vit} --out {out} --overwrite " + SMALL,
        "adapted/predictions.csv source/config.json adapted/model.safetensors config.json",
        "adapted/.lock",
    ),
    "demo": Writer(
        "demo --backbone {vit} --train-blocks 1 --out {out} --overwrite " + SMALL,
        "data/printed/0/0000.png report.html source/model.safetensors",
        "source/.lock",
    ),
    "export": Writer(
        "export --model {classifier} --out {out} --overwrite --image-size {size}",
        "config.json model.safetensors",
    ),
    "export a file": Writer("export --model {classifier} --out {out}/m.pth --overwrite", "m.pth"),
    "predict": Writer("predict --model {source_model} --data {images} --out {out}/p.csv", "p.csv"),
    "figure": Writer(
        "figure attention --model {source_model} --data {images} --count 1 --out {out}/f.png", "f.png"
    ),
    "report": Writer("report {out}", "report.html"),
    "check": Writer("check {out} --more 1", ".review-drawn"),
    "sweep": Writer(
        "sweep --model {source_model} --target {images} --epochs 0 --vary seed={seed} --out {out}",
        "sweep.csv sweep.md sweep.tex sweep.png",
    ),
    "reproduce": Writer(
        "reproduce office31 --root {office} --tasks A-D --methods audoformer --backbones {vit} --out {out} "
        + SMALL,
        "office31-comparison.tex office31-comparison.csv office31-comparison.md",
    ),
}
every_writer = pytest.mark.parametrize("name", WRITERS)


@pytest.fixture(scope="module")
def places(tmp_path_factory, backbone, source_model):
    root = tmp_path_factory.mktemp("inputs")
    for domain in ("amazon", "dslr"):
        images = write_images(root / "office" / domain, (3, 3, 3))
    module = timm.create_model("vit_tiny_patch16_224", num_classes=3, **TINY)
    saving = {"model_config": {"label_names": CLASSES}, "model_args": TINY, "safe_serialization": True}
    timm.models._hub.save_for_hf(module, root / "classifier", **saving)
    torch.save(module.state_dict(), root / "classifier/m.pth")
    audoformer.adapt(source_model, images, root / "run", epochs=0, **QUICK)
    named = {name: root / name for name in ("office", "classifier", "run")}
    return named | {"images": images, "vit": backbone, "source_model": source_model}


@pytest.fixture
def call(places, capsys, monkeypatch):
    """Runs a line, and returns its status and its errors."""
    for name, step in (("_printed", 5), ("_handwritten", 1)):
        whole = getattr(digits, name)
        monkeypatch.setattr(
            digits, name, lambda whole=whole, step=step: itertools.islice(whole(), 0, 20 * step, step)
        )

    def run(line, out, seed=1, size=48):
        with pytest.raises(SystemExit) as stop:
            main([word.format(out=out, seed=seed, size=size, **places) for word in line.split()])
        return stop.value.code, capsys.readouterr().err

    return run


@pytest.fixture
def unused(tmp_path, places):
    """A destination in which the writer has not written yet."""
    numbers = itertools.count()

    def make(name):
        out = tmp_path / f"out{next(numbers)}"
        if name in ("report", "check"):
            shutil.copytree(places["run"], out)
        out.mkdir(exist_ok=True)
        return out

    return make


def contents(folder):
    return {
        file: (file.is_symlink(), file.is_file() and file.read_bytes()) for file in Path(folder).rglob("*")
    }


def assert_refused(call, line, out, message, watched=None):
    before = contents(watched or out)
    status, err = call(line, out)
    assert status == 2 and message in err, err
    assert contents(watched or out) == before
    return err


@every_writer
@pytest.mark.parametrize("kind", ["file", "link", "hard link", "folder"])
def test_what_is_the_users_under_one_of_our_names_stays(call, unused, tmp_path, name, kind):
    (mine := tmp_path / "mine").write_text('\n{"format_version": 1, "mine": true}\npath,label\n')
    for file in WRITERS[name].files.split():
        out = unused(name)
        (out / file).parent.mkdir(parents=True, exist_ok=True)
        {
            "file": lambda place: shutil.copy(mine, place),
            "link": lambda place: place.symlink_to(mine),
            "hard link": lambda place: place.hardlink_to(mine),
            "folder": lambda place: place.mkdir(),
        }[kind](out / file)
        err = assert_refused(call, WRITERS[name].line, out, "", tmp_path)
        assert "--overwrite" not in err and re.search("never replaced|Move it|would hide|must name", err), err


@every_writer
def test_a_locked_folder_is_left_to_its_run(call, unused, name):
    out = unused(name)
    with FileLock(out / WRITERS[name].lock):
        assert_refused(call, WRITERS[name].line, out, "Another run is writing")


@every_writer
def test_our_own_files_are_replaced_until_they_are_edited(call, unused, name):
    out, (line, files, _) = unused(name), WRITERS[name]
    (out / "notes.txt").write_text("mine")
    assert call(line, out, seed=0, size=16)[0] == 0
    assert call(line, out, seed=2, size=32)[0] == 0
    assert (out / "notes.txt").read_text() == "mine" and not list(out.rglob("*-kept-*"))
    file = out / files.split()[0]
    file.write_bytes(edited := file.read_bytes() + b" edited")
    cause = "must hold the number" if name == "check" else "was edited"
    assert_refused(call, line.replace("m.pth --overwrite", "m.pth"), out, f"{file.name} {cause}")
    if name in ("export a file", "predict", "figure"):  # whose --out names the very file
        assert call(f"{line} --overwrite", out)[0] == 0 and file.read_bytes() != edited
        assert file.with_stem(f"{file.stem}-kept-1").read_bytes() == edited


@pytest.mark.parametrize("name", ["source", "adapt", "resume", "run", "demo", "export", "export a file"])
@pytest.mark.parametrize("flags", ["kept", "dropped"])
def test_the_users_model_stays_and_no_flag_is_advised(call, places, tmp_path, name, flags):
    line = WRITERS[name].line if flags == "kept" else WRITERS[name].line.replace(" --overwrite", "")
    out = shutil.copytree(places["classifier"], tmp_path / "mine")
    err = assert_refused(call, line, out, "would hide" if name in ("run", "demo") else "never replaced")
    assert "--overwrite" not in err or "--resume" in line


@pytest.mark.parametrize(
    "line",
    [
        "source --data {images} --backbone {out} --out {out}/../link",
        "source --data {images} --backbone local-dir:{out} --out {out}",
        "source --data {out}/predictions.csv --backbone {vit} --out {out} --overwrite",
        "adapt --model {out}/../link --data {images} --out {out} --overwrite",
        "adapt --model {out}/../linked-files --data {images} --out {out} --overwrite",
        "adapt --model {out}/.. --data {images} --out {out} --overwrite",
        ADAPT + " --guide {out} --out {out} --overwrite",
        ADAPT + " --data {out}/predictions.csv --out {out} --overwrite",
        ADAPT + " --labels {out}/../link/predictions.csv --out {out} --overwrite",
        "run --source {out}/predictions.csv --target {images} --backbone {vit} --out {out}/.. --overwrite",
        "run --source {images} --target {images} --backbone {out}/.. --out {out}/.. --overwrite",
        "predict --model {source_model} --data {out}/../link/p.csv --out {out}/p.csv --overwrite",
        "figure attention --model {source_model} --data {out} --out {out}/f.png --overwrite",
        "export --model {out}/m.pth --backbone {classifier} --out {out}/../link/m.pth --overwrite",
    ],
)
def test_an_input_is_never_replaced_though_we_wrote_it(call, places, tmp_path, line):
    out = shutil.copytree(places["run"], tmp_path / "adapted")
    (tmp_path / "link").symlink_to(out)
    (tmp_path / "linked-files").mkdir()
    for file in ("config.json", "model.safetensors"):
        (tmp_path / "linked-files" / file).symlink_to(out / file)
    for name in ("predict", "figure", "export a file"):
        if line.startswith(name.split()[0]):
            assert call(WRITERS[name].line, out)[0] == 0
    assert_refused(call, line, out, "never altered", tmp_path)


def test_images_and_a_cache_may_lie_inside_the_destination(call, places, tmp_path):
    before = contents(shutil.copytree(places["images"], tmp_path / "photos"))
    line = "adapt --model {source_model} --data {out}/photos --epochs 1 --train-blocks 1 --overwrite"
    for cache in ("{out}", "{out}/photos"):
        assert call(f"{line} --out {{out}} --cache-dir {cache}", tmp_path)[0] == 0
    assert contents(tmp_path / "photos").items() > before.items()


@pytest.mark.parametrize("inside", ["", "adapted", "adapted/model.safetensors"])
@pytest.mark.parametrize("name", ["export", "predict"])
def test_a_run_is_not_written_over_by_another_command(call, places, tmp_path, name, inside):
    shutil.copytree(places["run"], tmp_path / "adapted")
    file = "adapted/review.csv" if inside else "adapted/predictions.csv"
    line = {
        "export": f"export --model {{classifier}} --out {{out}}/{inside}",
        "predict": f"predict --model {{source_model}} --data {{images}} --out {{out}}/{file}",
    }[name]
    assert_refused(call, line + " --overwrite", tmp_path, "a run")


def test_what_is_edited_while_a_run_trains_is_renamed(call, places, tmp_path, monkeypatch):
    out, run = shutil.copytree(places["run"], tmp_path / "out"), Trainer.run

    def editing(*arguments):
        for name in ("predictions.csv", "review.csv", "report.html"):
            (out / name).write_text(f"my {name}")
        return run(*arguments)

    monkeypatch.setattr(Trainer, "run", editing)
    status, err = call(WRITERS["adapt"].line + " --epochs 1", out)
    assert status == 0 and "predictions-kept-1.csv" in err and len(predictions(out / "predictions.csv")) == 9
    kept = [
        (out / name).read_text() for name in ("predictions-kept-1.csv", "review-filled-1.csv", "report.html")
    ]
    assert kept == ["my predictions.csv", "my review.csv", "my report.html"]


def test_a_damaged_run_starts_again_and_a_corrected_one_still_resumes(call, places, tmp_path):
    out = shutil.copytree(places["run"], tmp_path / "out")
    (out / "model.safetensors").write_bytes(b"cut")
    assert call(WRITERS["adapt"].line, out)[0] == 0
    assert (out / "model-kept-1.safetensors").read_bytes() == b"cut"
    (out / "predictions.csv").write_text("corrected")
    assert "finished already" in call(ADAPT + " --out {out} --resume", out)[1]


@pytest.mark.parametrize("version", [1, 2])
def test_runs_from_before_the_ledger_are_the_users(call, tmp_path, version):
    with tarfile.open(ROOT / f"tests/stored/version_{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert_refused(call, WRITERS["adapt"].line, tmp_path / "adapted", "never replaced")
    checkpoint = (tmp_path / "interrupted/checkpoint.safetensors").read_bytes()
    assert call(WRITERS["adapt"].line, tmp_path / "interrupted")[0] == 0
    assert (tmp_path / "interrupted/checkpoint-kept-1.safetensors").read_bytes() == checkpoint


@pytest.mark.parametrize("name", ["export", "predict", "figure", "report", "sweep"])
def test_other_output_without_a_ledger_is_the_users(call, unused, name):
    out, line = unused(name), WRITERS[name].line
    assert call(line, out, seed=0, size=16)[0] == 0
    (out / LEDGER).unlink()
    assert_refused(call, line, out, "never replaced")


def test_a_log_and_a_review_that_the_ledger_lacks_are_set_aside(call, places, tmp_path):
    out = shutil.copytree(places["run"], tmp_path / "out")
    lines = (out / LEDGER).read_text().splitlines(keepends=True)
    (out / LEDGER).write_text("".join(line for line in lines if not re.search("metrics|review", line)))
    earlier = [(out / name).read_bytes() + b"\n" for name in ("metrics.jsonl", "review.csv")]
    (out / "metrics.jsonl").write_bytes(earlier[0])
    (out / "review.csv").write_bytes(earlier[1])
    assert call(WRITERS["adapt"].line, out)[0] == 0
    assert [(out / name).read_bytes() for name in ("metrics-kept-1.jsonl", "review-filled-1.csv")] == earlier


@pytest.mark.parametrize("missing", ["", "summary.json"])
def test_one_stage_never_replaces_the_other(call, places, tmp_path, missing):
    for name, held in (("adapt", "source_model"), ("source", "run")):
        out = shutil.copytree(places[held], tmp_path / name, ignore=shutil.ignore_patterns(missing))
        line = WRITERS[name].line.replace("{source_model}", "{classifier}")
        assert_refused(call, line, out, f"which `{name}` never replaces")


@pytest.mark.parametrize("moved", [False, True], ids=["in place", "moved"])
@pytest.mark.parametrize("name", ["original", "original.pth"])
def test_an_export_that_was_adapted_is_the_runs_original(call, places, tmp_path, name, moved):
    folder, export = tmp_path / "models", "export --model {out}/../run --out {out}/" + name + " --overwrite"
    assert call("export --model {classifier} --out {out}/" + name, folder)[0] == 0
    settings = QUICK | {"epochs": 0} | ({"backbone": places["classifier"]} if "." in name else {})
    (classes := tmp_path / "classes.txt").write_text("0\n1\n")
    audoformer.adapt(folder / name, places["images"], tmp_path / "run", classes=classes, **settings)
    if moved:
        folder = folder.rename(tmp_path / "moved")
    else:
        classes.unlink()  # without which the digest cannot be compared
    assert_refused(call, export, folder, "was adapted from the model in")
    assert call("export --model {classifier} --image-size 48 --out {out}/other", folder)[0] == 0
    assert call("export --model {out}/../run --out {out}/other --overwrite", folder)[0] == 0


@pytest.mark.parametrize("name", ["predict", "export", "export a file"])
def test_a_full_disk_is_named_and_leaves_the_earlier_output(call, unused, name):
    resource = pytest.importorskip("resource")
    out, line = unused(name), WRITERS[name].line
    assert call(line, out, size=16)[0] == 0
    before, limits = contents(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        status, err = call(line, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and re.search("Cannot write to .*too large.* is whole", err), err
    assert contents(out) == before


def test_no_other_module_changes_a_file():
    changing = {"write_bytes", "write_text", "unlink", "rename", "rmtree", "rmdir", "touch", "truncate"}
    found = {
        file.relative_to(ROOT / "audoformer").as_posix()
        for file in (ROOT / "audoformer").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Attribute) and node.attr in changing
    }
    assert found == {
        "runs/destination/__init__.py",
        "runs/destination/staging.py",
        "models/libraries/original_form.py",  # fills a temporary folder
        "models/embedding/disk_cache.py",  # prunes files that prove to be its own
        "reports/progress.py",  # writes a file that a destination has staged
        "core/adapter_file.py",  # saves atomically, and cannot import the rest of the package
    }


def test_a_later_run_of_a_chain_does_not_replace_the_original(tmp_path, source_model, target_images):
    original, settings = shutil.copytree(source_model, tmp_path / "original"), QUICK | {"epochs": 0}
    audoformer.adapt(original, target_images, tmp_path / "first", **settings)
    with pytest.raises(audoformer.InputError, match="holds a run of `source`"):
        audoformer.adapt(tmp_path / "first", target_images, original, overwrite=True, **settings)
    assert (original / "model.safetensors").read_bytes() == (source_model / "model.safetensors").read_bytes()
