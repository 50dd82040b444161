"""The page of `review`, in a real browser."""

import shutil
from urllib.parse import urlsplit

import pytest
import timm
import torch

import audoformer
from audoformer.reports.labelling import digit_keys
from tests import browser as browsers
from tests.browser import set_viewport
from tests.jobs import test_review
from tests.jobs.test_review import ONE_PASS
from tests.jobs.test_review_page import HOSTILE, labels, rename_classes, serving
from tests.support import CLASSES, TINY

webdriver = pytest.importorskip("selenium.webdriver")
ActionChains, Keys = webdriver.ActionChains, webdriver.Keys
WebDriverWait = pytest.importorskip("selenium.webdriver.support.wait").WebDriverWait
browser, photos, finished, run = browsers.browser, test_review.photos, test_review.finished, test_review.run


@pytest.fixture(scope="module")
def finished_with_many_classes(tmp_path_factory, photos):
    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", **TINY)
    out = tmp_path_factory.mktemp("thousand")
    audoformer.adapt(model, photos / "mug", out, **ONE_PASS)
    return out


@pytest.fixture
def large_run(tmp_path, finished_with_many_classes):
    """It has 1,000 classes."""
    return shutil.copytree(finished_with_many_classes, tmp_path / "<b>run")


class Page:
    def __init__(self, browser, url, size=(1200, 800)):
        self.browser = browser
        set_viewport(browser, *size)
        browser.get(url)
        self.press()

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()
        WebDriverWait(self.browser, 30, 0.05).until(lambda _: self.value("document.body.ariaBusy") == "false")

    def value(self, expression):
        return self.browser.execute_script(f"return {expression}")

    def text(self, name):
        return self.browser.find_element("id", name).text

    def boxes(self, selector):
        return self.value(f"[...document.querySelectorAll('{selector}')].map(e => e.getBoundingClientRect())")

    def centre(self, selector):
        box = self.boxes(selector)[0]
        return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}

    def choices(self):
        return self.value("[...document.querySelectorAll('#choices button')].map(b => b.title)")


def test_a_whole_sitting_by_keyboard_alone(run, browser):
    with serving(run) as server:
        page = Page(browser, server.url)
        first = page.text("name")
        assert page.choices() == CLASSES and page.value("document.images[0].naturalWidth") == 48
        for key, expected in (
            ("0", ["none"]),
            (Keys.RIGHT, ["none"]),
            (Keys.LEFT, ["none"]),
            (Keys.LEFT, []),
        ):
            page.press(key)
            assert labels(run) == expected and (page.text("name") == first) == (not expected)
        while "Enough" not in page.text("headline"):
            page.press(str(1 + CLASSES.index(page.text("name").rpartition("_")[0])))
        assert page.text("sentence") == str(audoformer.check(run)) and "teach" in page.text("purpose")
        page.press("2")
        page.press(Keys.END)
        assert f"your {audoformer.check(run).labelled + 1} labels" in page.text("advice")
        assert page.text("command").startswith("audoformer-train adapt --model")
        while page.value("document.activeElement.id") != "quit":
            page.press(Keys.TAB)
        page.press(Keys.ENTER)
    assert browser.get_log("browser") == []


def test_a_double_click_or_a_double_key_gives_one_label(run, browser):
    with serving(run) as server:
        page = Page(browser, server.url)
        for count, pause in enumerate((0, 0.1, 0.35), 1):
            name = page.text("name")
            button = browser.find_elements("css selector", "#choices button")[2]
            ActionChains(browser).click(button).pause(pause).perform()
            for kind in ("mousePressed", "mouseReleased"):
                click = {"type": kind, "button": "left", "clickCount": 2}
                browser.execute_cdp_cmd(
                    "Input.dispatchMouseEvent", click | page.centre("#choices :nth-child(3)")
                )
            page.press()
            assert labels(run) == ["mug"] * count and page.text("saved") == f"Saved “mug” for {name}"
        ActionChains(browser).send_keys("2").pause(0.05).send_keys("2").perform()
        page.press()
        assert labels(run) == ["mug"] * 3 + ["bike"]


@pytest.mark.parametrize(
    ("names", "typed", "saved"),
    [
        (["7", "0", "6"], ["6", "0", "1", Keys.DELETE], ["6", "0", "none"]),
        (["grade 2", "grade 1", "grade 0"], ["1", "0"], ["grade 1", "grade 0"]),
        (["10", "1", "21"], ["1", Keys.ENTER, "10", Keys.ENTER, "2", Keys.ENTER], ["1", "10", "21"]),
    ],
    ids=["digits", "grades", "numbers"],
)
def test_a_digit_means_the_class_that_it_names(run, browser, names, typed, saved):
    rename_classes(run, names)
    with serving(run) as server:
        page = Page(browser, server.url)
        for keys in typed:
            page.press(keys)
    assert labels(run) == saved


def test_digits_count_the_choices_only_where_classes_are_not_known_by_numbers():
    assert digit_keys([*CLASSES, "mp3 player"]) == "position" and digit_keys(list("0123456789")) == "name"
    assert digit_keys(["50", "stop", "yield"]) == digit_keys(["a1", "b1"]) == "search"


def test_a_reload_and_a_restart_keep_the_step_the_skips_and_undo(run, browser):
    def place():
        return page.text("name"), page.text("purpose"), page.text("saved")

    with serving(run) as server:
        page = Page(browser, server.url)
        for key in ("1", Keys.END):
            page.press(key)
        skipped = page.text("name")
        for key in (Keys.RIGHT, "3"):
            page.press(key)
        before = place()
        page = Page(browser, server.url)
        assert place() == before and "teach" in page.text("purpose")
    with serving(run, urlsplit(server.url).port):
        page = Page(browser, server.url)
        assert place() == before and labels(run) == ["back_pack", "mug"]
        page.press(Keys.LEFT)
        assert labels(run) == ["back_pack"] and page.text("saved") == f"Skipped {skipped}"
        page.press(Keys.END)
        browser.find_element("id", "unskip").click()
        page.press()
        page.press(Keys.END)
        assert page.text("name") == skipped


def test_a_run_that_changed_nothing_says_so_and_starts_with_teaching(
    tmp_path, source_model, source_images, browser
):
    assert audoformer.adapt(source_model, source_images, tmp_path, **ONE_PASS).changed_predictions == 0
    with serving(tmp_path) as server:
        page = Page(browser, server.url)
        assert "changed nothing" in page.text("headline") and "teach" in page.text("purpose")
        assert "Enough" not in page.text("status")


@pytest.mark.parametrize("size", [(640, 580), (400, 580)], ids=str)
def test_a_narrow_window_shows_the_picture_with_its_choices(large_run, browser, size):
    """A window that is 720 pixels high leaves about 580 for the page."""
    rename_classes(large_run, [f"a rather long name, of kind {at}" for at in range(1000)])
    with serving(large_run) as server:
        page = Page(browser, server.url, size)
        for keys in ([], ["kind"]):
            page.press(*keys)
            boxes = page.boxes("#picture, #choices button, #none, #skip")
            assert boxes[0]["height"] >= 150 and page.value("scrollY") == 0
            assert all(box["right"] <= size[0] and box["bottom"] <= size[1] for box in boxes)


def test_a_search_puts_whole_words_first_and_says_that_there_are_more(large_run, browser):
    names = [f"polecat {at}" for at in range(995)] + [
        "catamaran",
        "tabby, tabby cat",
        "cat",
        "open",
        "quill pen",
    ]
    rename_classes(large_run, names)
    with serving(large_run) as server:
        page = Page(browser, server.url)
        page.press("cat")
        assert page.choices()[:3] == ["cat", "tabby, tabby cat", "catamaran"] and "990 more" in page.text(
            "more"
        )
        page.press(Keys.ESCAPE, "pen")
        assert page.choices() == ["quill pen", "open"] and page.text("more") == ""


def test_a_thousand_classes_are_searched_and_their_names_stay_text(large_run, browser):
    run = large_run
    names = [*HOSTILE, "Crème brûlée", *(f"kind {at}" for at in range(996))]
    rename_classes(run, names)
    with serving(run) as server:
        page, expected = Page(browser, server.url), []
        for keys, name in [
            (["creme b"], names[3]),
            (["kind 99", Keys.DOWN], "kind 990"),
            (["/", "995"], "kind 995"),
            (["onerror"], HOSTILE[0]),
            (["zzz", Keys.ENTER, Keys.ESCAPE, "script"], HOSTILE[2]),
        ]:
            assert len(page.choices()) == 6 and page.choices() == sorted(page.choices(), key=str.casefold)
            page.press(*keys)
            assert name in page.choices() and page.value("document.images.length") == 1
            page.press(Keys.ENTER)
            expected.append(name)
        expected.append(page.choices()[4])
        browser.find_elements("css selector", "#choices button")[4].click()
        page.press()
        assert labels(run) == expected and page.text("run") == browser.title == "Review of <b>run"
    assert browser.get_log("browser") == []
    page.press(Keys.DELETE)
    assert "Not saved" in page.text("problem") and browser.get_log("browser")
