"""Runs every GPU test and benchmark offline and writes one results file. `make gpu-check` calls it."""

import os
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
EPOCH = "benchmarks/test_epoch.py"


def run_pytest(deadline: float, *arguments: str) -> dict[str, object]:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={report}", *arguments]
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        status: int | str
        try:
            status = subprocess.run(command, cwd=ROOT, env=offline, timeout=deadline - start).returncode
        except subprocess.TimeoutExpired:
            status = "out of time"
        # A crash leaves no report; the exit status still tells of it.
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []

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


def main() -> int:
    if not torch.cuda.is_available():
        print("gpu-check needs a CUDA device, and torch finds none.", file=sys.stderr)
        return 2
    device = torch.device("cuda")
    path = results_file(hardware_name(device))
    deadline = time.perf_counter() + 60 * float(os.environ.get("MINUTES", "8"))
    timing = ("--benchmark-only", "--save-results")
    # The epoch compiles ViT-B, which takes longest, so it goes last. Each row is saved as it is measured.
    parts = {
        "tests": ("tests",),
        "benchmarks": ("benchmarks", f"--ignore={EPOCH}", *timing),
        "epoch_benchmark": (EPOCH, *timing),
    }
    failed = False
    for name, arguments in parts.items():
        outcome = run_pytest(deadline, *arguments, "-m", "gpu and not pretrained")
        update_file(path, software=software_versions(device), **{name: outcome})
        print(f"{name}: exit status {outcome['exit_status']}, saved in {path}")
        failed |= outcome["exit_status"] != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
