"""A run that is stopped, killed or short of disk ends with the weights of one that was not."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch

import audoformer
from audoformer import InputError, TrainingError
from audoformer.runs.checkpoint_file import read_state
from audoformer.runs.folder import read_summary
from audoformer.training import checkpoints
from audoformer.training.methods import ADAPTATIONS
from audoformer.training.trainer import Trainer
from tests.support import QUICK, TINY, logged, weights

ADAPT = "adapt --model {model} --data {target} --out {tmp}/o --batch-size 12 --device cpu --precision fp32"
ADAPT += " --epochs 2"


@pytest.fixture
def before_step(monkeypatch):
    """Calls an action once, before the step with this number, counted over all trainers from now."""
    step = Trainer.step

    def arrange(number, action):
        numbers = iter(range(10**6))

        def watched(*arguments):
            if next(numbers) == number:
                action()
            return step(*arguments)

        monkeypatch.setattr(Trainer, "step", watched)

    return arrange


def with_data(change):
    """A second --data would add to the first."""
    return f"{ADAPT.replace('--data {target}', '') if '--data' in change else ADAPT} {change}"


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, source_model, target_images):
    out = tmp_path_factory.mktemp("unbroken")
    summary = audoformer.adapt(
        source_model, target_images, out, epochs=2, cache_dir="off", **QUICK | {"batch_size": 12}
    )
    assert summary.kept == "fine-tuned"
    return out


def assert_same_result(run, other):
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=0)
    assert [line["step"] for line in logged(run)] == [line["step"] for line in logged(other)]
    assert logged(run, "refresh") == logged(other, "refresh")
    assert {file.name for file in run.iterdir()} == {file.name for file in other.iterdir()}


def test_kills_at_seeded_moments_change_nothing(tmp_path, backbone, source_images, confusing_images):
    script = [sys.executable, Path(__file__).with_name("kills.py"), backbone, source_images, confusing_images]
    result = subprocess.run(
        [*script, tmp_path],
        capture_output=True,
        text=True,
        timeout=900,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert result.returncode == 0, result.stderr
    kills = dict(map(str.split, result.stdout.splitlines()))
    assert len(kills) == 2
    assert min(map(int, kills.values())) >= 3
    for stage in ("source", "adapted"):
        for folder in kills:
            assert_same_result(tmp_path / folder / stage, tmp_path / "unbroken" / stage)
        assert any(read_summary(tmp_path / folder / stage).resumed_from_step for folder in kills)


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": name} for name in ADAPTATIONS if name != "audoformer"),
        {"lr": 0.01},
        {"preset": "paper"},
        {"train_blocks": 1, "cached_views": 2, "lr": 0.01},
    ],
    ids=str,
)
def test_every_method_resumes_within_an_epoch(
    tmp_path, backbone, source_images, confusing_images, before_step, settings
):
    settings = QUICK | {"backbone": backbone, "image_size": 32, "source_epochs": 2, "epochs": 2} | settings
    audoformer.run(source_images, confusing_images, tmp_path / "unbroken", **settings)
    for steps in (5, 3, 2):  # the source's second epoch, and both of the adaptation's
        before_step(steps, ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            audoformer.run(source_images, confusing_images, tmp_path / "broken", resume=True, **settings)
    result = audoformer.run(source_images, confusing_images, tmp_path / "broken", resume=True, **settings)
    assert (result.source.resumed_from_step, result.adapted.resumed_from_step) == (6, 5)
    for stage in ("source", "adapted"):
        assert_same_result(tmp_path / "broken" / stage, tmp_path / "unbroken" / stage)


def test_distillation_and_a_skewed_target_resume(tmp_path, target_images, before_step):
    module = timm.create_model("vit_tiny_patch16_224", num_classes=30, **TINY)
    settings = QUICK | {"adm_loss": True}
    summary = audoformer.adapt(module, target_images, tmp_path / "unbroken", **settings)
    assert summary.health["assumed_shares"] == "estimated"
    for steps in (3, 3):
        before_step(steps, ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            audoformer.adapt(module, target_images, tmp_path / "broken", resume=True, **settings)
    audoformer.adapt(module, target_images, tmp_path / "broken", resume=True, **settings)
    assert_same_result(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_in_hand_and_exits(tmp_path, command, before_step, unbroken, number):
    before_step(3, lambda: signal.raise_signal(number))
    assert "--resume" in command(ADAPT)[0]
    status, _, err = command(ADAPT)
    assert status == 2 and "interrupted run" in err
    assert command(ADAPT + " --resume --loader torch")[0] == 0
    assert json.loads((tmp_path / "o/summary.json").read_text())["resumed_from_step"] == 4
    assert_same_result(tmp_path / "o", unbroken)
    status, _, err = command(ADAPT + " --resume")
    assert status == 0 and "finished already" in err


def test_changed_inputs_are_refused_by_name(tmp_path, command, before_step, target_images, unbroken):
    before_step(1, ctrl_c)
    command(ADAPT)
    next(shutil.copytree(target_images, tmp_path / "fewer").rglob("*.jpg")).unlink()
    shutil.copytree(target_images, tmp_path / "moved")
    for change, message in (
        ("--epochs 3 --seed 1", "--epochs was 2 and is now 3; --seed was 0 and is now 1"),
        ("--data {tmp}/fewer", "the images changed"),
        ("--overwrite --seed 1", "--overwrite and no --resume"),
        (f"--model {unbroken}", "the model changed"),
    ):
        status, _, err = command(f"{with_data(change)} --resume")
        assert status == 2 and message in err
    assert command(with_data("--data {tmp}/moved") + " --resume")[0] == 0
    assert_same_result(tmp_path / "o", unbroken)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-100], "damaged"),
        (lambda _: b"cos\nsystem\n(S'touch ran'\ntR.", "damaged"),
        (lambda content: content.replace(b'version\\": 4', b'version\\": 5'), "Upgrade"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_kept(tmp_path, command, before_step, damage, message):
    before_step(1, ctrl_c)
    command(ADAPT)
    file = tmp_path / "o/checkpoint.safetensors"
    file.write_bytes(content := damage(file.read_bytes()))
    status, _, err = command(ADAPT + " --resume")
    assert status == 2 and message in err and file.read_bytes() == content


@pytest.mark.parametrize(
    ("name", "survives"), [("checkpoint", 2), ("model", 0), ("predictions", 0), ("summary", 0)]
)
def test_a_full_disk_leaves_all_that_was_saved_whole(
    tmp_path, command, monkeypatch, unbroken, name, survives
):
    command(ADAPT + " --seed 1")
    earlier = {file: file.read_bytes() for file in (tmp_path / "o").iterdir()}
    write, written = Path.write_bytes, []

    def filling(path, content):
        written.extend([path] * path.name.startswith(name))
        if len(written) > survives:
            write(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", filling)
        patch.setattr(checkpoints, "_CHEAP_SECONDS", 1000)
        status, _, err = command(ADAPT + " --overwrite")
    assert status == 1 and "No space left" in err and "--resume" in err
    assert {file: file.read_bytes() for file in earlier} == earlier
    status, _, err = command(ADAPT + " --resume")
    assert status == 0 and "from step" in err
    assert_same_result(tmp_path / "o", unbroken)


@pytest.mark.parametrize("flag", ["", "--overwrite", "--resume"])
def test_a_second_run_on_one_folder_is_refused(tmp_path, command, before_step, unbroken, flag):
    second = []
    before_step(4, lambda: second.extend(command(f"{ADAPT} {flag}")))
    assert command(ADAPT)[0] == 0
    assert second[0] == 2 and "Another run is writing" in second[2]
    assert_same_result(tmp_path / "o", unbroken)


@pytest.mark.parametrize(("name", "text"), [("metrics.jsonl", '{"loss": 1}'), ("report.html", "<p>Mine")])
def test_another_programs_files_are_not_replaced(tmp_path, command, name, text):
    (tmp_path / "o").mkdir()
    (tmp_path / "o" / name).write_text(text)
    status, _, err = command(ADAPT)
    assert status == 2 and name in err and (tmp_path / "o" / name).read_text() == text


def test_a_diverging_run_leaves_its_last_good_checkpoint(tmp_path, source_model, target_images):
    with pytest.raises(TrainingError, match="not finite"):
        audoformer.adapt(source_model, target_images, tmp_path, lr=1e30, **QUICK)
    state = read_state(tmp_path / "checkpoint.safetensors")
    assert state and all(tensor.isfinite().all() for tensor in state.values())
    with pytest.raises(InputError, match="holds no model"):
        audoformer.load(tmp_path)


def test_costly_checkpoints_are_spaced_out(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(checkpoints.time, "perf_counter", lambda: now[0])
    saved = (schedule := checkpoints.CheckpointSchedule(lambda _: now[0] > 1)).begin()
    now[0] += 1
    assert not schedule.is_due(checkpoints.Trigger.EPOCH)  # while it is being written
    now[0] += 0.25
    saved()
    due = []
    for _ in range(3):
        due.append([schedule.is_due(trigger) for trigger in checkpoints.Trigger])
        now[0] += 35
    assert due == [[True, False, False], [True, True, False], [True, True, True]]
