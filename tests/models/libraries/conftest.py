import numpy as np
import pytest
import torch
from PIL import Image


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for number, size in enumerate([(90, 61), (47, 80), (64, 64), (21, 30), (75, 60)]):
        pixels = random.integers(0, 256, (6, 6, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize(size).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def images(pictures):
    return [Image.open(file) for file in sorted(pictures.iterdir())]


@pytest.fixture(scope="session", params=["CLIP", "Siglip"])
def towers(request, tmp_path_factory):
    """The folder of a tiny vision-language model."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    folder, kind = tmp_path_factory.mktemp("towers"), request.param
    words = ["<pad>", "<unk>", "a", "photo", "of", "back", "pack", "bike", "mug", "sketch", ".", "<end>"]
    tokeniser = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    tokeniser.pre_tokenizer = pre_tokenizers.Whitespace()
    tokeniser.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 11)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokeniser, pad_token="<pad>").save_pretrained(
        folder
    )
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = shape | {"vocab_size": 12, "max_position_embeddings": 12, "bos_token_id": 1, "eos_token_id": 11}
    vision = shape | {"image_size": 24, "patch_size": 8}
    torch.manual_seed(0)
    if kind == "CLIP":
        config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=12)
        model, size = transformers.CLIPModel(config), {"size": 24, "crop_size": 24}
    else:
        model = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=vision))
        model.logit_scale.data.fill_(3), model.logit_bias.data.fill_(-5)
        size = {"size": {"height": 24, "width": 24}}
    model.save_pretrained(folder)
    getattr(transformers, f"{kind}ImageProcessor")(**size).save_pretrained(folder)
    return folder
