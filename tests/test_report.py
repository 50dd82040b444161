"""The report: what it leads with, what it leaves out, and how a real browser shows it."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import audoformer
from tests import browser as browsers
from tests.jobs import test_review
from tests.jobs.test_review import ONE_PASS, fill
from tests.support import QUICK

HOSTILE = ['<b onclick="x">x', "$\\frac$ {{ 7*7 }}"]
browser, photos, finished, run = browsers.browser, test_review.photos, test_review.finished, test_review.run


def report_of(run):
    return audoformer.report(run, quiet=True).read_text()


def headings(html):
    """In an adaptation's report, the first is the decision."""
    return re.findall("<h2>(.*?)</h2>", html)


def text_of(html):
    return " ".join(re.sub("<[^>]*>", " ", html.partition("<body>")[2]).split())


def edit_summary(run, health=(), **fields):
    summary = json.loads((run / "summary.json").read_text()) | fields
    if health:
        summary["health"] |= health
    (run / "summary.json").write_text(json.dumps(summary))


@pytest.fixture(scope="module")
def finished_without_labels(tmp_path_factory, source_model, finished):
    out = tmp_path_factory.mktemp("unlabelled")
    audoformer.adapt(source_model, finished[0] / "predictions.csv", out, label_column="none", **ONE_PASS)
    return out


@pytest.fixture
def unlabelled(tmp_path, finished_without_labels):
    return shutil.copytree(finished_without_labels, tmp_path / "unlabelled")


@pytest.fixture(scope="module", params=[10, 65])
def page(request, tmp_path_factory, backbone):
    root, random = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    for name in HOSTILE + [f"class number {number}" for number in range(request.param - 2)]:
        pattern = random.integers(0, 200, (4, 4, 3))
        for domain, noise in (("source", 10), ("target", 55)):
            (root / domain / name).mkdir(parents=True)
            for number in range(3):
                pixels = (pattern + random.integers(0, noise, pattern.shape)).astype(np.uint8)
                Image.fromarray(pixels).resize((40, 40)).save(root / domain / name / f"<i>={number}.png")
    # One image is in the wrong folder, so that there is a mistake to show.
    (root / "target" / HOSTILE[0] / "<i>=0.png").rename(root / "target" / HOSTILE[1] / "wrong.png")
    settings = QUICK | {"backbone": backbone, "image_size": 32, "source_epochs": 1, "batch_size": 64}
    audoformer.run(root / "source", root / "target", root / "run", **settings)
    return audoformer.report(root / "run", quiet=True)


def test_the_page_is_whole_and_stands_alone(page):
    html = page.read_text()
    changed = json.loads((page.parent / "adapted/summary.json").read_text())["changed_predictions"]
    sections = ["Accuracy by class", "Confusion matrix", "Class shares", "Least certain", "Attention"]
    assert set(headings(html)) >= set(sections) and ("Changed predictions" in html) == bool(changed)
    assert set(re.findall(r'(?:src|href)="(.{5})', html)) == {"data:"}
    assert not re.search("<script|<i>|<b on", html) and "&lt;i&gt;=" in html


@pytest.mark.parametrize("width", [1200, 420])
def test_a_browser_shows_every_picture_and_readable_names_as_text(page, browser, tmp_path, width):
    def of_all(selector, expression):
        return browser.execute_script(
            f"return [...document.querySelectorAll('{selector}')].map(e => {expression})"
        )

    browsers.set_viewport(browser, width, 900)
    browser.get(shutil.copy(page, tmp_path / "alone.html").as_uri())
    widths = of_all("img", "e.naturalWidth")
    assert len(widths) >= 16 and min(widths) > 0
    assert of_all("html, .scrolling", "e.scrollWidth <= e.clientWidth") == [True, True]
    assert min(of_all("body *", "parseFloat(getComputedStyle(e).fontSize)")) >= 12
    assert len(set(of_all("#scale span", "getComputedStyle(e).backgroundColor"))) == 5
    assert of_all("i, [onclick]", "e.outerHTML") == [] and browser.get_log("browser") == []


def test_the_warning_the_decision_and_the_estimate_come_first(unlabelled):
    health = {"accuracy_range": [31.2, 58.9], "warning": "It is often wrong.", "untried": ["No guide."]}
    edit_summary(unlabelled, health | {"verdict": "no sign of harm"}, estimated_accuracy=44.4)
    html = report_of(unlabelled)
    assert text_of(html).startswith(
        "unlabelled It is often wrong. Prefer the adapted model, but do not rely on it: no sign of harm "
        "estimated accuracy on later images 44% 31% to 59%, nine times in ten predictions changed"
    )
    assert html.index("No guide.") < html.index("Label these for proof") and "decision good" not in html


def test_a_run_that_labels_have_proved_leads_with_that_and_asks_for_no_more(run, unlabelled):
    assert "Label these for proof" in report_of(unlabelled)
    fill(unlabelled)
    for html in map(report_of, (run, unlabelled)):
        assert headings(html)[0] == "Use the adapted model: by your labels it is better"
        assert "Label these" not in html and "<code>review" not in html and "`review`" not in html


def test_a_few_labels_prove_nothing(tmp_path, source_model, photos):
    files = sorted(photos.rglob("*.jpg"))
    rows = [f"{file},{file.parent.name if number % 60 == 0 else ''}" for number, file in enumerate(files)]
    (tmp_path / "list.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    summary = audoformer.adapt(source_model, tmp_path / "list.csv", tmp_path / "run", **ONE_PASS)
    assert summary.accuracy_after > summary.accuracy_before
    assert "Label these for proof" in headings(report_of(tmp_path / "run"))


def test_a_run_that_changed_nothing_is_no_good_news(tmp_path, source_model, source_images):
    assert audoformer.adapt(source_model, source_images, tmp_path, **ONE_PASS).changed_predictions == 0
    html = report_of(tmp_path)
    assert headings(html)[0] == "Nothing gained: this run changed no prediction"
    assert not re.search("decision good|Use the adapted|calibrated|Changed predictions|→", html)


def test_a_run_with_labels_has_one_count_of_changed_predictions(run, unlabelled, source_model, photos):
    fill(run)
    data = run / "predictions.csv"
    settings = ONE_PASS | {"labels": run / "review.csv", "label_column": "none", "overwrite": True}
    changed = audoformer.adapt(source_model, data, unlabelled, **settings).changed_predictions
    fill(unlabelled)
    assert audoformer.check(unlabelled).changed == changed
    text = text_of(report_of(unlabelled))
    assert f"predictions changed {changed} of 180" in text and not re.search(r"\d changed", text)


def test_checking_imports_no_model_library_and_no_plotting_one(run):
    script = "import sys, audoformer.reports.page; audoformer.check(sys.argv[1]); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script, run], text=True).split()
    assert not {"timm", "transformers", "matplotlib", "sklearn"} & set(imported)


def test_a_curve_needs_three_points(tmp_path, source_model):
    run = shutil.copytree(source_model, tmp_path / "source")
    for points, curves in ((2, 0), (3, 1)):
        lines = [
            json.dumps({"event": "step", "step": step, "loss": 1 / step}) for step in range(1, points + 1)
        ]
        (run / "metrics.jsonl").write_text("\n".join(lines))
        assert report_of(run).count("<polyline") == curves


def test_a_source_runs_report_names_no_image(tmp_path, source_model, source_images):
    run = shutil.copytree(source_model, tmp_path / "source")
    edit_summary(run, warnings=[f"{source_images}/JANE_DOE.png is a stack of pages."])  # as format 3 stored
    html = report_of(run)
    assert headings(html) == ["Training"] and "summary.json has 1 warning" in html
    assert "JANE_DOE" not in html and str(source_images) not in html


def test_a_run_whose_images_are_gone(tmp_path, source_model, target_images):
    photos = shutil.copytree(target_images / "mug", tmp_path / "photos")
    audoformer.adapt(source_model, photos, tmp_path / "run", method="im", **QUICK)
    shutil.rmtree(photos)
    html = report_of(tmp_path / "run")
    assert {"Class shares", "Least certain"} <= set(headings(html)) and "no picture" in html
