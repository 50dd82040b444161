import pytest

from audoformer import InputError
from audoformer.settings import choose, resolve


def test_the_paper_preset_has_the_papers_values_and_no_approximation():
    paper = resolve({"preset": "paper"})
    assert (paper.epochs, paper.batch_size, paper.lr, paper.weight_decay) == (100, 64, 1e-2, 1e-3)
    assert (paper.alpha, paper.beta, paper.temperature) == (0.3, 0.1, 0.07)
    assert (paper.attention_decay, paper.centroid_momentum) == (0.01, 0.99)
    assert (paper.cached_views, paper.live_banks) == (0, False)
    assert (paper.pseudo_labels, paper.class_shares, paper.adm_loss) == ("centroids", "equal", True)
    assert not (paper.refit or paper.source_refit)


def test_flags_win_over_the_file_which_wins_over_the_model_and_the_preset(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_bytes(
        "\ufeffpreset: paper\r\nlr: 1e-3\r\nimage-size: 64\r\nseed: 1\r\nholdout: 0.2\r\n".encode()
    )
    settings = resolve(choose({"seed": 2, "epochs": None}, file, "adapt"), {"image_size": 32, "flip": False})
    assert (settings.seed, settings.lr, settings.image_size) == (2, 0.001, 64)
    assert (settings.flip, settings.epochs) == (False, 100)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("seed: 010\r\nflip: No\r\ncache_dir: 2024-05-01\r\ntrain_blocks: all\r\n", "utf-16"),
        (
            '{\n\t"seed": 10,\n\t"flip": false,\n\t"cache-dir": "2024-05-01",\n\t"train_blocks": null\n}',
            "utf-8",
        ),
        (
            "---\n# mine\nSeed:\t'10'\n--flip: off\ncache dir: 2024-05-01  # here\ntrain_blocks:\nseed: 10",
            "utf-8-sig",
        ),
    ],
)
def test_a_config_file_as_people_write_it(tmp_path, text, encoding):
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    expected = {"seed": 10, "flip": False, "cache_dir": "2024-05-01", "train_blocks": None}
    assert choose({}, tmp_path / "c.yaml", "adapt") == expected


def test_keywords_may_have_capitals_and_follow_a_no_break_space(tmp_path):
    (tmp_path / "c.yaml").write_bytes(
        "method:\xa0SHOT\nprecision: FP32\ndevice: CPU\ncache_dir: Views".encode()
    )
    expected = {"method": "shot", "precision": "fp32", "device": "cpu", "cache_dir": "Views"}
    assert choose({}, tmp_path / "c.yaml", "adapt") == expected


def test_epochs_means_source_epochs_when_only_a_source_is_trained(tmp_path):
    assert choose({"epochs": 3}, None, "source") == {"source_epochs": 3}
    (tmp_path / "c.yaml").write_text("epochs: 0\n")
    assert choose({"epochs": 3}, tmp_path / "c.yaml", "source") == {"source_epochs": 3}
    assert choose({"epochs": 3}, None, "source", "adapt") == {"epochs": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epocs: 3", "'epocs'. Did you mean 'epochs'"),
        ("epochs: 2.5", "whole number"),
        ("epochs: yes", "whole number"),
        ("flip: maybe", "true or false"),
        ("lr: .nan", "a number"),
        ("alpha:", "a number"),
        ("momentum: 1", "below 1"),
        ("loader: fast", "one of auto, torch"),
        ("- epochs", "name: value"),
        ("epochs: [", "line 1"),
        ("seed: 1\nepochs: 2\nEpochs: 3", "line 3: `epochs` is set twice"),
        ("a: &a [1, 1]\nb: [*a, *a]", "line 1: .*not a list"),
        ("seed: !!python/object/apply:os.getpid []", "line 1"),
        ("lr: 0,01", "line 1: .*a number"),
        pytest.param("#" * 70_000, "limit", id="huge"),
    ],
)
def test_a_bad_config_file_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"(?s)bad\.yaml.*{message}"):
        choose({}, tmp_path / "bad.yaml", "adapt")


def test_a_setting_that_would_be_ignored_is_refused():
    with pytest.raises(InputError, match="--alpha has no effect"):
        choose({"alpha": 1}, None, "source")
    with pytest.raises(InputError, match="cannot go with --precision"):
        resolve({"reference": True, "precision": "bf16"})
    assert resolve({"reference": True, "knn": "torch", "cache_dir": "off"}).reference
