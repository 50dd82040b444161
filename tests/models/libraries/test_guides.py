import shutil

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers

import audoformer
from audoformer import InputError
from audoformer.models.libraries.guides import open_guide
from audoformer.runs.opening import open_model
from tests.support import CLASSES


@torch.no_grad()
@pytest.mark.parametrize("prompt", [None, "A Photo of a {}."])
def test_siglip_2_is_prompted_in_lower_case_and_without_a_mask(tmp_path, prompt):
    """Its files say `siglip`, and its tokeniser tells capitals apart."""
    words = ["<pad>", "?", "a", "photo", "of", ".", "alarm", "clock", "tv"]
    cased = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "?")
    )
    cased.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=cased, pad_token="<pad>").save_pretrained(tmp_path)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SiglipConfig(
        text_config=shape | {"vocab_size": len(words), "max_position_embeddings": 8},
        vision_config=shape | {"image_size": 32},
    )
    (model := transformers.SiglipModel(config).eval()).save_pretrained(tmp_path)
    tokens = torch.tensor([[2, 3, 4, 2, 6, 7, 5, 0], [2, 3, 4, 2, 8, 5, 0, 0]])
    expected = model.logit_scale.exp() * F.normalize(model.text_model(tokens).pooler_output)
    torch.testing.assert_close(open_guide(str(tmp_path), ["Alarm_Clock", "TV"], prompt).texts, expected)


@pytest.mark.parametrize("classes", [["0", "1", "2"], ["LABEL_0", "LABEL_1"]])
def test_a_head_without_names_gets_a_plain_encoder(towers, classes):
    guide = open_guide(str(towers), classes, None)
    assert guide.prompts == []
    embeddings = guide.encoder.backbone.embed(torch.zeros(1, 3, 24, 24))
    assert list(guide.evidence(embeddings)) == ["guide_embeddings"]


def test_the_prompts_of_an_earlier_run_are_asked_again(towers):
    earlier = open_guide(str(towers), CLASSES, "a sketch of {}")
    later = open_guide(str(towers), ["0", "1", "2"], None, prompts=earlier.prompts)
    assert torch.equal(later.texts, earlier.texts)


def test_a_guide_that_cannot_read_the_names_is_refused(tmp_path, towers):
    bare = shutil.copytree(towers, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(InputError, match=r"Cannot load the guide .*no tokeniser"):
        open_guide(str(bare), CLASSES, None)
    with pytest.raises(InputError, match="every class's name as the same text"):
        open_guide(str(towers), ["unheard", "unknown"], None)


@pytest.mark.parametrize(
    ("file", "message"),
    [("open_clip_config.json", "OpenCLIP .*`transformers`' format"), ("saved_model.pb", "TensorFlow")],
)
def test_a_folder_in_another_format_is_named(tmp_path, file, message):
    (tmp_path / file).write_text("{}")
    with pytest.raises(InputError, match=message):
        open_guide(str(tmp_path), CLASSES, None)
    with pytest.raises(InputError, match=message):
        audoformer.load(tmp_path)


@pytest.mark.gpu
def test_the_text_tower_runs_on_the_given_device(tmp_path, towers, card):
    (tmp_path / "names.txt").write_text("\n".join(CLASSES))
    chosen = {"classes": str(tmp_path / "names.txt")}
    on_cpu = open_guide(str(towers), CLASSES, None).texts
    devices = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.LayerNorm):
            devices.add(output.device.type)

    with torch.nn.modules.module.register_module_forward_hook(note):
        guide = open_guide(str(towers), CLASSES, None, card)
    assert devices == {"cuda"}
    devices.clear()
    with torch.nn.modules.module.register_module_forward_hook(note):
        model, _ = open_model(towers, chosen, device=card)
    assert "cuda" in devices
    for texts in (guide.texts, model.classifier.weight.detach()):
        torch.testing.assert_close(texts, on_cpu, atol=1e-2, rtol=0)
    assert {weight.device.type for part in (guide.encoder, model) for weight in part.parameters()} == {"cpu"}
