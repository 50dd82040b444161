"""Everything that torchvision, timm and `transformers` offer, against the library's own pixels and logits.

By default a seeded sample of the small models runs. `EVERY_MODEL=inf` runs them all, and `EVERY_MODEL=30`
those with up to 30 million weights. timm has too many, so it gives a small model of each family.
"""

import functools
import os
import random
import re

import pytest
import timm
import torch
import torchvision
import transformers
from timm.data import create_transform, resolve_model_data_config
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

import audoformer
from audoformer import InputError
from audoformer.models.libraries.original_form import original_state_dict
from audoformer.runs.storage import load_model, model_files

pytestmark = pytest.mark.filterwarnings("ignore")

MILLIONS = float(os.environ.get("EVERY_MODEL", 0))
SAMPLED, SAMPLED_MILLIONS, SEED = 3, 6, 0
OUTPUTS = 5
SIZE_WORDS = "test zepto atto femto pico nano xxs micro tiny mini xs _t[0-9_]*$ [a-z]0 small _s[0-9_]*$ base"
CLASSIFIERS = {
    name: kind
    for kind, names in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.items()
    for name in ([names] if isinstance(names, str) else names)
}
REFUSED = {"imagegpt": "pixels of one size", "siglip2": "pixels of one size", "shieldgemma2": "no classes"}
# `transformers` has no processor of their own for these.
PROCESSORS = {"dinov2_with_registers": "Bit", "hgnet_v2": "ConvNext", "pp_lcnet": "ConvNext"}


def offered(library):
    if library == "torchvision":
        return torchvision.models.list_models(torchvision.models)
    if library == "transformers":
        return list(CLASSIFIERS)

    def size(name):
        words = SIZE_WORDS.split()
        return next((at for at, word in enumerate(words) if re.search(word, name)), len(words)), len(name)

    return [min(timm.list_models(module=family), key=size) for family in timm.list_modules()]


def small_config(name):
    """The default one with few layers. Widths stay, since each family has its own rules for them."""
    kind = CLASSIFIERS[name]
    narrow = {"num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 64}
    towers = {"vision_config": narrow, "text_config": narrow | {"num_attention_heads": 2, "vocab_size": 8}}
    usual = vars(transformers.AutoConfig.for_model(kind))
    options = {
        "timm_wrapper": {"architecture": "test_resnet", "pretrained_cfg": timm_config("test_resnet")},
        "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
        "perceiver": {"d_latents": 64, "num_self_attends_per_block": 1, "image_size": 224, "num_latents": 8}
        | {"d_model": 512 if "Learned" in name else 261 if "Fourier" in name else 322}
        | {"num_cross_attention_heads": 1},
        "imagegpt": {"n_layer": 1},
        "hiera": {"embed_dim": 16},
        "textnet": {},
    }.get(kind)
    if options is None and "depths" in usual:
        options = {"depths": [min(depth, 2) for depth in usual["depths"]]}
    elif options is None:
        options = towers if "vision_config" in usual else narrow if "hidden_size" in usual else {}
    return transformers.AutoConfig.for_model(kind, **options, num_labels=OUTPUTS)


def timm_config(name):
    return timm.models.get_pretrained_cfg(name).to_dict()


def built(library, name):
    if library == "timm":
        return timm.create_model(name, num_classes=OUTPUTS)
    if library == "transformers":
        return getattr(transformers, name)(small_config(name))
    published = {"transform_input": True, "init_weights": False} if re.match("google|incep", name) else {}
    return torchvision.models.get_model(name, num_classes=OUTPUTS, **published)


def millions(library, name):
    if library == "torchvision":
        return torchvision.models.get_model_weights(name).DEFAULT.meta["num_params"] / 1e6
    with torch.device("meta"):
        return sum(weight.numel() for weight in built(library, name).parameters()) / 1e6


@functools.cache
def sample(library):
    names = [name for name in offered(library) if CLASSIFIERS.get(name) not in (*REFUSED, "dinat")]
    random.Random(SEED).shuffle(names)
    small = (name for name in names if millions(library, name) <= SAMPLED_MILLIONS)
    return [next(small) for _ in range(SAMPLED)]


def cases(library):
    return pytest.mark.parametrize("case", offered(library) if MILLIONS else range(SAMPLED))


def chosen(library, case):
    torch.manual_seed(0)
    if not MILLIONS:
        return sample(library)[case]
    if (size := millions(library, case)) > MILLIONS:
        pytest.skip(f"{size:.0f} million weights")
    return case


@torch.no_grad()
def awakened(module, pixels):
    """Fresh weights often hide the picture: layers start at zero, and BatchNorm's statistics fit nothing."""
    for weight in module.parameters():
        if weight.abs().max() < 1e-3:
            weight += 0.05 * torch.randn_like(weight)
    norms = [layer for layer in module.eval().modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]

    def fit(layer, given):
        layer.running_var.fill_(given[0].square().mean())
        if layer.affine:
            layer.weight.uniform_(0.8, 1.2)

    hooks = [layer.register_forward_pre_hook(fit) for layer in norms]
    if hooks:
        module(pixels)
    for hook in hooks:
        hook.remove()
    return module


@torch.no_grad()
def assert_same(model, images, pixels, logits):
    assert (logits[0] - logits[1]).abs().max() > 2e-4 * logits.abs().max(), "the logits ignore the picture"
    ours = torch.stack([model.preprocess(image) for image in images])
    torch.testing.assert_close(ours, pixels, rtol=1e-4, atol=1e-4)
    assert_same_logits(model(ours), logits)


def assert_goes_back(model, module, pixels, logits):
    for weight in module.parameters():
        weight.zero_()
    module.load_state_dict(original_state_dict(model))
    assert_same_logits(module(pixels), logits)


def assert_same_logits(actual, logits):
    torch.testing.assert_close(actual, logits, rtol=0, atol=1e-4 * float(logits.abs().max()))


def stored_and_opened(model, folder):
    folder.mkdir()
    for name, content in model_files(model, {}).items():
        (folder / name).write_bytes(content)
    return load_model(folder)[0]


@cases("torchvision")
@torch.no_grad()
def test_torchvision(case, images, tmp_path):
    name, images = chosen("torchvision", case), images[:2]
    transform = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    pixels = torch.stack(list(map(transform, images)))
    module = built("torchvision", name)
    if getattr(module, "image_size", pixels.shape[-1]) != pixels.shape[-1]:
        module = torchvision.models.get_model(name, num_classes=OUTPUTS, image_size=pixels.shape[-1])
    logits = awakened(module, pixels)(pixels)
    model = audoformer.load(module.state_dict(), backbone=f"torchvision/{name}")
    model = stored_and_opened(model, tmp_path / "run")
    assert_same(model, images, pixels, logits)
    assert_goes_back(model, module, pixels, logits)
    live = audoformer.load(module)
    assert_same_logits(live(pixels), logits)


@cases("timm")
@torch.no_grad()
def test_timm(case, images, tmp_path):
    name, images = chosen("timm", case), images[:2]
    module = built("timm", name)
    pixels = torch.stack(list(map(create_transform(**resolve_model_data_config(module)), images)))
    logits = awakened(module, pixels)(pixels)
    timm.models._hub.save_for_hf(module, tmp_path / "original", safe_serialization=False)
    model = stored_and_opened(audoformer.load(tmp_path / "original"), tmp_path / "run")
    assert_same(model, images, pixels, logits)
    assert_goes_back(model, module, pixels, logits)


@cases("transformers")
@torch.no_grad()
def test_transformers(case, images, tmp_path):
    if CLASSIFIERS.get(case) == "dinat":
        pytest.importorskip("natten")
    name, images, folder = chosen("transformers", case), images[:2], tmp_path / "original"
    module, kind = built("transformers", name), CLASSIFIERS[name]
    module.config.save_pretrained(folder)
    if kind != "timm_wrapper":
        save_processor(module.config, folder)
    if kind in REFUSED:
        module.save_pretrained(folder)
        with pytest.raises(InputError, match=REFUSED[kind]):
            audoformer.load(folder)
        return
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    logits = awakened(module, pixels)(pixels)[0]
    module.save_pretrained(folder)
    assert_same(stored_and_opened(audoformer.load(folder), tmp_path / "run"), images, pixels, logits)
    audoformer.export(tmp_path / "run", tmp_path / "back")
    back = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "back")
    assert type(back) is type(module)
    assert_same_logits(back(pixels)[0], logits)


def save_processor(config, folder):
    """Its family's, at a size that the default config takes."""
    kind = config.model_type
    if kind in PROCESSORS:
        processor = getattr(transformers, f"{PROCESSORS[kind]}ImageProcessorPil")
    else:
        processor = transformers.models.auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING[type(config)][
            "pil"
        ]
    square = {"height": 224, "width": 224}
    options = {
        "donut-swin": {"size": {"height": 224, "width": 448}},
        "textnet": {"size": {"shortest_edge": 224}, "do_center_crop": True, "crop_size": square},
        "imagegpt": {"clusters": torch.rand(8, 3).tolist()},
    }.get(kind, {})
    if processor.__name__.startswith("ConvNext"):
        options = {"size": {"shortest_edge": 224}}
    processor(**options).save_pretrained(folder)
