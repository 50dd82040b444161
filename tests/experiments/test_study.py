"""The studies in benchmarks/study run, on a tiny model and a few images."""

import pytest
from safetensors.torch import load_file

from benchmarks.study import default, labels, recipe
from tests.support import QUICK, write_images


@pytest.fixture
def data(tmp_path):
    write_images(tmp_path / "data/pacs/photo", (9, 9, 9))
    write_images(tmp_path / "data/pacs/art_painting", (4, 4, 4), seed=2, haze=0.3)
    return tmp_path / "data"


@pytest.fixture
def tiny(backbone):
    return QUICK | {"backbone": str(backbone), "image_size": 32, "source_epochs": 1, "epochs": 2}


def test_every_row_of_the_recipe_is_scored(data, tmp_path, tiny, monkeypatch):
    monkeypatch.setitem(recipe.PROTOCOLS, "tiny", recipe.Protocol(tiny, None, 18, 12))
    pair = recipe.Pair(data, tmp_path, "tiny", "P-A", 0)
    rows = {row: pair.source_row(row) for row in recipe.SOURCES}
    rows |= {row: pair.adapted_row(row) for row in recipe.ADAPTATIONS}
    assert all(0 <= figures["accuracy"] <= 100 for figures in rows.values())
    assert len(rows["paper"]["by_epoch"]) == 3 and rows["paper"]["gradient_im"][0] > 0
    assert rows["paper"]["by_epoch"][0] == rows["source"]["accuracy"]


def test_every_variant_of_the_default_is_scored(data, tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(default, "ON_PACS", tiny | {"train_blocks": 1})
    monkeypatch.setattr(labels, "MIDDLE_BLOCK", 1)
    rows = {name: default.measure(data, tmp_path, "P-A", 0, row) for name, row in default.ROWS.items()}
    assert len({figures["before"] for name, figures in rows.items() if not default.ROWS[name].adm}) == 1
    banks, middle = (
        load_file(tmp_path / "banks-P-A-0.safetensors"),
        labels.middle_layer(data, tmp_path, "P-A"),
    )
    by_rule = dict(labels.rules(banks, middle, 2))
    assert by_rule["source only"]["accuracy"] == rows["ADM and MMD"]["before"]
    assert all(0 <= figures["accuracy"] <= 100 for figures in by_rule.values())
