"""The words that a text model is asked for each kind of class name."""

import pytest
from timm.data import ImageNetInfo

from audoformer import InputError
from audoformer.models.libraries.prompts import class_prompts, describe_prompts


@pytest.mark.parametrize(
    "words",
    [
        {"n01440764": "tench", "n02102040": "English springer", "n02084071": "dog"},
        {"n02085620-Chihuahua": "Chihuahua", "n01440764 tench, Tinca tinca": "tench"},
        {"tench, Tinca tinca": "tench", "crane (517)": "crane", "back_pack": "back pack"},
        {"glass, clear": "glass, clear", "glass, brown": "glass, brown", "paper, wet": "paper, wet"},
        {"maillot": "maillot", "maillot, tank suit": "maillot, tank suit"},
        {"001.Black_footed_Albatross": "Black footed Albatross", "002.Laysan_Albatross": "Laysan Albatross"},
        {"0_cat": "cat", "1_dog": "dog"},
        {"30_zone": "30 zone", "50_limit": "50 limit"},
        {"0_stars": "0 stars", "2_stars": "2 stars"},
        {"AnnualCrop": "Annual Crop", "iPod": "iPod", "Tomato___Late_blight": "Tomato Late blight"},
        {"A+": "A+", "A-": "A-", "737": "737"},
    ],
    ids=lambda words: next(iter(words)),
)
def test_names_are_asked_in_words(words):
    assert class_prompts(list(words), None) == [f"a photo of a {text}." for text in words.values()]


def test_each_of_imagenets_ids_gets_its_own_prompt():
    prompts = class_prompts(ImageNetInfo().label_names(), "{}")
    assert len({prompt.lower() for prompt in prompts}) == 1000
    assert "bird" in prompts[134] and prompts[134].startswith("crane")


@pytest.mark.parametrize(
    "names",
    [["0", "1"], ["3", "7"], ["LABEL_0", "LABEL_1"], ["class_1", "class_2"], ["c0", "c1", "other"]],
    ids=str,
)
def test_ids_are_not_asked(names):
    assert class_prompts(names, None) == []


def test_a_prompt_asks_about_numbers_but_not_about_placeholders():
    assert class_prompts(["0", "1"], "the digit {}") == ["the digit 0", "the digit 1"]
    with pytest.raises(InputError, match="no names, so --prompt has no effect"):
        class_prompts(["LABEL_0", "LABEL_1"], "a {}")


def test_a_few_prompts_are_shown():
    assert describe_prompts(list("abcde")) == "'a', 'b', 'c' and 2 more."
