"""Calls of the public ops that launch every Triton kernel with each form of its arguments.

`launch_all` makes them on the null driver, and describes each launch for test_triton_launcher.py.
"""

import functools
import re
import subprocess
import tempfile
import traceback
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

from audoformer_kernels import (
    add_ema_norm,
    augment,
    cmk_mmd,
    ema_norm,
    knn,
    knn_search,
    knn_vote,
    mk_mmd,
    mmd,
)
from audoformer_kernels.ema_norm.ops import MAX_WIDTH
from audoformer_kernels.knn.backends import TRITON_MAX_K
from audoformer_kernels.mmd import triton_labels
from audoformer_kernels.triton_support import card_of
from tests.kernels import null_driver
from tests.simulated_card import simulated_card

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def zeros(*shape, dtype=FP32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def run_mmd(rows, *, width=256, labels=None, dtype=FP32, gradients="xy", **options):
    x = zeros(rows // 2, width, dtype=dtype).requires_grad_("x" in gradients)
    y = zeros(rows // 2, width, dtype=dtype).requires_grad_("y" in gradients)
    integers = zeros(len(x), dtype=torch.int64)
    if labels is None:
        mk_mmd(x, y, backend="triton", **options)
    else:
        y_labels = integers if labels == "hard" else zeros(len(y), 65) + 1
        cmk_mmd(x, integers, y, y_labels, backend="triton", **options)


def run_ema_norm(width, *, dtype=FP32, autocast=BF16, every_output=True):
    x = zeros(2, width, dtype=dtype).requires_grad_()
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        outputs = add_ema_norm(x, x.to(autocast or dtype), x, zeros(width), None, 0.9, 1e-6, backend="triton")
    used = outputs if every_output else outputs[2:]
    torch.autograd.grad(used, x, used)


def run_search(queries, k, *, width=256, dtype=FP32, exclude=False):
    bank = zeros(10_000, width, dtype=dtype)
    excluded = zeros(queries, dtype=torch.int64) if exclude else None
    knn_search(bank[:queries], bank, k, exclude=excluded, backend="triton")


def run_vote(queries, k):
    bank = zeros(10_000, 256)
    knn_vote(bank[:queries], bank, zeros(len(bank), dtype=torch.int64), 12, k=k, backend="triton")


def run_crop(size, dtype):
    images = zeros(2, 256, 256, 3, dtype=torch.uint8)
    crops = (zeros(1, dtype=torch.int64), zeros(1, 2, dtype=torch.int64), zeros(1, dtype=torch.bool))
    augment.crop_flip_normalise(images, *crops, size, [0.5] * 3, [0.2] * 3, dtype=dtype, backend="triton")


def with_tf32(run, *arguments, **options):
    torch.set_float32_matmul_precision("high")
    try:
        run(*arguments, **options)
    finally:
        torch.set_float32_matmul_precision("highest")


def run_self_check(trial):
    """The case that `auto` runs before it relies on Triton."""
    trial("triton", torch.device("cuda", 0), torch.Generator().manual_seed(0))


GIVEN_KERNELS = {"bandwidths": [1, 2, 4], "weights": [1, 1, 1]}
# Every kernel and every tile, in the uses that take the most registers and shared memory.
HEAVIEST_CALLS = {
    "mmd, small tile, soft labels": partial(run_mmd, 128, labels="soft", **GIVEN_KERNELS),
    "mmd, medium tile, hard labels": partial(run_mmd, 8192, labels="hard"),
    "mmd, medium tile, soft labels": partial(run_mmd, 8192, labels="soft", **GIVEN_KERNELS),
    "mmd, large tile": partial(run_mmd, 8192),
    "mmd, large tile, fp16, TF32": partial(with_tf32, run_mmd, 8192, dtype=FP16),
    "ema_norm, widest": partial(run_ema_norm, MAX_WIDTH),
    "knn, few queries": partial(run_search, 64, TRITON_MAX_K, exclude=True),
    "knn, many queries, a vote": partial(run_vote, 10_000, TRITON_MAX_K),
    "crop, fp32": partial(run_crop, 224, FP32),
}
# Triton also compiles a kernel apart for an integer that is 1, or that is no multiple of 16.
CALLS = HEAVIEST_CALLS | {
    "mmd, self-check": partial(run_self_check, mmd.backends._trial),
    "mmd, labels sorted by PyTorch, gradient of x": partial(
        run_mmd, triton_labels.MOST_ROWS + 2, width=16, labels="hard", dtype=BF16, gradients="x"
    ),
    "mmd, one column, given weights, gradient of y": partial(
        run_mmd, 4, width=1, labels="hard", weights=[1] * 5, gradients="y"
    ),
    "mmd, odd width, unbiased, given bandwidth, no gradient": partial(
        run_mmd, 4, width=7, unbiased=True, bandwidths=3, gradients=""
    ),
    "ema_norm, self-check": partial(run_self_check, ema_norm.api._trial),
    "ema_norm, one fp16 column, one output used": partial(
        run_ema_norm, 1, dtype=FP16, autocast=None, every_output=False
    ),
    "ema_norm, width 100, bf16": partial(run_ema_norm, 100, dtype=BF16, autocast=None),
    "ema_norm, width 384, fp16 autocast": partial(run_ema_norm, 384, autocast=FP16),
    "ema_norm, width 768": partial(run_ema_norm, 768),
    "ema_norm, width 1280": partial(run_ema_norm, 1280),
    "ema_norm, width 4096": partial(run_ema_norm, 4096),
    "knn, self-check": partial(run_self_check, knn.backends._trial),
    "knn, one fp16 column": partial(run_search, 1, 1, width=1, dtype=FP16),
    "knn, odd width, bf16, TF32": partial(with_tf32, run_search, 3, 5, width=7, dtype=BF16),
    "crop, self-check": partial(run_self_check, augment.api._trial),
    "crop, fp16": partial(run_crop, 224, FP16),
    "crop, bf16, odd size": partial(run_crop, 7, BF16),
}


@dataclass
class Launch:
    call: str
    capability: int
    kernel: str
    arguments: dict
    """By the kernel's parameters. A tensor is given as its dtype."""
    reached_driver: bool
    shared_bytes: int
    spilled_bytes: int
    tensor_cores: list[str]
    atomics: bool


def launch_all(calls_by_capability):
    """Makes the named calls on each card. Returns the launches, and the failed calls' tracebacks."""
    launches, errors = [], {}
    for capability, names in calls_by_capability.items():
        null_driver.pretend_card(capability)
        card_of.cache_clear()
        card = SimpleNamespace(major=capability // 10, multi_processor_count=82)
        with simulated_card(), mock.patch.object(torch.cuda, "get_device_properties", return_value=card):
            for name in names:
                try:
                    launches += _launches_of(name, capability)
                except Exception:
                    errors[name, capability] = traceback.format_exc()
    return launches, errors


def _launches_of(name, capability):
    launches = []
    run = JITFunction.run

    def run_and_describe(kernel, *args, **kwargs):
        count_before = null_driver.launch_count()
        compiled = run(kernel, *args, **kwargs)
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        ptx = compiled.asm["ptx"]
        launch = Launch(
            call=name,
            capability=capability,
            kernel=compiled.name,
            arguments={key: getattr(value, "dtype", value) for key, value in arguments.items()},
            reached_driver=null_driver.launch_count() == count_before + 1,
            shared_bytes=compiled.metadata.shared,
            spilled_bytes=_spilled_bytes(compiled.asm["cubin"]),
            tensor_cores=sorted(set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)\S*\.f32\.f16\.f16", ptx))),
            atomics=bool(re.search(r"\b(atom|red)\.", ptx)),
        )
        launches.append(launch)

    with mock.patch.object(JITFunction, "run", run_and_describe):
        CALLS[name]()
    return launches


@functools.cache
def _spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])


@triton.jit
def _store_unless_none(out_ptr: tl.tensor, value: float) -> None:
    if value is not None:
        tl.store(out_ptr, value)


def launch_none_as_a_float():
    """This compiles, and runs in Triton's interpreter, but cannot be launched on a card."""
    null_driver.pretend_card(86)
    _store_unless_none[(1,)](torch.zeros(1), 1.0)
    assert null_driver.launch_count() == 1
    _store_unless_none[(1,)](torch.zeros(1), None)
