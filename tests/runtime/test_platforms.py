"""Apple's mps and Windows, as far as they can be imitated here."""

import ast
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import audoformer
from audoformer.cli import doctor
from audoformer.runtime import hardware
from audoformer.settings import Settings
from tests.simulated_card import simulated_card
from tests.support import CLASSES, QUICK, write_images

ROOT = Path(__file__).parents[2]
ON_MPS = QUICK | {"device": "mps", "precision": "auto"}
POSIX_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios"}
POSIX_NAMES = {
    "os": "O_DIRECTORY O_NOFOLLOW chown fchmod fdatasync fork geteuid getloadavg getuid killpg mkfifo nice "
    "posix_fadvise pread sched_getaffinity setpgrp setsid statvfs sync sysconf uname",
    "signal": "SIGALRM SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 alarm pthread_sigmask setitimer",
}


@pytest.fixture
def mps():
    with simulated_card(triton=False, kind="mps") as device:
        yield device


@pytest.fixture(scope="module")
def few_images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("few"), (5, 5, 5), seed=2, haze=0.3, tint=120)


def test_mps_is_taken_only_by_name_and_its_imitation_has_no_float64(mps):
    assert hardware.choose_device("auto") != mps == hardware.choose_device("mps")
    with pytest.raises(TypeError, match="float64"):
        torch.ones(2, device=mps).double()
    assert ("device", "mps", "default", "untested") in doctor.diagnose("mps")


def test_both_stages_run_and_resume_on_mps(mps, backbone, few_images, tmp_path):
    settings = ON_MPS | {"backbone": backbone, "image_size": 16, "source_epochs": 1, "epochs": 1}
    settings |= {"preset": "paper", "holdout": 0.2, "batch_size": 8}
    interrupting = register_optimizer_step_post_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with interrupting, pytest.raises(KeyboardInterrupt):
        audoformer.run(few_images, few_images, tmp_path, **settings)
    source, adapted = audoformer.run(few_images, few_images, tmp_path, resume=True, **settings)
    assert source.resumed_from_step == 1 and adapted.device == "mps:0"
    assert [adapted.backends[op] for op in ("mmd", "knn", "precision")] == ["reference", "torch", "fp32"]
    assert any("mps is untested" in warning for warning in adapted.warnings)


def test_evidence_and_a_chain_run_on_mps(source_model, mps, confusing_images, few_images, tmp_path):
    (shares := tmp_path / "shares.csv").write_text("".join(f"{name},1\n" for name in CLASSES))
    evidence = {"labels": few_images, "unknown": True, "class_shares": shares, "epochs": 1, "train_blocks": 1}
    audoformer.adapt(source_model, confusing_images, tmp_path / "first", **ON_MPS | evidence)
    summary = audoformer.adapt(tmp_path / "first", confusing_images, tmp_path / "second", **ON_MPS)
    assert summary.device == "mps:0"
    on_mps, on_host = (audoformer.predict(tmp_path / "second", few_images, **s) for s in (ON_MPS, QUICK))
    assert [row.label for row in on_mps] == [row.label for row in on_host]


def test_a_run_needs_nothing_that_windows_lacks(source_model, few_images, tmp_path, monkeypatch):
    fcntl, fsync = pytest.importorskip("fcntl"), os.fsync
    pytest.importorskip("psutil")

    def fsync_as_on_windows(descriptor):
        assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY, "EBADF"
        fsync(descriptor)

    budget = hardware.cache_budget(Settings(), torch.device("cpu"))
    monkeypatch.setattr(os, "fsync", fsync_as_on_windows)
    for name in ("sysconf", "sched_getaffinity", "setpgrp", "fork"):
        monkeypatch.delattr(os, name, raising=False)
    assert hardware.cache_budget(Settings(), torch.device("cpu")) == pytest.approx(budget, rel=0.05)
    audoformer.adapt(source_model, few_images, tmp_path, epochs=1, **QUICK)
    assert len(audoformer.predict(tmp_path, few_images, **QUICK)) == 15
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        assert "Windows is untested" in next(hardware.device_warnings("cpu", torch.device("cpu")))


def posix_only(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from POSIX_MODULES & {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            lacking = POSIX_NAMES.get(node.module, "").split()
            yield from (a.name for a in node.names if node.module in POSIX_MODULES or a.name in lacking)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield from {node.attr} & set(POSIX_NAMES.get(node.value.id, "").split())


def test_the_only_posix_calls_are_those_known_to_be_guarded():
    files = [*(ROOT / "audoformer").rglob("*.py"), *(ROOT / "kernels/audoformer_kernels").rglob("*.py")]
    assert {(file.name, name) for file in files for name in posix_only(file)} == {
        ("hardware.py", "sysconf"),
        ("workers.py", "setpgrp"),
        ("launch.py", "sched_getaffinity"),
    }
