import json
import sys

import pytest

from benchmarks import gpu_check

SLOW = """
import os, time
def test_passes(): pass
def test_fails(): assert False, "wrong"
def test_hangs():
    open({started!r}, "w").close()
    time.sleep(600)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
def test_a_part_that_runs_out_of_time_keeps_what_it_finished(tmp_path, monkeypatch):
    started = tmp_path / "started"
    (tmp_path / "test_slow.py").write_text(SLOW.format(started=str(started)))
    within = gpu_check._within

    def once_it_hangs(seconds, process):
        while process.poll() is None and not started.exists():
            gpu_check.time.sleep(0.05)
        return within(seconds, process)

    monkeypatch.setattr(gpu_check, "_within", once_it_hangs)
    outcome = gpu_check.run_pytest(0.1, str(tmp_path), f"--rootdir={tmp_path}")
    assert (outcome["exit_status"], outcome["passed"]) == ("out of time", 1)
    assert list(outcome["failed"]) == ["test_slow::test_fails"]


def test_a_slow_part_leaves_the_others_their_time(tmp_path, monkeypatch):
    clock, given = [0.0], []

    def use_it_all(seconds, *arguments):
        given.append(seconds)
        clock[0] += seconds
        return {"exit_status": "out of time"}

    monkeypatch.setenv("MINUTES", "3")
    monkeypatch.setattr(gpu_check.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gpu_check.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(gpu_check, "run_pytest", use_it_all)
    monkeypatch.setattr(gpu_check, "results_file", lambda _: tmp_path / "card.json")
    for name in ("hardware_name", "software_versions"):
        monkeypatch.setattr(gpu_check, name, lambda _: "a card")
    assert gpu_check.main([]) == 1
    assert given == pytest.approx([30, 30, 30, 20, 20, 10, 40])
    assert list(json.loads((tmp_path / "card.json").read_text())) == ["software", *gpu_check.PARTS]
    assert gpu_check.main(["main_jobs"]) == 2
