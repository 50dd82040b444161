"""The runs that the release writes, as calls that it and today's code can both make."""

from typing import NamedTuple

import audoformer

QUICK = {"device": "cpu", "precision": "fp32", "batch_size": 8, "quiet": True}
_NEW_MODEL = {"backbone": "./vit", "image_size": 32}


class Case(NamedTuple):
    model: str | None
    """None trains a source model."""
    settings: dict
    stop: tuple[int, int] | None = None
    """The phase and the step of the checkpoint that is kept. An epoch has three steps."""
    exact: bool = True
    """False for the default method, whose labelling may improve."""

    def run(self, out, **extra):
        if self.model is None:
            return audoformer.train_source("labelled", out, **_NEW_MODEL | QUICK | self.settings | extra)
        return audoformer.adapt(self.model, "photos", out, **QUICK | self.settings | extra)


_PAPER = {"preset": "paper", "epochs": 2}
CASES = {
    "source": Case(None, {"epochs": 3}, (0, 4)),
    "source-no-adm": Case(None, {"adm": False, "train_blocks": 1}, (0, 4)),
    "source-gsfda": Case(None, {"method": "gsfda"}, (0, 4)),
    "source-paper": Case(None, _PAPER, (0, 3)),
    "default": Case("runs/source", {}, (0, 4), exact=False),
    "default-no-adm": Case("runs/source-no-adm", {}, (1, 3), exact=False),
    "paper": Case("runs/source-paper", _PAPER, (0, 4)),
    "paper-distilling": Case("./transformers-vit", _PAPER, (0, 2)),
    "im": Case("runs/source", {"method": "im"}, (0, 4)),
    "shot": Case("runs/source", {"method": "shot"}, (0, 4)),
    "shot++": Case("runs/source", {"method": "shot++"}, (0, 4)),
    "gsfda": Case("runs/source-gsfda", {"method": "gsfda"}, (0, 4)),
    "aad": Case("runs/source", {"method": "aad"}, (0, 4)),
    "shot-transformers": Case("./transformers-vit", {"method": "shot", "train_blocks": 1}, (0, 4)),
    "transformers-vit": Case("./transformers-vit", {}, (1, 4), exact=False),
    "transformers-teacher": Case("./transformers-teacher", {"train_blocks": 1}, (0, 2), exact=False),
    "transformers-registers": Case("./transformers-registers", {"train_blocks": 1}, exact=False),
    "timm-distilled": Case("./timm-distilled", {"train_blocks": 1}, (1, 2), exact=False),
}
