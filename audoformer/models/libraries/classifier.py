"""The record that every library's `load` returns."""

import math
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from audoformer.data.preprocessing import Preprocessing
from audoformer.models.architecture import Architecture
from audoformer.models.origin import Origin


@dataclass
class Classifier:
    """A model as its own library built it, with all that its files say about it."""

    module: nn.Module
    """Our own copy: in eval mode, in fp32, on the CPU."""
    architecture: Architecture
    preprocessing: Preprocessing
    origin: Origin
    has_head: bool = True
    """False if the files had no weights for a head."""
    unused_weights: dict[str, Tensor] = field(default_factory=dict)
    """Tensors that came in its state dict and play no part in a prediction, such as an auxiliary head."""

    names: list[str] = field(default_factory=list)
    """The names that the library gives the head's rows, if it has any."""
    saved_names: list[tuple[str, list[str]]] = field(default_factory=list)
    """The lists of names that a training script saved, each with its key, such as `class_to_idx`."""
    merges_names: bool = False
    """Whether rows of the same name are one class. ImageNet's two cranes, for example, are not."""
    prompts: list[str] = field(default_factory=list)
    """For a vision-language model, the text that each row was made from."""

    crop_pct: float | None = None
    """timm's ratio of the crop to the resized picture."""
    guessed_preprocessing: bool = False
    warnings: list[str] = field(default_factory=list)

    def preprocessing_at(self, image_size: int | None) -> Preprocessing:
        """The preprocessing for another input size, rounded as the model's library would round it."""
        preprocessing = self.preprocessing.at_size(image_size or self.preprocessing.image_size)
        if self.crop_pct is None or preprocessing.library:
            return preprocessing
        size = preprocessing.image_size
        return replace(preprocessing, resize_to=max(math.floor(size / self.crop_pct), size))
