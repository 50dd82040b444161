import pytest
import torch

from audoformer.core.drift import ClassStatistics, compare, mix_changed

CLASSES, WIDTH = 6, 96
MEANS, STYLE = torch.randn(CLASSES + 1, WIDTH, generator=torch.Generator().manual_seed(0)).split(CLASSES)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(1)


def images(count, classes=CLASSES):
    return MEANS[torch.arange(count) % classes] + 1.5 * torch.randn(count, WIDTH)


def frames(scenes, count):
    return scenes.repeat_interleave(count, dim=0) + 0.4 * torch.randn(len(scenes) * count, WIDTH)


@pytest.mark.parametrize(
    "sample",
    [
        lambda: images(600).half(),
        lambda: frames(images(60), 10),
        lambda: ClassStatistics.of(images(600), torch.arange(600) % CLASSES, CLASSES),
    ],
    ids=["half precision", "video", "class statistics"],
)
def test_only_a_change_in_the_images_is_drift(sample):
    earlier = sample()
    unchanged = {
        "fresh": images(100),
        "one image": images(1),
        "one class": images(100, classes=1),
        "videos": frames(images(8), 12),
        "one video": frames(images(1), 100),
        "copies": earlier[:100] if torch.is_tensor(earlier) else earlier.sample(),
        "very many, with a tiny change": images(20_000) + 0.05 * STYLE,
    }
    assert [name for name, new in unchanged.items() if compare(earlier, new).drift] == []
    shifted = compare(earlier, images(100) + 0.8 * STYLE)
    assert shifted.drift and shifted.mmd > 0.01


def test_the_answer_is_repeatable_and_ranks_the_images_that_moved():
    earlier, new = images(300) + 3, images(300) + 3
    new[:5] += 4 * STYLE
    first, state = compare(earlier, new), torch.get_rng_state()
    assert compare(earlier, new)[:3] == first[:3] and torch.equal(state, torch.get_rng_state())
    assert sorted(first.distances.topk(5).indices.tolist()) == list(range(5))


def test_one_picture_over_and_over_is_drift_if_it_is_far_away():
    found = compare(images(300) + 5, -torch.ones(50, WIDTH))
    assert found.drift and found.distinct_images == 1


@pytest.mark.parametrize(
    ("new", "changed"),
    [([90, 5, 5, 0], True), ([40, 30, 30, 0], False), ([2, 0, 0, 0], False), ([36e4, 32e4, 32e4, 0], False)],
)
def test_a_new_mix_must_be_beyond_chance_and_large(new, changed):
    assert mix_changed(torch.tensor([1e4, 1e4, 1e4, 0]), torch.tensor(new)) == changed


def test_class_statistics_leave_out_a_class_that_would_give_its_images_away():
    statistics = ClassStatistics.of(images(12), torch.tensor([0] * 5 + [1] * 2 + [2] * 5), 3)
    assert statistics.counts.tolist() == [5, 0, 5] and not statistics.means[1].any()
    torch.testing.assert_close(statistics.sample().view(2, 5, -1).mean(dim=1), statistics.means[[0, 2]])


def test_only_enough_distinct_images_are_conclusive():
    earlier = images(600)
    assert [compare(earlier, new).conclusive for new in (images(100), frames(images(1), 100))] == [
        True,
        False,
    ]


def pictures(count):
    return 128 + 40 * torch.randn(count, 16, 16)


@pytest.mark.parametrize("thumbnails", [lambda: pictures(100), lambda: torch.zeros(100, 16, 16)])
def test_different_or_blank_pictures_that_the_model_takes_for_one_are_drift(thumbnails):
    earlier, one_scene = images(600), frames(images(1), 100)
    assert compare(earlier, one_scene, thumbnails()).drift
    stuck = compare(earlier, one_scene, pictures(1) + torch.randn(100, 16, 16))
    assert not (stuck.drift or stuck.conclusive)


def test_images_that_are_alike_only_as_thumbnails_stay_distinct():
    found = compare(images(600), images(100), pictures(1).expand(100, -1, -1))
    assert found.conclusive and not found.drift
