"""Every back end against the float64 oracle, on ordinary and awkward rows."""

import random
from dataclasses import replace

import pytest
import torch

from audoformer_kernels import cmk_mmd, mk_mmd
from audoformer_kernels.mmd import reference
from tests.kernels.mmd.cases import KINDS, Case, assert_identical, assert_matches_oracle, make_case

# NumPy, inside Triton's interpreter, warns of the NaNs that these tests put in.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")

MAIN_KINDS = ("plain", "unbiased", "bandwidths", "hard", "soft")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_random_shapes(placement, kind, seed):
    draw = random.Random(f"{kind}{seed}").randint
    case = make_case(kind, draw(10, 90), draw(10, 90), draw(2, 150), seed=seed)
    assert_matches_oracle(case, placement.run(case))


@pytest.mark.parametrize("width", [1, 100, 257, 2048])
def test_widths(placement, width):
    case = make_case("plain", width=width)
    assert_matches_oracle(case, placement.run(case))


@pytest.mark.parametrize(("n", "m"), [(20, 64), (1, 1), (1, 30)])
def test_few_and_unequal_rows(placement, n, m):
    case = make_case("plain", n, m)
    assert_matches_oracle(case, placement.run(case))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["plain", "hard"])
def test_half_rows_give_an_fp32_loss_and_half_gradients(placement, kind, dtype):
    case = make_case(kind, dtype=dtype)
    result = placement.run(case)
    assert [value.dtype for value in result] == [torch.float32, dtype, dtype]
    assert_matches_oracle(case, result)
    widened = placement.run(replace(case, x=case.x.float(), y=case.y.float()))
    torch.testing.assert_close(result[0], widened[0])


def test_mixed_dtypes(placement):
    case = make_case("plain")
    loss, grad_x, grad_y = placement.run(replace(case, x=case.x.bfloat16()))
    expected = placement.run(replace(case, x=case.x.bfloat16().float()))
    assert_identical((loss, grad_x, grad_y), (expected[0], expected[1].bfloat16(), expected[2]))


@pytest.mark.parametrize("kind", ["plain", "hard", "soft"])
def test_non_contiguous_rows_and_labels(placement, kind):
    case = make_case(kind).to(placement.device)
    strided = replace(
        case,
        x=case.x.T.contiguous().T,
        y=case.y.repeat_interleave(2, 1)[:, ::2],
        labels=tuple(side.repeat_interleave(2, 0)[::2] for side in case.labels),
    )
    assert_identical(placement.run(strided), placement.run(case))


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_rows_near_1000_are_as_accurate_as_rows_near_0(placement, kind):
    far = make_case(kind, origin=1000.0)
    assert_matches_oracle(replace(far, x=far.x - 1000, y=far.y - 1000), placement.run(far))


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_identical_rows_give_zero(placement, kind):
    case = make_case(kind)
    row = case.x[0] * 123.456
    loss, *gradients = placement.run(replace(case, x=row.expand_as(case.x), y=row.expand_as(case.y)))
    assert loss == 0
    assert not torch.cat(gradients).any()


@pytest.mark.parametrize("seed", range(4))
def test_equal_sides_give_zero_and_never_less(placement, seed):
    case = make_case("hard" if seed % 2 else "plain", seed=seed)
    loss, *gradients = placement.run(replace(case, y=case.x, labels=case.labels[:1] * 2))
    assert 0 <= loss < 2e-7
    assert torch.cat(gradients).abs().max() < 1e-7


def test_the_unbiased_estimate_can_be_negative(placement):
    case = make_case("unbiased")
    case = replace(case, y=case.x)
    result = placement.run(case)
    assert result[0] < -0.01
    assert_matches_oracle(case, result)


def test_a_narrow_kernel_keeps_its_tiny_gradient(placement):
    case = replace(make_case("plain"), options={"bandwidths": [1.0]})
    assert_matches_oracle(case, placement.run(case))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", [*MAIN_KINDS, "hard-bandwidths"])
def test_a_non_finite_row_gives_nan(placement, kind, bad):
    case = make_case(kind)
    case.x[0, 3] = bad
    loss, grad_x, _ = placement.run(case)
    assert loss.isnan()
    assert grad_x.isnan().any()


@pytest.mark.parametrize("bandwidths", [None, [5.0]])
def test_nan_is_reported_even_with_no_shared_class(placement, bandwidths):
    case = replace(make_case("plain"), labels=(torch.full((20,), 0), torch.full((27,), 1)))
    case.x[4, 0] = torch.nan
    assert placement.run(case, bandwidths=bandwidths)[0].isnan()


@pytest.mark.parametrize("kind", ["hard", "soft"])
def test_ignored_rows_have_no_effect_even_if_nan(placement, kind):
    case = make_case(kind)
    ignored = case.labels[0] < 0
    assert ignored.any()
    result = placement.run(replace(case, x=case.x.masked_fill(ignored[:, None], torch.nan)))
    assert_identical(result, placement.run(case))
    assert not result[1][ignored].any()


@pytest.mark.parametrize(
    ("x_labels", "y_labels"),
    [([0, 0, 1], [2, 3]), ([-1, -1], [-1]), ([-1, -1], [0, 1]), ([], [0, 1]), ([0], []), ([], [])],
)
@pytest.mark.parametrize("soft", [False, True])
def test_no_shared_class_gives_zero(placement, x_labels, y_labels, soft):
    x_labels, y_labels = (torch.tensor(side, dtype=torch.long) for side in (x_labels, y_labels))
    if soft:
        y_labels = (y_labels[:, None] == torch.arange(4)).float()
    case = replace(make_case("plain", 3, 2), labels=(x_labels, y_labels))
    case = replace(case, x=case.x[: len(x_labels)], y=case.y[: len(y_labels)])
    loss, *gradients = placement.run(case)
    assert loss == 0
    assert not torch.cat(gradients).any()


def test_labels_may_be_huge_or_of_any_integer_type(placement):
    case = make_case("hard")
    expected = placement.run(case)
    assert_identical(placement.run(replace(case, labels=[side * 2**60 for side in case.labels])), expected)
    narrow = (case.labels[0].to(torch.int8), case.labels[1].int())
    assert_identical(placement.run(replace(case, labels=narrow)), expected)


def test_one_hot_weights_equal_hard_labels(placement):
    case = make_case("hard")
    one_hot = [(side[:, None] == torch.arange(5)).float() for side in case.labels]
    assert_matches_oracle(case, placement.run(replace(case, labels=one_hot)))


def test_nan_class_weights_give_nan(placement):
    case = make_case("soft")
    case.labels[1][2, 1] = torch.nan
    assert placement.run(case)[0].isnan()


def test_bandwidths_and_weights_may_be_tensors(placement):
    case = make_case("bandwidths")
    bandwidths, weights = (torch.tensor(values, device=placement.device) for values in case.options.values())
    expected = placement.run(case)
    assert_identical(placement.run(case, bandwidths=bandwidths.requires_grad_(), weights=weights), expected)
    assert_identical(placement.run(case, bandwidths=list(bandwidths)), expected)
    loss, *gradients = placement.run(case, bandwidths=0 * bandwidths)
    assert loss == 0
    assert not torch.cat(gradients).any()


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_results_repeat_exactly_with_or_without_gradients(placement, kind):
    case = make_case(kind)
    first = placement.run(case)
    assert_identical(placement.run(case), first)
    case = case.to(placement.device)
    torch.testing.assert_close(case.loss(case.x, case.y, backend=placement.backend).cpu(), first[0])


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_the_reference_in_chunks(monkeypatch, kind):
    monkeypatch.setattr(reference, "PAIRS_PER_CHUNK", 500)
    case = make_case(kind)
    assert_matches_oracle(case, case.run(backend="reference"))


@pytest.mark.parametrize("pairs_per_chunk", [50, 1000])
def test_float64_is_exact_and_twice_differentiable(monkeypatch, pairs_per_chunk):
    monkeypatch.setattr(reference, "PAIRS_PER_CHUNK", pairs_per_chunk)
    case = make_case("hard-bandwidths", 6, 5, 3, dtype=torch.float64)
    assert_matches_oracle(case, case.run())
    assert torch.autograd.gradgradcheck(case.loss, (case.x.requires_grad_(), case.y.requires_grad_()))


def test_one_class_is_the_plain_mmd():
    case = Case(torch.randn(9, 4), torch.randn(7, 4) + 1)
    conditional = cmk_mmd(case.x, torch.full((9,), 3), case.y, torch.full((7,), 3))
    torch.testing.assert_close(conditional, mk_mmd(case.x, case.y))
