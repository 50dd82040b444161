"""How much arithmetic a call does, and how fast the machine can do it."""

from functools import partial
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from audoformer_kernels.knn.torch_backend import inner_products

from .timing import Call, in_turns


def counted_flops(call: Call) -> int:
    """The FLOP of a call's matrix products. Attention runs unfused, since the counter misses it otherwise."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def beside_the_product_rate(
    call: Call, flops: int, device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    """Compares `call` with the time that its `flops` would take at the machine's matrix-product rate.

    The rate is the fastest library's on one large product. Returns keyword arguments for `record`.
    """
    side = 8192 if device.type == "cuda" else 3840  # on a CPU, a power of two is slower
    left, right, out = torch.randn(3, side, side, device=device, dtype=dtype)
    products: dict[str, Call] = {"torch": partial(torch.mm, left, right, out=out)}
    if device.type == "cpu" and dtype == torch.float32:  # torch's MKL is slow on AMD's processors
        products["NumPy"] = partial(np.matmul, left.numpy(), right.numpy(), out=out.numpy())
        products["oneDNN"] = partial(inner_products, left, right)
    with threadpool_limits(torch.get_num_threads()):
        seconds = in_turns({"call": call, **products}, device)
    rate = 2 * side**3 / min(seconds[name] for name in products)
    return {
        "ours": seconds["call"],
        "baseline": "the matrix-product rate",
        "theirs": flops / rate,
        "note": f"{flops / 1e9:,.0f} GFLOP; the rate is {rate / 1e9:,.0f} GFLOPS",
    }
