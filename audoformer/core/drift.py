"""Whether new images are like earlier ones, whatever their mix of classes.

Each new image is held against the earlier images that are nearest to it. Another mix of the same kinds of
image only changes which those are. Three tests look for a difference, and the least p-value is the answer:

- The paired test finds a small change that is spread over many different images.
- The common-shift test finds a change that takes all images the same way. A dark or blank camera does that:
  it blinds the model, whose embeddings then crowd together and leave too few independent pairs.
- The distance test finds images that are all one scene, far from every earlier image.

Each test tolerates a negligible difference, so that together they still raise few false alarms.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.copies import group_means
from audoformer.core.space import eigendecomposition, principal_axes
from audoformer_kernels import knn_search, mk_mmd

LEVEL = 0.05
TESTED_IMAGES = 200
"""How many of the new images the tests read."""
THUMBNAIL_SIDE = 16

_FEWEST_DISTINCT = 10  # with fewer distinct images, only a gross change is found
_ROWS_FOR_AXES = 512

# Near copies: cosines of embeddings, and the correlation of thumbnails.
_COPY_WHEN_CENTRED = 0.55
_COPY_AS_IT_STANDS = 0.75
_COPY_AMONG_EARLIER = 0.65
_RELATED = 0.35
_SAME_PICTURE = 0.9
_BLANK = 3.0  # the standard deviation, in grey levels, under which a thumbnail shows nothing

# The paired test. Pairing takes out most of a change of mix, but not all, so its tolerance grows with that.
_LEAST_TOLERANCE = 0.002
_MOST_TOLERANCE = 0.005
_LEFT_OF_A_MIX_CHANGE = 0.1
_BANDWIDTHS = (0.5, 1, 2, 4, 8)  # around the squared distance between unrelated unit rows
_PERMUTATIONS = 199
_ENOUGH_AS_LARGE = 15

# The common-shift test.
_NEIGHBOURS = 8
_SHIFT_TOLERANCE = 0.2  # a cosine; the images of a single class seldom reach it

_LEAST_MIX_CHANGE = 0.1  # the share of the images that would have to change class
_LEAST_OF_A_CLASS = 3


class ClassStatistics(NamedTuple):
    """A Gaussian for each class, which stands for images of which nothing else may be kept."""

    means: Tensor
    counts: Tensor
    """0 for a class of so few images that its mean would give them away."""
    covariance: Tensor
    """Within the classes, which all share it."""

    @classmethod
    def of(cls, embeddings: Tensor, labels: Tensor, classes: int) -> "ClassStatistics":
        counts = labels.bincount(minlength=classes)
        counts[counts < _LEAST_OF_A_CLASS] = 0
        kept = counts[labels] > 0
        rows, labels = F.normalize(embeddings[kept]), labels[kept]
        means = rows.new_zeros(classes, rows.shape[1]).index_add_(0, labels, rows / counts[labels, None])
        residuals = rows - means[labels]
        degrees_of_freedom = max(len(rows) - int((counts > 0).sum()), 1)
        return cls(means, counts, residuals.T @ residuals / degrees_of_freedom)

    def sample(self) -> Tensor:
        """Draw as many rows as there were images, with exactly the same class means."""
        labels = torch.repeat_interleave(self.counts)
        variances, directions = eigendecomposition(self.covariance)
        noise = torch.randn(len(labels), len(variances), generator=torch.Generator().manual_seed(0))
        noise -= group_means(noise, labels)[labels]
        return self.means[labels] + (noise * variances.sqrt()) @ directions.T


class Comparison(NamedTuple):
    p_value: float
    mmd: float
    """Squared, between the new images and their nearest earlier ones. Copies raise it, unlike the p-value."""
    distinct_images: int
    """The independent pairs of the paired test. Near copies count once, whether new or earlier."""
    distances: Tensor
    """Of each new image from the nearest earlier one, as 1 less their cosine."""

    @property
    def drift(self) -> bool:
        return self.p_value < LEVEL

    @property
    def conclusive(self) -> bool:
        return self.drift or self.distinct_images >= _FEWEST_DISTINCT


def tested_rows(count: int) -> Tensor:
    """The random few of `count` new images that the tests read, and of which they need thumbnails."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:TESTED_IMAGES]


def compare(earlier: Tensor | ClassStatistics, new: Tensor, thumbnails: Tensor | None = None) -> Comparison:
    """Compare [N, D] embeddings on the CPU, in any precision. Their lengths play no part.

    `thumbnails` are the grey levels of the `tested_rows`, from 0 to 255. Without them, near copies can be
    told only by their embeddings, and a blinded model takes all images for copies of one.
    """
    least_tolerance = _LEAST_TOLERANCE
    if isinstance(earlier, ClassStatistics):
        earlier = earlier.sample()
        least_tolerance = _MOST_TOLERANCE  # real images are never quite Gaussian
    generator = torch.Generator().manual_seed(0)
    earlier = F.normalize(earlier.float())[torch.randperm(len(earlier), generator=generator)]
    new = F.normalize(new.float())
    tested = tested_rows(len(new))

    similarities, nearest = knn_search(new, earlier, 1)
    distances = 1 - similarities[:, 0]
    mmd = mk_mmd(new[tested], earlier[nearest[tested, 0]], bandwidths=_BANDWIDTHS, unbiased=len(tested) > 1)

    # Whitening lets a change show in any direction, and not only in those in which the classes differ.
    axes = principal_axes(earlier[:_ROWS_FOR_AXES])
    whitening = (axes.variances + 1).rsqrt()
    old_coordinates = axes.coordinates(earlier)
    old_whitened = old_coordinates * whitening
    new_whitened = axes.coordinates(new[tested]) * whitening
    old_points, new_points = F.normalize(old_whitened), F.normalize(new_whitened)

    alike_to_model = _alike_to_the_model(new_points)
    copies = alike_to_model
    if thumbnails is not None:
        # Images from one rig, such as X-rays, can all be alike as thumbnails, so the model has a say.
        copies = _alike_as_pictures(thumbnails) & (alike_to_model | (new_points @ new_points.T > _RELATED))

    # Images that the model cannot tell apart give one pair, however unlike they are as pictures.
    points = new_points[_are_first(copies | alike_to_model)]
    partner_rows = (points @ old_points.T).argmax(dim=1)
    partners = old_points[partner_rows]
    groups = _groups_of_earlier_copies(old_coordinates[partner_rows])
    mix_change = float(mk_mmd(partners, old_points[:TESTED_IMAGES], bandwidths=_BANDWIDTHS))
    tolerance = min(least_tolerance + _LEFT_OF_A_MIX_CHANGE * mix_change, _MOST_TOLERANCE)

    p_value = min(
        _paired_test(points, partners, groups, tolerance, generator),
        _common_shift_test(old_whitened, new_whitened[_are_first(copies)]),
        _distance_test(earlier, distances.median()),
    )
    return Comparison(p_value, max(float(mmd), 0.0), len(groups.unique()), distances)


def _alike_as_pictures(thumbnails: Tensor) -> Tensor:
    """[N, N]: which thumbnails show the same, at any brightness. A blank one is like no other."""
    pixels = thumbnails.float().flatten(1)
    pixels = pixels - pixels.mean(dim=1, keepdim=True)
    patterns = F.normalize(pixels) * (pixels.std(dim=1, keepdim=True) >= _BLANK)
    return patterns @ patterns.T > _SAME_PICTURE


def _alike_to_the_model(points: Tensor) -> Tensor:
    """[N, N]: which unit rows are nearly the same. Centring takes out what a new domain's images all share.

    It also takes out the scene, if there is only one, so rows that are very close as they stand count too.
    """
    centred = F.normalize(points - points.mean(dim=0))
    return (centred @ centred.T > _COPY_WHEN_CENTRED) | (points @ points.T > _COPY_AS_IT_STANDS)


def _are_first(alike: Tensor) -> Tensor:
    """Which rows are like no row before them."""
    return ~alike.tril(-1).any(dim=1)


def _groups_of_earlier_copies(coordinates: Tensor) -> Tensor:
    """Each row's first near copy. The rows are not whitened, which would part the frames of a video."""
    points = F.normalize(coordinates)
    are_copies = (points @ points.T).fill_diagonal_(1) > _COPY_AMONG_EARLIER
    return are_copies.int().argmax(dim=1)


def _paired_test(
    points: Tensor, partners: Tensor, groups: Tensor, tolerance: float, generator: torch.Generator
) -> float:
    """The p-value of a permutation test on the MMD between new images and their nearest earlier ones.

    Pairs that share a partner, or copies of one, are not independent, so each of the `groups` swaps sides as
    one. The test stops early once no change is in sight (Besag and Clifford, 1991).
    """

    def mmd(swapped: Tensor) -> float:
        left = torch.where(swapped[:, None], partners, points)
        right = torch.where(swapped[:, None], points, partners)
        return float(mk_mmd(left, right, bandwidths=_BANDWIDTHS))

    observed = mmd(torch.zeros(len(points), dtype=torch.bool))
    draws = as_large = 0
    while draws < _PERMUTATIONS and as_large < _ENOUGH_AS_LARGE:
        swapped = torch.rand(len(points), generator=generator)[groups] < 0.5
        if mmd(swapped) + tolerance >= observed:
            as_large += 1
        draws += 1
    return (1 + as_large) / (1 + draws)


def _common_shift_test(earlier: Tensor, new: Tensor) -> float:
    """The p-value of a sign test of whether the `new` rows differ from their earlier neighbours all one way.

    The rows are taken two by two. A pair counts if the cosine of its two differences is over the tolerance.
    """
    similarities = F.normalize(new) @ F.normalize(earlier).T
    neighbours = similarities.topk(min(_NEIGHBOURS, len(earlier))).indices
    shifts = F.normalize(new - earlier[neighbours].mean(dim=1))
    pairs = len(new) // 2
    cosines = (shifts[:pairs] * shifts[pairs : 2 * pairs]).sum(dim=1)
    aligned = int((cosines > _SHIFT_TOLERANCE).sum())
    outcomes: int = 2**pairs
    return sum(math.comb(pairs, count) for count in range(aligned, pairs + 1)) / outcomes


def _distance_test(earlier: Tensor, distance: Tensor) -> float:
    """The conformal p-value of the new images' usual `distance` from the nearest earlier image.

    It is held against the radius around an earlier image that holds a tenth of the others, which reaches
    past any copies of that image.
    """
    reach = min(len(earlier) // 10 + 2, len(earlier))
    radii = 1 - (earlier[:TESTED_IMAGES] @ earlier.T).topk(reach).values[:, -1]
    return (1 + int((radii + 1e-4 >= distance).sum())) / (1 + len(radii))


def mix_changed(earlier: Tensor, new: Tensor) -> bool:
    """Whether two sets of class counts differ beyond chance (Pearson's test), and by enough to matter."""
    counts = torch.stack([earlier, new])[:, earlier + new > 0].double()
    expected = counts.sum(dim=1, keepdim=True) * counts.sum(dim=0) / counts.sum()
    chi_square = ((counts - expected).square() / expected).sum()
    degrees_of_freedom = chi_square.new_tensor(counts.shape[1] - 1)
    p_value = torch.special.gammaincc(degrees_of_freedom / 2, chi_square / 2)
    earlier_shares, new_shares = F.normalize(counts, p=1)
    moved = (earlier_shares - new_shares).abs().sum() / 2
    return bool(moved > _LEAST_MIX_CHANGE and p_value < 0.01)
