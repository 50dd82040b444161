"""A classifier as its own library built it."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from audoformer.data.preprocessing import Preprocessing
from audoformer.models.architecture import Architecture
from audoformer.models.libraries.state_dicts import Matched

MERGES_NAMES = "rows_of_one_name_are_one_class"


def merging_mark(names: list[str]) -> dict[str, bool]:
    """For an export's config. Elsewhere, two rows of one name are two classes, as ImageNet's cranes are."""
    return {MERGES_NAMES: True} if len(set(names)) < len(names) else {}


@dataclass(frozen=True)
class Classifier:
    module: nn.Module
    """Our own copy: in eval mode, in fp32, on the CPU."""
    architecture: Architecture
    preprocessing: Preprocessing
    names: list[str] = field(default_factory=list)
    """Of its outputs, if it has any for them."""
    origin: dict[str, Any] = field(default_factory=dict)
    """What else it takes to save it back."""
    matched: Matched | None = None
    """How its weights were read, if they came as a state dict."""
    has_head: bool = True
    """False where its files had none, and the library has drawn one at random."""
    guessed_pixels: bool = False
    """Whether nothing stated its preprocessing."""
    warnings: list[str] = field(default_factory=list)
    merges_names: bool = False
    crop_pct: float | None = None
    """timm's, from which it works out the resize for any size."""
    stated_names: list[list[str]] = field(default_factory=list)
    """What its trainer kept beside it. The first that has a name for each class wins over `names`."""

    def names_for(self, outputs: int) -> list[str]:
        # A plain module's names are a guess, made before its logits were found.
        own = self.names if len(self.names) == outputs or self.architecture.library != "traced" else []
        for names in self.stated_names:
            # ImageNet's folders have WordNet's ids, for which `names` has the words.
            if len(names) == max(outputs, 2) and not (own and re.fullmatch(r"n\d{8}", names[0])):
                return names
        return own

    def preprocessing_at(self, image_size: int | None) -> Preprocessing:
        how = self.preprocessing.at_size(image_size or self.preprocessing.image_size)
        if self.crop_pct is None or how.library:
            return how
        return replace(how, resize_to=max(math.floor(how.image_size / self.crop_pct), how.image_size))
