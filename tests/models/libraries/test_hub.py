"""Models by name, from a hub that answers inside the process."""

import hashlib
import importlib
import re
import shutil
import time
import urllib.error
from pathlib import Path

import huggingface_hub
import pytest
import torch
import torchvision
from huggingface_hub import constants
from huggingface_hub.utils import _http
from safetensors.torch import load_file

import audoformer
from audoformer import InputError
from audoformer.models.libraries.guides import open_guide
from tests.models.libraries.support import assert_close, by_us, shaken
from tests.models.libraries.test_any_classifier import save_transformers
from tests.support import write_backbone

httpx = importlib.import_module(type(huggingface_hub.get_session()).__module__.partition(".")[0])


class Hub:
    def __init__(self):
        self.revisions = {}
        self.fault = lambda request: None

    def answer(self, request):
        if response := self.fault(request):
            return response
        asked = re.fullmatch(r"/\w+/[\w.]+/resolve/(.+)/([^/]+)", request.url.path)
        commits = {hashlib.sha1(name.encode()).hexdigest(): name for name in self.revisions}
        if not asked:
            return httpx.Response(404)
        if (revision := commits.get(asked[1], asked[1])) not in self.revisions:
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": hashlib.sha1(revision.encode()).hexdigest()}
        if not (file := self.revisions[revision] / asked[2]).exists():
            return httpx.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        headers |= {"ETag": hashlib.sha1(content).hexdigest(), "Content-Length": str(len(content))}
        return httpx.Response(200, headers=headers, content=content if request.method == "GET" else b"")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub, usual = Hub(), _http._GLOBAL_CLIENT_FACTORY
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub.answer)))
    yield hub
    huggingface_hub.set_client_factory(usual)


def drop(request):
    raise httpx.RemoteProtocolError("Server disconnected")


@pytest.mark.parametrize("library", ["transformers", "timm", "timm's registry"])
def test_a_revision_is_the_one_that_loads_and_it_stays_in_the_cache(tmp_path, hub, images, library):
    import timm

    for revision, family in {"main": "resnet", "refs/pr/2": "swin"}.items():
        folder = hub.revisions[revision] = tmp_path / family
        if library == "transformers":
            save_transformers(folder, family)
        else:
            module = shaken(timm.create_model("test_resnet", num_classes=3), 0.02)
            timm.models._hub.save_for_hf(module, folder, safe_serialization=True)
    name = "test_resnet.r160_in1k" if "registry" in library else "someone/model"
    expected = by_us(tmp_path / "swin", images)
    assert_close(by_us(f"{name}@refs/pr/2", images), expected)
    with pytest.raises(InputError, match="no such revision"):
        audoformer.load(f"{name}@v9")
    hub.fault = drop
    assert_close(by_us(f"{name}@refs/pr/2", images), expected)


def refusal(status, code=""):
    return lambda request: httpx.Response(status, headers={"X-Error-Code": code})


FAULTS = {
    "gated": (refusal(401, "GatedRepo"), "gated. Accept its terms"),
    "misspelt": (refusal(401, "RepoNotFound"), "misspelt, or private"),
    "down": (refusal(503), "status 503"),
    "dropped": (drop, r"check your connection \(Server disconnected"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["someone/model", "test_resnet.r160_in1k", "guide"])
def test_a_failed_download_gives_its_cause_at_once(hub, monkeypatch, name, fault):
    hub.fault, message = FAULTS[fault]
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it waited to try again"))
    with pytest.raises(InputError, match=message):
        open_guide("someone/guide", ["cat"], None) if name == "guide" else audoformer.load(name)


@pytest.mark.parametrize("fault", ["gated", "dropped"])
@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_so_does_one_that_fails_only_at_the_weights(tmp_path, hub, monkeypatch, library, fault):
    folder = tmp_path / "model"
    hub.revisions["main"] = write_backbone(folder) if library == "timm" else save_transformers(folder, "swin")
    answer, message = FAULTS[fault]
    method = "GET" if fault == "dropped" else "HEAD"
    hub.fault = lambda r: answer(r) if r.url.path.endswith(".safetensors") and r.method == method else None
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    with pytest.raises(InputError, match=message):
        audoformer.load("someone/model")
    assert sum(waits) <= 10


def test_so_does_torchvisions(monkeypatch):
    def unreachable(*_, **__):
        raise urllib.error.URLError("Name or service not known")

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", unreachable)
    with pytest.raises(InputError, match=r"check your connection .*not known"):
        audoformer.load("torchvision/squeezenet1_1")


def downloaded(folder, name="someone/model"):
    """Put the folder in the cache as `hf download` does: with no record of the files that it lacks."""
    commit = "0" * 40
    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return name


def go_offline(hub, monkeypatch, how):
    def refuse(request):  # as the library's own client does
        raise huggingface_hub.errors.OfflineModeIsEnabled("offline mode is enabled")

    hub.fault = refuse if how == "HF_HUB_OFFLINE" else drop
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "HF_HUB_OFFLINE")


def save_as(folder, form):
    import timm
    import transformers

    if form == "timm's bin":
        timm.models._hub.save_for_hf(shaken(timm.create_model("test_resnet", num_classes=3)), folder)
        return folder
    save_transformers(folder, "resnet")
    weights = folder / "model.safetensors"
    if form == "sharded":
        module = transformers.AutoModelForImageClassification.from_pretrained(folder)
        module.save_pretrained(folder, max_shard_size="2KB")
        assert len(list(folder.glob("model-*.safetensors"))) > 1
        weights.unlink(missing_ok=True)
    elif form == "bin":
        torch.save(load_file(weights), folder / "pytorch_model.bin")
        weights.unlink()
    else:
        (folder / "preprocessor_config.json").unlink()
    return folder


@pytest.mark.parametrize("how", ["HF_HUB_OFFLINE", "no connection"])
@pytest.mark.parametrize("form", ["sharded", "bin", "timm's bin"])
def test_a_downloaded_model_loads_offline(tmp_path, hub, monkeypatch, images, form, how):
    folder = save_as(tmp_path / "model", form)
    name = downloaded(folder)
    go_offline(hub, monkeypatch, how)
    assert_close(by_us(name, images), by_us(folder, images))


def test_only_offline_mode_takes_an_uncached_processor_for_absent(tmp_path, hub, monkeypatch, images):
    folder = save_as(tmp_path / "model", "no processor")
    name = downloaded(folder)
    go_offline(hub, monkeypatch, "no connection")
    with pytest.raises(InputError, match=r"no preprocessor_config\.json.*HF_HUB_OFFLINE=1"):
        audoformer.load(name)
    go_offline(hub, monkeypatch, "HF_HUB_OFFLINE")
    with pytest.warns(UserWarning, match="Nothing states"):
        assert_close(by_us(name, images), by_us(folder, images))


def test_a_downloaded_guide_loads_offline(hub, monkeypatch, towers):
    name = downloaded(towers)
    go_offline(hub, monkeypatch, "HF_HUB_OFFLINE")
    texts = [open_guide(guide, ["bike", "mug"], None).texts for guide in (name, str(towers))]
    assert torch.equal(*texts)


def test_what_the_cache_lacks_offline_is_named(tmp_path, hub, monkeypatch):
    folder = save_as(tmp_path / "model", "sharded")
    next(folder.glob("model-00002-*")).unlink()
    name = downloaded(folder)
    go_offline(hub, monkeypatch, "HF_HUB_OFFLINE")
    with pytest.raises(InputError, match=r"shard model-00002.* is missing"):
        audoformer.load(name)
    with pytest.raises(InputError, match="not in the cache, and HF_HUB_OFFLINE is set"):
        audoformer.load("someone/other")
