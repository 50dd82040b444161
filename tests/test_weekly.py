"""The commands of docs/weekly.md, as they stand, on generated images."""

import json
import shlex
import webbrowser
from pathlib import Path

import pytest
from PIL import Image

import audoformer
from audoformer.reports.stored_run import StoredRun
from tests.jobs.test_review_page import Tab, ask
from tests.models.libraries import conftest
from tests.support import CLASSES, predictions, write_images
from tests.test_docs import ROOT, blocks, commands

towers = conftest.towers


@pytest.mark.parametrize("towers", ["Siglip"], indirect=True)
def test_four_weeks(tmp_path, monkeypatch, towers, command):
    monkeypatch.chdir(tmp_path)
    Path("google").mkdir()
    Path("google/siglip-base-patch16-224").symlink_to(towers)
    Path("waste.txt").write_text("\n".join(CLASSES))
    for week, haze in enumerate((0, 0, 0.9), 1):
        write_images(Path(f"week{week}"), (40, 40, 40), seed=week, haze=haze)
    write_images(Path("week4"), (40, 40, 40), seed=4, haze=0.9)
    for file in Path("week4").glob("*/*"):
        Image.eval(Image.open(file), lambda level: level // 5).save(file)

    def label_thirty(url):
        try:
            Tab(url, Path("runs/week1")).label(30)
        finally:
            ask(url, "quit", "{}")

    monkeypatch.setattr(webbrowser, "open", label_thirty)
    printed = []
    for words in (words for _, block in blocks(ROOT / "docs/weekly.md") for words in commands(block)):
        status, out, err = command(shlex.join(words))
        assert status == 0, err
        printed.append(out)
    assert "audoformer-train adapt" in printed[1]
    assert StoredRun(Path("runs/week1-labelled")).trained_on.sum() == 30
    assert audoformer.evaluate("runs/week1-labelled", "week2", quiet=True).accuracy > 90
    assert len(predictions(Path("week2.csv"))) == 120 and "top_2" in predictions(Path("week2.csv"))[0]
    assert not printed[4].startswith("Drift") and json.loads(printed[5])["drift"]
    assert StoredRun(Path("runs/week3")).summary.health["evidence"]["earlier_images"] == 120
    assert printed[7].startswith("Drift")
    assert all("Estimated accuracy" in out for out in printed[8:]) and len(printed) == 10
