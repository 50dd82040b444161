"""flash-attention's tolerance rule."""

import torch

ROUNDING_UNITS = 4


def assert_as_accurate_as_pytorch(actual, pytorch, exact, *, scale=None, name="result"):
    """Against the float64 `exact`, `actual` may err twice as much as `pytorch`, the plain form in its dtype.

    PyTorch can hit a scalar by luck, so a scalar also gets a few units of rounding at `scale`: the size of
    the terms that were summed, by default its own. A tensor gets them only if `scale` is given.
    """
    assert actual.shape == exact.shape, f"{name} has shape {tuple(actual.shape)}, not {tuple(exact.shape)}"
    if exact.numel() == 0:
        return
    if scale is None:
        scale = exact.detach().abs().item() if exact.numel() == 1 else 0.0
    allowed = 2 * largest_error(pytorch, exact) + ROUNDING_UNITS * torch.finfo(actual.dtype).eps * float(
        scale
    )
    error = largest_error(actual, exact)
    assert error <= allowed, f"{name} errs by {error:.3g}, and {allowed:.3g} is allowed"


def largest_error(values, exact):
    return (values.detach().cpu().double() - exact.detach().cpu()).abs().max().item()
