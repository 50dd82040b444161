"""Which normalisation statistics a repair keeps."""

import torch

from audoformer.core.candidates import Candidate, choose_renewal

TRUTH = torch.arange(120) % 3
NO_LABELS = torch.full((120,), -1)


def candidate(predicted, shift=0.0, unsteady=0, late_shift=0.0):
    """Its neighbours agree with each image, and the first `unsteady` second views do not."""
    logits = torch.eye(3)[predicted]
    embeddings = logits + 0.01 * torch.randn(120, 3, generator=torch.Generator().manual_seed(0))
    views = torch.cat([logits[:unsteady].roll(1, dims=1), logits[unsteady:]])
    return Candidate(embeddings, logits, views, shift, late_shift)


def test_one_steady_class_is_kept_unless_the_early_layers_are_far_off():
    renewals = [candidate(TRUTH, unsteady=48)]
    assert choose_renewal(candidate(0 * TRUTH, shift=0.1), renewals, NO_LABELS, None) is None
    assert choose_renewal(candidate(0 * TRUTH, shift=2.0), renewals, NO_LABELS, None) == 0


def test_a_shift_that_stays_in_the_late_layers_is_no_camera():
    renewals = [candidate(TRUTH, late_shift=0.3)]
    assert choose_renewal(candidate(TRUTH, shift=2.0, unsteady=12), renewals, NO_LABELS, None) is None
    assert choose_renewal(candidate(TRUTH, shift=2.0, unsteady=60), renewals, NO_LABELS, None) == 0


def test_a_bolder_renewal_has_to_win_by_more_than_noise():
    def choice(unsteady):
        renewals = [candidate(TRUTH, unsteady=unsteady), candidate(TRUTH)]
        return choose_renewal(candidate(TRUTH, shift=1.0), renewals, NO_LABELS, None)

    assert (choice(2), choice(24)) == (0, 1)


def test_true_labels_and_a_guide_overrule_consistency():
    original, renewals = candidate((TRUTH + 1) % 3), [candidate(TRUTH, unsteady=48)]
    labels = TRUTH.where(torch.arange(120) < 30, -1)
    assert choose_renewal(original, renewals, NO_LABELS, None) is None
    assert choose_renewal(original, renewals, labels, None) == 0
    assert choose_renewal(original, renewals, NO_LABELS, torch.eye(3)[TRUTH]) == 0


def test_a_renewal_that_overflows_is_never_kept():
    broken = candidate(TRUTH)._replace(logits=torch.full((120, 3), torch.nan))
    assert choose_renewal(candidate(TRUTH, shift=9.0), [broken], NO_LABELS, None) is None
