"""Every weight of a PEFT adapter counts, or the adapter is refused."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import audoformer
from audoformer import InputError
from tests.models.libraries import test_vits
from tests.models.libraries.support import assert_close, by_transformers, by_us, on_our_pixels
from tests.models.libraries.test_any_classifier import save_transformers


@pytest.mark.parametrize("form", ["live", "injected", "adapter's folder", "beside its base"])
def test_a_lora_adapter_counts(tmp_path, images, form):
    base = save_transformers(tmp_path / "base", "swin")
    module = transformers.AutoModelForImageClassification.from_pretrained(base)
    targets = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)][:2]
    config = peft.LoraConfig(target_modules=targets, modules_to_save=["classifier"], init_lora_weights=False)
    tuned = (
        module.add_adapter(config) or module if form == "injected" else peft.get_peft_model(module, config)
    )
    for weight in tuned.parameters():
        weight.data += 0.3 * torch.randn_like(weight) * weight.requires_grad
    expected = on_our_pixels(tuned, base, images)
    assert not torch.allclose(expected, by_us(base, images), atol=0.01)
    model = {"adapter's folder": tmp_path / "adapter", "beside its base": base}.get(form, tuned)
    if model is not tuned:
        tuned.save_pretrained(model)
    assert_close(by_us(model, images), expected)
    audoformer.export(model, tmp_path / "merged")
    assert_close(by_transformers(tmp_path / "merged", images)[0], expected)


def write_former_adapter(folder, base, targets):
    """As PEFT saved it when the layers had the names that the base's file has. Returns the merged weights."""
    state, saved = load_file(base / "model.safetensors"), {}
    for layer in [key.removesuffix(".weight") for key in state if key.endswith(".weight")]:
        if layer.endswith(tuple(targets)):
            rank, alpha = (4, 2) if layer.endswith("value") else (2, 6)
            outputs, inputs = state[f"{layer}.weight"].shape
            down, up = 0.2 * torch.randn(rank, inputs), 0.2 * torch.randn(outputs, rank)
            saved |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
            state[f"{layer}.weight"] = state[f"{layer}.weight"] + alpha / rank * up @ down
    head = {key: torch.randn_like(value) for key, value in state.items() if key.startswith("classifier.")}
    folder.mkdir(exist_ok=True)
    prefixed = {f"base_model.model.{key}": value for key, value in (saved | head).items()}
    save_file(prefixed, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "lora_alpha": 6}
    config |= {"rank_pattern": {"value": 4}, "alpha_pattern": {"value": 2}}
    config |= {"target_modules": targets, "modules_to_save": ["classifier"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return state | head


@pytest.mark.parametrize(
    ("family", "targets", "place"),
    [
        ("vit", ["query", "value"], "adapter"),
        ("vit", ["query", "value", "dense"], "base"),
        ("dinov2", ["key", "value", "dense"], "adapter"),
        ("swin", ["query", "value", "reduction"], "adapter"),
    ],
)
def test_an_adapter_with_the_layers_former_names_loads_whole(tmp_path, images, family, targets, place):
    save = save_transformers if family == "swin" else test_vits.save_transformers
    base, merged = (save(tmp_path / name, family) for name in ("base", "merged"))
    weights = write_former_adapter(tmp_path / place, base, targets)
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    assert_close(by_us(tmp_path / place, images), by_transformers(merged, images)[0])


@pytest.mark.parametrize("fault", ["a layer that the base lacks", "half of a pair"])
def test_an_adapter_that_fits_in_part_is_refused(tmp_path, fault):
    base = test_vits.save_transformers(tmp_path / "base", "vit")
    write_former_adapter(tmp_path / "adapter", base, ["query", "value"])
    saved = load_file(file := tmp_path / "adapter/adapter_model.safetensors")
    key = next(key for key in saved if ".layer.0." in key and "lora_B" in key)
    if fault == "half of a pair":
        del saved[key]
    else:
        saved[key.replace(".layer.0.", ".layer.7.")] = saved[key].clone()
    save_file({key: value.clone() for key, value in saved.items()}, file)
    with pytest.raises(InputError, match=r"does not fit its base model, at \S*lora_B"):
        audoformer.load(tmp_path / "adapter")
