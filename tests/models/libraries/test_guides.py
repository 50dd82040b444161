import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers

from audoformer.models.libraries.guides import open_guide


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
