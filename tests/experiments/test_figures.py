import pytest
import torch
from PIL import Image

import audoformer
from audoformer.experiments.figures import figure
from audoformer.reports import saliency


def test_attention_maps_are_timms_own_attention(source_model):
    model, images, seen = audoformer.load(source_model), torch.randn(2, 3, 32, 32), []
    for block in model.backbone.vit.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, out: seen.append(out.mean(dim=1)[:, 0, 1:]))
    maps = torch.from_numpy(saliency.attention_maps(model, images)).flatten(2)
    torch.testing.assert_close(maps[:3], torch.stack(seen))
    torch.testing.assert_close(maps[3], (0.99 * seen[1] + seen[2]) / 1.99)


def test_grad_cam_is_the_last_blocks_input_weighted_by_its_mean_gradient(source_model, target_images):
    pytest.importorskip("pytorch_grad_cam")
    model, seen = audoformer.load(source_model), []
    images = torch.stack(
        [model.preprocess(Image.open(path)) for path in sorted(target_images.rglob("*_0.jpg"))]
    )
    maps = torch.from_numpy(saliency.grad_cam(model, images))
    model.backbone.vit.blocks[-1].norm1.register_forward_hook(lambda _, __, out: seen.append(out))
    (gradient,) = torch.autograd.grad(model(images).amax(dim=1).sum(), seen)
    heat = (seen[0][:, 1:] * gradient[:, 1:].mean(dim=1, keepdim=True)).sum(dim=2).relu().view(-1, 1, 4, 4)
    heat = torch.nn.functional.interpolate(heat, size=32, mode="bilinear")[:, 0]
    assert heat.max() > 0
    for ours, expected in zip(maps, heat, strict=True):
        assert (
            not expected.any()
            or torch.corrcoef(torch.stack([ours.flatten(), expected.flatten()]))[0, 1] > 0.999
        )


@pytest.mark.parametrize(
    ("kind", "aspect"), [("grad-cam", 3 * 1.7 / 7.9), ("attention", 5 * 1.7 / 6), ("tsne", 8.4 / 4.6)]
)
def test_each_figure_has_a_panel_for_each_model(
    tmp_path, source_model, source_images, target_images, kind, aspect
):
    if kind == "grad-cam":
        pytest.importorskip("pytorch_grad_cam")
    (tmp_path / "$x^$").symlink_to(source_model)  # not valid mathtext
    models = [tmp_path / "$x^$"] + [source_model] * (kind != "attention")
    figure(
        kind,
        models,
        target_images,
        tmp_path / "f.png",
        source=source_images if kind == "tsne" else None,
        quiet=True,
    )
    picture = Image.open(tmp_path / "f.png")
    assert picture.width / picture.height == pytest.approx(aspect, rel=0.01)
