import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for number, size in enumerate([(90, 61), (47, 80), (64, 64), (21, 30), (75, 60)]):
        pixels = random.integers(0, 256, (6, 6, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize(size).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def images(pictures):
    return [Image.open(file) for file in sorted(pictures.iterdir())]
