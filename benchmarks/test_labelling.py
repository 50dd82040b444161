"""Filling the banks and labelling them, at the size of VisDA-C's target and at ten times that."""

import time

import pytest
import torch

from audoformer.core.centroids import CentroidLabeller
from audoformer.core.outputs import Outputs
from audoformer.models.adm import FEATURE_WIDTH
from audoformer.training.methods.banks import as_bank_rows
from benchmarks.harness.memory import can_measure_memory, peak_mib

CLASSES = 12


@pytest.mark.parametrize("rows", [55_000, 550_000])
def test_a_refresh(device, record, rows):
    if not can_measure_memory(device):
        pytest.skip("cannot measure memory here")
    torch.manual_seed(0)
    truth = torch.randint(CLASSES, (rows,), device=device)
    # The ADM takes a tenth of the rows for the next class, which makes them hard.
    mistaken = (truth + (torch.rand(rows, device=device) < 0.1)) % CLASSES
    centres = torch.randn(CLASSES, FEATURE_WIDTH, device=device)
    features = [
        centres[labels] + torch.randn(rows, FEATURE_WIDTH, device=device) for labels in (truth, mistaken)
    ]
    outputs = Outputs(
        *(part for space in features for part in (space, space @ centres.T / 64)), features[0][:, :0]
    )
    result = {}

    def refresh():
        start = time.perf_counter()
        labels, easy = CentroidLabeller(0.0, 5, 0.07, "auto")(as_bank_rows(outputs))
        result["right"] = torch.equal(labels, truth) and torch.equal(easy, truth == mistaken)
        result["seconds"] = time.perf_counter() - start

    CentroidLabeller(0.0, 5, 0.07, "auto")(
        as_bank_rows(Outputs(*(part[:1000] for part in outputs)))
    )  # warms up
    mebibytes = peak_mib(refresh, device)
    assert result["right"]
    row = {"device": device, "table": "labelling", "case": f"{rows:,} rows, {CLASSES} classes, a tenth hard"}
    record(**row, ours=result["seconds"])
    record(
        **row,
        ours=mebibytes,
        unit="MiB",
        note=f"the banks are {sum(p.nbytes for p in outputs) / 2**20:,.0f} MiB",
    )
