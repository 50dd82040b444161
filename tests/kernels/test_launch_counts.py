"""On a card, launches take most of a small call's time. So each op may make only a few, and never wait."""

from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.calls import tiny_calls

interpreter = pytest.importorskip("triton.runtime.interpreter")

# Those of the MMD include two in the backward: autograd's own 1, and the scaling of the gradients.
LAUNCHES = {
    "mk_mmd": 5,
    "mk_mmd, unbiased": 9,
    "mk_mmd, given bandwidths": 9,
    "cmk_mmd": 6,
    "cmk_mmd, class weights": 43,
    "knn_search": 2,
    "knn_vote": 2,
    "add_ema_norm": 3,
    "crop_flip_normalise": 1,
}


class Launches(TorchDispatchMode):
    """Counts an ATen op that computes as one launch, though a sort or a `topk` makes several."""

    def __init__(self):
        super().__init__()
        self.made = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.namespace == "aten", "an eager call should not use the registered op"
        if not (op.is_view or "empty" in op.name()):
            self.made[op.name()] += 1
        return op(*args, **kwargs or {})


def launches_of(call):
    call()  # makes the self-check
    interpret = interpreter.GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        launches.made[executor.fn.__name__] += 1
        interpret(executor, *args, **kwargs)

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", launch),
        mock.patch.object(torch._C, "_len_torch_dispatch_stack", int),  # so that ops take their eager path
        Launches() as launches,
    ):
        torch.cuda.set_sync_debug_mode("error")
        call()
        torch.cuda.set_sync_debug_mode("default")
    return launches.made


@pytest.mark.skipif(torch.cuda.is_available(), reason="counts in Triton's interpreter")
@pytest.mark.parametrize("name", LAUNCHES)
def test_launches_are_few_and_nothing_waits(card_with_triton, name):
    calls = tiny_calls(card_with_triton)
    assert calls.keys() == LAUNCHES.keys()
    made = launches_of(calls[name])
    assert 0 < made.total() <= LAUNCHES[name], made
