"""Runs the GPU tests and benchmarks offline and writes one results file. `make gpu-check` calls it.

python -m benchmarks.gpu_check [PART ...]
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks.harness.machine import hardware_name, software_versions
from benchmarks.harness.results import results_file, update_file

ROOT = Path(__file__).parent.parent
_TIMED = ("--benchmark-only", "--save-results")
_MAIN_JOB = "benchmarks/test_main_job.py"
_MMD = "benchmarks/test_mmd.py"
_ENCODING = "benchmarks/test_encoding.py"
_EPOCH = "benchmarks/test_epoch.py"
_TIMED_APART = (_MAIN_JOB, _MMD, _ENCODING, _EPOCH)
# Each part's share of the time and its arguments for pytest, the most valuable part first.
PARTS = {
    "main_job": (3, (_MAIN_JOB, *_TIMED)),
    "run_tests": (3, ("tests", "--ignore=tests/kernels")),
    "kernel_tests": (3, ("tests/kernels",)),
    "mmd": (2, (_MMD, *_TIMED)),
    "encoding": (2, (_ENCODING, *_TIMED)),
    "other_benchmarks": (1, ("benchmarks", *(f"--ignore={file}" for file in _TIMED_APART), *_TIMED)),
    "epoch": (4, (_EPOCH, *_TIMED)),
}
_SECONDS_TO_REPORT = 10


def run_pytest(seconds: float, *arguments: str) -> dict[str, object]:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={report}", *arguments]
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        status = _within(seconds, subprocess.Popen(command, cwd=ROOT, env=offline, start_new_session=True))
        # A crash leaves no report; the exit status still tells of it.
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
        cases = [case for case in cases if case.get("name")]  # an interrupted test has none

    def messages(*tags: str) -> dict[str, str]:
        return {
            f"{case.get('classname')}::{case.get('name')}": outcome.get("message", "")
            for case in cases
            for outcome in case
            if outcome.tag in tags
        }

    failed, skipped = messages("failure", "error"), messages("skipped")
    return {
        "exit_status": status,
        "seconds": round(time.perf_counter() - start),
        "passed": len(cases) - len(failed) - len(skipped),
        "failed": failed,
        "skipped": skipped,
    }


def _within(seconds: float, pytest: subprocess.Popen[bytes]) -> int | str:
    """Waits up to `seconds` for pytest, and returns its exit status or "out of time".

    It is then interrupted, so that it reports what it has finished. Its children end too, to free the card.
    """
    try:
        return pytest.wait(seconds)
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        if pytest.poll() is None:
            os.killpg(pytest.pid, signal.SIGINT)
            try:
                pytest.wait(_SECONDS_TO_REPORT)
            except subprocess.TimeoutExpired:
                os.killpg(pytest.pid, signal.SIGKILL)


def main(names: list[str]) -> int:
    unknown = set(names) - set(PARTS)
    if unknown:
        print(
            f"There is no part {', '.join(sorted(unknown))}. Choose from {', '.join(PARTS)}.", file=sys.stderr
        )
        return 2
    if not torch.cuda.is_available():
        print("gpu-check needs a CUDA device, and torch finds none.", file=sys.stderr)
        return 2
    device = torch.device("cuda")
    waiting = names or list(PARTS)
    path = results_file(hardware_name(device))
    failed = False
    end = time.perf_counter() + 60 * float(os.environ.get("MINUTES", "9"))
    for position, name in enumerate(waiting):
        share, arguments = PARTS[name]
        # What an earlier part did not use goes to the later ones.
        seconds = (end - time.perf_counter()) * share / sum(PARTS[later][0] for later in waiting[position:])
        outcome = run_pytest(seconds, *arguments, "-m", "gpu and not pretrained")
        update_file(path, software=software_versions(device), **{name: outcome})
        print(f"{name}: exit status {outcome['exit_status']}, saved in {path}")
        failed |= outcome["exit_status"] != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
