import json
import re
import subprocess
import sys
from importlib.metadata import version

import pytest
import typer
from PIL import Image

from audoformer.cli.commands import app
from audoformer.jobs.digits import write_digits
from tests.support import predictions


def test_the_commands_in_a_users_order(command, tmp_path):
    small = "--backbone {vit} --image-size 32"
    status, out, err = command(
        f"run --source {{source}} --target {{target}} --out {{tmp}}/r {small} --source-epochs 1 --epochs 2"
    )
    summary = json.loads((tmp_path / "r/adapted/summary.json").read_text())
    assert status == 0
    assert f"{summary['accuracy_before']:.1f}%" in out and f"{summary['accuracy_after']:.1f}%" in out
    assert "epoch 2/2" in err and "images/s" in err and "left" in err

    assert command(f"source --data {{source}} --out {{tmp}}/s {small} --epochs 1 --preset paper")[0] == 0
    assert (
        command("adapt --model {tmp}/s --data {target} --out {tmp}/r/adapted --epochs 1 --overwrite")[0] == 0
    )
    assert command("predict --model {tmp}/r --data {target} --out {tmp}/new/p.csv")[0] == 0
    assert list(predictions(tmp_path / "new/p.csv")[0]) == ["path", "label", "confidence"]
    status, out, _ = command("evaluate --model {tmp}/r --data {tmp}/new/p.csv --json")
    assert (status, json.loads(out)["accuracy"], json.loads(out)["mean_class_accuracy"]) == (0, 100, 100)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("source --data {tmp}/nowhere --out {tmp}/o", "does not exist"),
        ("source --data {source} --out {model}", "--overwrite"),
        ("source --data {source} --out {model}/config.json/o", "is a file"),
        ("source --data {source} --out {tmp}/o --epochs 0", "at least 1"),
        ("source --data {source} --out {tmp}/o --config {tmp}/no.yaml", "no.yaml"),
        ("source --data {source} --out {tmp}/o --backbone {vit} --image-size 33", "patch size"),
        ("source --data {source} --out {vit} --backbone {vit} --overwrite", "never altered"),
        ("run --source {source} --target {tmp} --out {tmp}/o --backbone {vit}", "holds no images"),
        ("adapt --model {tmp} --data {target} --out {tmp}/o", "holds no model"),
        ("adapt --model {vit} --data {target} --out {tmp}/o", "--backbone"),
        ("adapt --model {model} --data {target} --out {model} --overwrite", "never altered"),
        ("adapt --model {model} --data {target} --out {tmp}/o --train-blocks 4", "3 blocks"),
        ("adapt --model {model} --data {target} --out {tmp}/o --device cuda:99", "--device"),
        ("adapt --model {model} --data {target} --out {tmp}/o --method magic", "audoformer"),
        ("adapt --model {model} --data {target} --out {tmp}/o --backbone other", "cannot change"),
        ("adapt --model {model} --data {target}/mug/mug_0.jpg --out {tmp}/o", "two images"),
        ("evaluate --model {model} --data {target}/mug/mug_0.jpg", "predict"),
        ("sweep --target {target} --out {tmp}/o", "--model, or --source"),
        ("sweep --model {model} --target {target} --out {tmp}/o --vary alpha", "alpha=0,0.3"),
        ("sweep --model {model} --target {target} --out {tmp}/o --vary alfa=1", "alpha"),
        ("sweep --model {model} --target {target} --out {tmp}/o --vary holdout=0.2", "no effect"),
        ("sweep --model {model} --target {target} --out {tmp}/o --method im", "no effect"),
        ("sweep --model {model} --target {target}/mug --out {tmp}/o", "labelled"),
        ("reproduce office31 --root {tmp} --out {tmp}/o", "amazon"),
        (
            "adapt --model {model} --data {target} --out {tmp}/o --method shot --class-shares equal",
            "no effect",
        ),
        ("adapt --model {model} --data {target} --out {tmp}/o --class-shares even", "--class-shares even"),
        ("adapt --model {model} --data {target} --out {tmp}/o --train-blocks some", "whole number"),
        ("adapt --model torchvision/typo --data {target} --out {tmp}/o", "torchvision has no classifier"),
        ("adapt --model {model} --data {target} --out {tmp}/o --epochs 0 --method shot", "change nothing"),
        ("adapt --model {model} --data {target} --out {tmp}/o --mean 124 117 104", "Divide"),
        ("adapt --model {model} --data {target} --out {tmp}/o --std 1,0,1", "positive"),
        ("adapt --model {model} --data {target} --out {tmp}/o --prompt {{}}", "without --guide"),
        ("adapt --model {model} --data {target} --out {tmp}/o --unknown --method shot", "no effect"),
        ("adapt --model {model} --data {target} --out {tmp}/o --labels {target}/mug", "no image in it has"),
        ("check {model}", "source model"),
        ("adapt --model typo --data {target} --out {tmp}/o", "no such folder"),
        ("adapt --model {model}/model.safetensors --data {target} --out {tmp}/o", "give their folder"),
        ("export --model {model} --out {tmp}/o", ".onnx"),
        ("report {tmp}", "no finished run"),
        ("figure pie --model {model} --data {target} --out {tmp}/o.png", "grad-cam"),
        ("figure tsne --model {model} --data {target} --out {tmp}/o", ".png"),
        ("predict --model {model} --data {target} --out {tmp}", ".csv"),
    ],
)
def test_wrong_input_gets_one_message_and_status_2(command, tmp_path, line, message):
    status, out, err = command(line)
    assert (status, out) == (2, "")
    assert message in err and err.startswith("Error: ") and err.count("\n") == 1
    assert not (tmp_path / "o").exists()


def test_the_experiments_print_their_tables(command, tmp_path, source_images, target_images):
    status, out, _ = command(
        "sweep --model {model} --target {target} --out {tmp} --epochs 1 --vary method=im,shot --alpha 1"
    )
    assert status == 0 and "shot" in out
    (tmp_path / "amazon").symlink_to(source_images)
    (tmp_path / "dslr").symlink_to(target_images)
    small = "--backbones {vit} --image-size 32 --epochs 1 --source-epochs 1"
    status, out, _ = command(
        "reproduce office31 --root {tmp} --out {tmp}/o --tasks A-D --methods aad " + small
    )
    assert status == 0 and "AaD" in out


def test_the_version(command):
    assert command("--version")[:2] == (0, version("audoformer") + "\n")


def test_help_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from audoformer.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "adapt", "--help"], capture_output=True, text=True)
    assert result.returncode == 0
    assert "train-blocks" in result.stdout and "holdout" not in result.stdout


@pytest.mark.parametrize("name", ["", *typer.main.get_command(app).commands])
def test_help_shows_real_values(command, name):
    status, out, _ = command(f"{name} --help")
    assert status == 0 and "Options:" in out and max(map(len, out.splitlines())) <= 80
    assert not re.search(r"<\w+>|default: \(|None|\.\.\.\n", out.partition("\n")[2])


def test_help_starts_with_what_most_people_need(command):
    first, *later = re.split(r"(?m)^\w+:\n", command("adapt --help")[1])[1:]
    flags = re.findall(r"(?m)^  (--[\w-]+)", first)
    assert flags[:3] == ["--model", "--data", "--out"] and {"--guide", "--epochs"} < set(flags)
    assert len(flags) < 15 and len(later) > 3
    assert "--preset default|paper" in "".join(later) and "[default: 0.9]" in " ".join("".join(later).split())


def test_doctor_says_what_runs_and_why_the_rest_does_not(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setitem(sys.modules, "faiss", None)
    status, out, _ = command("doctor --device cpu")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0
    assert {"mmd cpu default", "mmd triton unavailable needs a CUDA device"} <= set(lines)
    assert any(line.startswith("knn faiss unavailable") and "pip install" in line for line in lines)


def test_the_demo_runs_on_two_sets_of_digits(command, tmp_path):
    small = "--backbone {vit} --image-size 16 --train-blocks 1 --source-epochs 1 --epochs 1 --batch-size 512"
    status, out, _ = command("demo --out {tmp} " + small)
    assert (
        status == 0 and out.endswith(f"{tmp_path / 'report.html'}\n") and (tmp_path / "report.html").exists()
    )
    assert len(predictions(tmp_path / "adapted/predictions.csv")) == 1797
    assert json.loads((tmp_path / "adapted/config.json").read_text())["settings"]["flip"] is False
    for folder in write_digits(tmp_path / "again"):
        assert sorted(child.name for child in folder.iterdir()) == list("0123456789")
        for file in folder.glob("7/*.png"):
            assert Image.open(file).getbbox() is not None
            assert file.read_bytes() == (tmp_path / "data" / folder.name / "7" / file.name).read_bytes()


def test_every_option_has_its_own_name_as_a_flag():
    for command in typer.main.get_command(app).commands.values():
        for option in command.params:
            assert all(flag == flag.lower() for flag in option.opts), (command.name, option.opts)
