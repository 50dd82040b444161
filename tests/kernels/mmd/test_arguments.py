import pytest
import torch

from audoformer_kernels import cmk_mmd, mk_mmd

X, Y = torch.ones(5, 8), torch.zeros(7, 8)
X_LABELS, Y_LABELS = torch.zeros(5, dtype=torch.long), torch.zeros(7, dtype=torch.long)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mk_mmd(X, torch.ones(7, 9)), ValueError, "width, got 8 and 9"),
        (lambda: mk_mmd(X[:, :0], Y[:, :0]), ValueError, "positive width"),
        (lambda: mk_mmd(X, Y.to("meta")), ValueError, "device, got cpu and meta"),
        (lambda: mk_mmd(X[0], Y), ValueError, r"\(8,\) and \(7, 8\)"),
        (lambda: mk_mmd(X.long(), Y), TypeError, "torch.int64 and torch.float32"),
        (lambda: mk_mmd(X.numpy(), Y), TypeError, "ndarray and Tensor"),
        (lambda: mk_mmd(X[:0], Y), ValueError, "1 or more rows a side, got 0 and 7"),
        (lambda: mk_mmd(X[:1], Y, unbiased=True), ValueError, "2 or more rows a side, got 1 and 7"),
        (lambda: mk_mmd(X, Y, bandwidths=[]), ValueError, "bandwidths is empty"),
        (lambda: mk_mmd(X, Y, bandwidths=[1, 0]), ValueError, "above 0, got 0"),
        (lambda: mk_mmd(X, Y, bandwidths=torch.nan), ValueError, "got nan"),
        (lambda: mk_mmd(X, Y, bandwidths=torch.ones(2, 2)), ValueError, r"vector, got shape \(2, 2\)"),
        (lambda: mk_mmd(X, Y, bandwidths=torch.ones(2, device="meta")), ValueError, "on cpu .* on meta"),
        (lambda: mk_mmd(X, Y, bandwidths=[1, 2], weights=[1, -1]), ValueError, "at least 0, got -1"),
        (lambda: mk_mmd(X, Y, bandwidths=[1, 2], weights=[1]), ValueError, "2 bandwidths but 1 weights"),
        (lambda: mk_mmd(X, Y, bandwidths=-torch.ones(2)), ValueError, "bandwidths must not be negative"),
        (lambda: mk_mmd(X, Y, weights=list(-torch.ones(5))), ValueError, "weights must not be negative"),
        (lambda: mk_mmd(X, Y, weights=[1, 1]), ValueError, "5 bandwidths but 2 weights"),
        (lambda: mk_mmd(X, Y, backend="cuda"), ValueError, "'cuda'.*reference, cpu, triton"),
        (lambda: mk_mmd(X.double(), Y, backend="cpu"), TypeError, "float64"),
        (lambda: mk_mmd(X.to("meta"), Y.to("meta"), backend="cpu"), ValueError, "on the cpu, got meta"),
        (lambda: cmk_mmd(X, Y_LABELS, Y, Y_LABELS), ValueError, "x has 5 rows but x_labels has 7"),
        (lambda: cmk_mmd(X, X_LABELS, Y, X_LABELS), ValueError, "y has 7 rows but y_labels has 5"),
        (lambda: cmk_mmd(X, X_LABELS.to("meta"), Y, Y_LABELS), ValueError, "on cpu .* on meta"),
        (lambda: cmk_mmd(X, X_LABELS.float(), Y, Y_LABELS), ValueError, r"float32 of shape \(5,\)"),
        (lambda: cmk_mmd(X, X_LABELS[:, None], Y, Y_LABELS), ValueError, r"int64 of shape \(5, 1\)"),
        (lambda: cmk_mmd(X, [0] * 5, Y, Y_LABELS), TypeError, "x_labels must be a tensor, got list"),
        (lambda: cmk_mmd(X, torch.ones(5, 3), Y, torch.ones(7, 4)), ValueError, "3 classes but .* 4"),
    ],
)
def test_a_wrong_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_one_bandwidth_may_be_a_bare_number():
    assert mk_mmd(X, Y, bandwidths=8).item() == pytest.approx(2 - 2 / torch.e)


def test_bandwidths_may_be_a_numpy_array():
    assert mk_mmd(X, Y, bandwidths=torch.tensor([2.0, 8.0]).numpy()) == mk_mmd(X, Y, bandwidths=[2, 8])
