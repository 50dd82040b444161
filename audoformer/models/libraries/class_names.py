"""Decide what the rows of a classifier's head are called."""

import itertools
import re
from collections import Counter

from timm.data import infer_imagenet_subset

from audoformer.data.classes import are_nameless
from audoformer.data.entries import class_key
from audoformer.errors import InputError, some_of
from audoformer.models.libraries.classifier import Classifier

MERGES_NAMES = "rows_of_one_name_are_one_class"
"""The key in an exported config that tells us, when we read it back, that --classes merged some rows."""
# A short list under one of these keys may be about something other than the head's rows.
_VAGUE_KEYS = ("labels", "categories")
# These are the libraries' own keys, which scripts copy along even after they have replaced the head.
_LIBRARY_KEYS = ("label_names", "id2label", "label2id")


def merging_mark(names: list[str]) -> dict[str, bool]:
    """What an export adds to its config for a head with these rows."""
    return {MERGES_NAMES: True} if len(set(names)) < len(names) else {}


def names_fit(names: list[str], outputs: int) -> bool:
    """Whether the names in a library's config belong to a head with this many outputs.

    Too few names usually mean that the head was replaced and the config was not. But a head of ImageNet's
    size is no replacement: it was fine-tuned on fewer classes, with its other rows left in.
    """
    if len(names) == outputs:
        return True
    has_imagenet_size = infer_imagenet_subset({"num_classes": outputs}) is not None
    return has_imagenet_size and 1 < len(names) < outputs and not are_nameless(names)


def row_names(classifier: Classifier, outputs: int, user_names_rows: bool) -> list[str]:
    """The class of each row of a head. A single logit gets two names.

    There are fewer names than `outputs` if the model was trained on only its first rows. If the saved names
    contradict each other and `user_names_rows` with --classes, the rows are called by their numbers.
    """
    names = _saved_names(classifier, outputs, user_names_rows)
    library_names = classifier.names if names_fit(classifier.names, outputs) else []
    # ImageNet's folders are called by WordNet ids, and the library has the words for them.
    if not names or (len(names) == len(library_names) and re.fullmatch(r"n\d{8}", names[0])):
        names = library_names
    if not names:
        names = [str(row) for row in range(outputs)]
    if len(names) == 1:
        names = ["0", "1"] if are_nameless(names) else [f"not {names[0]}", names[0]]
    if classifier.merges_names:
        return names
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({row})" for row, name in enumerate(names)]


def _saved_names(classifier: Classifier, outputs: int, user_names_rows: bool) -> list[str]:
    """The names that the training script saved for the head, or an empty list."""
    saved = [(key, names) for key, names in classifier.saved_names if names[0] != "LABEL_0"]
    candidates = [(key, names) for key, names in saved if len(names) == max(outputs, 2)]
    if not candidates:
        candidates = [(key, names) for key, names in saved if _names_first_rows(key, names, outputs)]
    if not candidates:
        return []
    for (key, names), (other_key, other_names) in itertools.combinations(candidates, 2):
        if not _contradict(names, other_names):
            continue
        if user_names_rows:
            return [str(row) for row in range(max(len(names), len(other_names)))]
        raise InputError(
            f"its `{key}` ({some_of(names, 4)}) and its `{other_key}` ({some_of(other_names, 4)}) disagree. "
            "Give --classes a file with every name in the head's order."
        )
    return candidates[0][1]


def _names_first_rows(key: str, names: list[str], outputs: int) -> bool:
    """Whether a list is short because the head's other rows are left over from pretraining."""
    if key in _LIBRARY_KEYS:
        return names_fit(names, outputs)
    # A single spare row may be a background class, at either end.
    return key not in _VAGUE_KEYS and len(names) < outputs - 1


def _contradict(names: list[str], other_names: list[str]) -> bool:
    """Whether two lists cannot both be right. One may have ids where the other has words."""
    if len(names) != len(other_names):
        return True
    rows = {class_key(name): row for row, name in enumerate(names)}
    other_rows = {class_key(name): row for row, name in enumerate(other_names)}
    shared = rows.keys() & other_rows.keys()
    if shared:
        return any(rows[name] != other_rows[name] for name in shared)
    return not (_are_ids(names) or _are_ids(other_names))


def _are_ids(names: list[str]) -> bool:
    return all(re.search(r"\d", name) for name in names)
