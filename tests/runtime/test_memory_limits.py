"""The cache keeps to the memory that the job may use."""

import pytest
import torch

from audoformer.data.loaders.pixels import room_to_keep
from audoformer.data.preprocessing import Preprocessing
from audoformer.runtime import hardware
from audoformer.settings import Settings

MIB = 2**20
UNLIMITED = 9223372036854771712  # as version 1 writes it


@pytest.mark.parametrize(
    ("own", "files", "environment"),
    [
        ("0::/", {"memory.max": 6 * MIB}, {}),
        ("0::/slurm/job/step", {"slurm/job/memory.max": 6 * MIB, "slurm/job/step/memory.max": "max"}, {}),
        ("4:memory:/docker/outside", {"memory/memory.limit_in_bytes": 6 * MIB}, {}),
        (
            "5:cpu:/other\n4:memory:/slurm/job",
            {"memory/memory.limit_in_bytes": UNLIMITED, "memory/slurm/job/memory.limit_in_bytes": 6 * MIB}
            | {"memory/other/memory.limit_in_bytes": MIB},
            {},
        ),
        ("", {}, {"SLURM_MEM_PER_NODE": "6"}),
        ("", {}, {"SLURM_MEM_PER_NODE": "0", "SLURM_MEM_PER_CPU": "2", "SLURM_CPUS_ON_NODE": "3"}),
    ],
)
def test_a_third_of_the_lowest_limit_is_the_budget(tmp_path, monkeypatch, own, files, environment):
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    assert hardware.cache_budget(Settings(), torch.device("cpu")) == 2 * MIB


@pytest.mark.gpu
def test_images_that_the_card_has_no_room_for_are_streamed(monkeypatch):
    empty = torch.empty
    how, card = Preprocessing(32, (0.5,) * 3, (0.5,) * 3), torch.device("cuda", 0)

    def full(*arguments, **options):
        if (tensor := empty(*arguments, **options)).is_cuda and tensor.nbytes >= 6 * 3 * how.side**2:
            raise torch.OutOfMemoryError
        return tensor

    assert room_to_keep("auto", 6, how, card, 2**30).get(torch.arange(1)).is_cuda
    monkeypatch.setattr(torch, "empty", full)
    assert room_to_keep("auto", 6, how, card, 2**30) is None
