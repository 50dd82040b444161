"""An image encoder: a backbone, and the preprocessing that it expects."""

from torch import nn

from audoformer.data.preprocessing import Preprocessing
from audoformer.models.backbone import Backbone


class Encoder(nn.Module):
    """All that is needed to turn pictures into embeddings. `AudoFormer` adds a head to it."""

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.backbone = backbone
        self.preprocessing = preprocessing
        self.warnings: list[str] = []
        """What had to be assumed in opening the model."""
