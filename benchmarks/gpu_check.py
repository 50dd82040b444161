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


def run_pytest(*arguments: str) -> dict[str, object]:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={report}", *arguments]
        status = subprocess.run(command, cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}).returncode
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
    only_gpu = ("-m", "gpu and not pretrained")
    runs = {
        "tests": run_pytest("tests", *only_gpu),
        "benchmarks": run_pytest("benchmarks", "--benchmark-only", "--save-results", *only_gpu),
    }
    path = results_file(hardware_name(device))
    update_file(path, software=software_versions(device), **runs)
    print(f"Wrote {path}")
    return int(any(run["exit_status"] for run in runs.values()))


if __name__ == "__main__":
    sys.exit(main())
