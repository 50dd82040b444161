"""What the training loop trains towards: the source stage, and the adaptation methods."""

from audoformer.methods.audoformer import AudoFormerMethod
from audoformer.methods.base import Adaptation

ADAPTATIONS: dict[str, type[Adaptation]] = {"audoformer": AudoFormerMethod}
