"""Turn class names into the texts that a vision-language model is asked."""

import functools
import re
from collections import Counter
from collections.abc import Sequence

from timm.data import ImageNetInfo

from audoformer.errors import InputError, some_of
from audoformer.settings import PROMPT

# A name that says nothing about its class: `7`, `LABEL_7`, `class 7` or `c7`.
_ID = re.compile(r"(label|class|category|cls|id|[a-z])?[\s_-]*\d+", re.IGNORECASE)
# `n01440764`, alone or before a name, as in `n02085620-Chihuahua`.
_WORDNET_ID = re.compile(r"(?P<id>n\d{8})([\s_-]+(?P<name>.+))?")
# A number that only orders the folders, as in `001.Black_footed_Albatross`.
_NUMBERED = re.compile(r"(?P<number>\d+)(\.\s*|_|\s*-\s*)(?P<name>[^\W\d].*)")
# What `row_names` appends to two rows of one name, as in `crane (517)`.
_ROW_NUMBER = re.compile(r" \(\d+\)$")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")


def class_prompts(names: Sequence[str], template: str | None) -> list[str]:
    """A text for each class, or an empty list if the classes have no names that a text model could read.

    `template` is the user's --prompt. With one, numbers count as names, as in "the digit {}".
    """
    words = _in_words(names)
    if template is None:
        ids = sum(_ID.fullmatch(text) is not None for text in words)
        if 2 * ids > len(words):
            return []
    elif all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        raise InputError("the classes have no names, so --prompt has no effect. Name them with --classes.")
    return [(template or PROMPT).replace("{}", text) for text in words]


def describe_prompts(prompts: Sequence[str]) -> str:
    """The first few prompts, as the end of a sentence."""
    return some_of([repr(prompt) for prompt in prompts], 3) + "."


def _in_words(names: Sequence[str]) -> list[str]:
    """Each class gets its short form, unless another class has the same one."""
    forms = [_short_and_full_form(name) for name in _without_numbering(names)]
    counts = Counter(short.casefold() for short, _ in forms)
    return [short if counts[short.casefold()] == 1 else full for short, full in forms]


def _without_numbering(names: Sequence[str]) -> Sequence[str]:
    """Numbers that start from 0 or `01` are an order. Others, as in `30_zone`, are part of the name."""
    matches = [match for match in map(_NUMBERED.fullmatch, names) if match]
    if len(matches) < len(names) or not any(match["number"].startswith("0") for match in matches):
        return names
    bare = [match["name"] for match in matches]
    return bare if len(set(bare)) == len(bare) else names


def _short_and_full_form(name: str) -> tuple[str, str]:
    """Only ImageNet's names are cut at a comma: there it separates synonyms, unlike in `glass, brown`."""
    name = _ROW_NUMBER.sub("", name)
    if match := _WORDNET_ID.fullmatch(name):
        if match["name"]:
            name = match["name"]
        elif name in _wordnet_descriptions():
            description = _wordnet_descriptions()[name]
            return re.split(", |: ", description)[0], description
    full = " ".join(_CAMEL_CASE_BOUNDARY.sub(" ", name).replace("_", " ").split())
    if ", " in name and name in _imagenet_synonym_lists():
        return full.partition(", ")[0], full
    return full, full


@functools.cache
def _wordnet_descriptions() -> dict[str, str]:
    """Maps each of ImageNet's ids to `synonym, synonym: definition`."""
    descriptions: dict[str, str] = {}
    for subset in ("imagenet-1k", "imagenet-21k"):
        imagenet = ImageNetInfo(subset)
        for wordnet_id in imagenet.label_names():
            descriptions[wordnet_id] = imagenet.label_name_to_description(wordnet_id, detailed=True)
    return descriptions


@functools.cache
def _imagenet_synonym_lists() -> set[str]:
    return {description.partition(": ")[0] for description in _wordnet_descriptions().values()}
