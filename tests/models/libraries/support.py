"""Each library's own reading of a model, to compare ours with."""

from unittest import mock

import torch
from timm.data import create_transform, resolve_model_data_config

import audoformer
from audoformer.core.judge import Forecast, Judge


def approving_judge():
    """The real one may hand a random model back unchanged, and then its export would show nothing."""
    return mock.patch.object(Judge, "forecast", return_value=Forecast(risk=0.0, gain=10.0))


def shaken(module, by=0.1):
    for weight in module.parameters():
        weight.data += by * torch.randn_like(weight)
    return module.eval()


@torch.no_grad()
def by_transformers(folder, images):
    import transformers

    model, problems = transformers.AutoModelForImageClassification.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(problems.values())
    pixels = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")(
        images, return_tensors="pt"
    )
    return model(**pixels).logits, model.config.id2label


@torch.no_grad()
def by_timm(module, images, size=32):
    config = resolve_model_data_config(module) | ({"input_size": (3, size, size)} if size else {})
    return module.eval()(torch.stack([create_transform(**config)(image) for image in images]))


@torch.no_grad()
def by_us(model, images, **settings):
    model = audoformer.load(model, **settings)
    return model(torch.stack([model.preprocess(image) for image in images]))


@torch.no_grad()
def on_our_pixels(module, model, images, **settings):
    """For a module that has no preprocessing of its own."""
    preprocess = audoformer.load(model, **settings).preprocess
    output = module.eval()(torch.stack([preprocess(image) for image in images]))
    return getattr(output, "logits", output)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
