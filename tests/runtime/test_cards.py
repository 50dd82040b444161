"""A card that the installed PyTorch cannot use is named, with the install that fixes it."""

import inspect
import subprocess
from types import SimpleNamespace

import pytest
import torch

import audoformer
from audoformer import InputError, TrainingError
from audoformer.cli import doctor
from audoformer.jobs.machine import running
from audoformer.runtime import cards, hardware
from audoformer.settings import Settings
from tests.support import QUICK

CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def unusable(monkeypatch):
    """As where CUDA does not start, and the driver's tool prints `listed`."""

    def plant(listed, cuda="13.0"):
        def run(command, **_):
            refused = "compute_cap" in command[1] and listed.count(",") < 2
            return SimpleNamespace(stdout='Field "compute_cap" is not a valid field.' if refused else listed)

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(cards, "_listed_by_the_driver", inspect.unwrap(cards._listed_by_the_driver))
        monkeypatch.setattr(cards, "subprocess", SimpleNamespace(**vars(subprocess) | {"run": run}))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # it asks NVML, which still answers
        monkeypatch.setattr(torch.version, "cuda", cuda)

    return plant


@pytest.mark.parametrize(
    ("listed", "cuda", "said"),
    [
        (
            "RTX 3090, 535.104.05, 8.6",
            "13.0",
            "RTX 3090 with driver 535.*needs driver 580.*card, install the cu126",
        ),
        ("RTX 3090, 470.57.02", "13.0", "update the driver to 525 or newer, and install the cu126"),
        ("RTX 5090, 570.86, 12.0", "13.0", "update the driver to 580 or newer, and install the cu130"),
        ("RTX 4090, 581.15, 8.9", None, "built without CUDA. To use the card, install the cu130"),
        ("GTX 1080, 581.15, 6.1", None, "install the cu126"),
    ],
)
def test_a_driver_or_a_build_that_does_not_fit_is_named(unusable, listed, cuda, said):
    unusable(listed, cuda)
    assert hardware.choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match=said):
        hardware.choose_device("cuda")


def test_nothing_is_said_of_a_card_that_is_absent_or_hidden(unusable, monkeypatch):
    unusable("No devices were found")
    assert cards.card_problem() is None
    unusable("RTX 3090, 535.104.05, 8.6")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cards.card_problem() is None


def test_a_run_that_falls_back_to_the_cpu_says_why(unusable, source_model, target_images, tmp_path):
    unusable("RTX 3090, 535.104.05, 8.6")
    for device, warned in (("auto", True), ("cpu", False)):
        settings = QUICK | {"device": device, "epochs": 0}
        summary = audoformer.adapt(source_model, target_images, tmp_path / device, **settings)
        assert any("Running on the CPU. Found RTX 3090" in line for line in summary.warnings) == warned
    assert any("needs driver 580" in finding.why for finding in doctor._machine(torch.device("cpu")))


@pytest.mark.parametrize(
    ("capability", "built", "remedy"),
    [
        ((7, 0), CU130, "sm_70.*code only for sm_75.*install the cu126"),
        ((6, 1), [*CU130, "compute_120"], "install the cu126"),
        ((3, 7), CU130, "No current build"),
        ((12, 0), ["sm_50", "sm_90"], "install the cu130"),
        ((12, 0), ["sm_90", "compute_90"], None),
        ((7, 5), CU130, None),
        ((8, 9), CU130, None),
        ((9, 4), ["gfx942"], None),
    ],
)
def test_a_card_that_the_build_has_no_code_for_is_not_taken(card, capability, built, remedy):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        patch.setattr(torch.cuda, "get_arch_list", lambda: built)
        assert hardware.choose_device("auto").type == ("cpu" if remedy else "cuda")
        if remedy:
            with pytest.raises(InputError, match=remedy):
                hardware.choose_device("cuda")


def precisions():
    backends = torch.backends
    return [
        part.fp32_precision for part in (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul)
    ]


@pytest.mark.parametrize("users", ["highest", "high", "medium"])
def test_the_reference_turns_tf32_off_and_puts_it_back(source_model, target_images, tmp_path, users):
    seen = set()
    watching = torch.nn.modules.module.register_module_forward_hook(
        lambda module, inputs, _: seen.update(precisions()) if len(inputs[0]) > 8 else None
    )
    torch.set_float32_matmul_precision(users)
    try:
        before = precisions()
        with watching:
            audoformer.adapt(source_model, target_images, tmp_path, reference=True, epochs=1, **QUICK)
            audoformer.predict(source_model, target_images, reference=True, **QUICK)
        assert before[0] == "tf32" and seen == {"ieee"} and precisions() == before
        # These raise if PyTorch's two sets of switches disagree.
        assert torch.backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == users
        with running(Settings(precision="fp32")):
            assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "message",
    [
        "Can't allocate 129499136 bytes on device 0.",
        "CUDA allocation failed",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "NVJPEG_STATUS_ALLOCATOR_FAILURE",
        "MPS backend out of memory",
    ],
)
def test_every_librarys_lack_of_memory_names_the_flags(message):
    with pytest.raises(TrainingError, match="--batch-size"), running(Settings()):
        raise RuntimeError(message)


def test_the_doctor_compiles_nothing_and_names_a_missing_compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", None)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert doctor.diagnose("cpu")[-1][2:] == (
        "unavailable",
        "needs a C++ compiler, and there is no no-such-compiler",
    )
