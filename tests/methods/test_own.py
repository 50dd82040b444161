"""A method of one's own, from the command line and from Python."""

import collections
import copy
import json
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import typing
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import audoformer
from audoformer import InputError
from audoformer.experiments.reproduce import reproduce
from audoformer.experiments.sweep import sweep
from audoformer.jobs.choosing import choose, find_method
from audoformer.runs.checkpoint_layout import layout_bytes
from audoformer.runs.checkpoint_migrations import upgraded_checkpoint
from audoformer.settings import resolve
from audoformer.training.method_state import MethodState
from audoformer.training.methods.losses import information_maximisation
from tests.support import (
    QUICK,
    TINY,
    assert_same_training,
    logged,
    predictions,
    started,
    tiny_model,
    weights,
    write_images,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "confident_teacher.py"
TEACHER = "confident_teacher:ConfidentTeacher"
ADAPT = "adapt --model {model} --data {target} --out {tmp}/o --epochs 1 --device cpu"


class Plain(audoformer.Adaptation):
    name, title = "plain", "Plain"

    def losses(self, step):
        return {"loss": information_maximisation(step.forward().logits)}


class Weighted(Plain):
    name, title = "weighted/1", "Weighted"
    own_settings = {"weight": 1.0, "alpha": 2.0, "temperature": 1.0, "sharp": False}

    def losses(self, step):
        return super().losses(step) | {"product": self.settings.weight * self.settings.alpha}


class Busy(audoformer.Adaptation):
    """Keeps state of every kind, draws from every global generator, and lists none of it."""

    name, title = "busy", "Busy"
    needs_pixels = True

    def start(self):
        self.heads = [nn.Linear(3, 2)]
        self.scale = nn.Parameter(torch.ones(()))
        self.teacher = copy.deepcopy(self.model.neck).requires_grad_(False).eval()
        self.watched = list(self.model.neck.parameters())
        self.counts, self.recent, self.steps = collections.Counter(), collections.deque(maxlen=2), 0

    def refresh(self, epoch, bank):
        if epoch == 0:
            self.first, self.shares = bank, bank.logits.softmax(1).mean(0).cpu().numpy()
        return {"steps": self.steps, "head": self.heads[0].weight.sum().item()}

    def losses(self, step):
        self.steps += 1
        self.counts[random.randrange(3)] += 1
        images = step.pixels()
        outputs = step.forward(images + np.random.rand() * torch.randn_like(images))
        self.teacher[0].weight.lerp_(self.watched[0].detach(), 0.5)
        self.recent.append(outputs.logits.detach().mean())
        loss = F.mse_loss(outputs.features, self.teacher(outputs.embeddings.detach()))
        loss = loss + F.mse_loss(outputs.logits, self.first.logits[step.indices]) * float(self.shares[0])
        loss = loss + self.scale * (self.heads[0](outputs.logits) - sum(self.recent)).square().mean()
        sometimes = {"odd": loss} if step.number % 2 else {}
        return {"loss": loss * (1 + self.counts[0]) / (9 + self.steps), **sometimes}


class OnEmbeddings(Plain):
    def losses(self, step):
        return step.forward().embeddings.var(dim=0).mean()


def with_losses(losses, **attributes):
    return type("Faulty", (Plain,), {"losses": losses, **attributes})


@pytest.fixture
def in_folder(tmp_path, monkeypatch):
    """The example lies in the current folder, which is not on the path, as for the installed command."""
    shutil.copy(EXAMPLE, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    yield tmp_path
    sys.modules.pop(EXAMPLE.stem, None)


def stored_settings(run):
    return json.loads((run / "config.json").read_text())["settings"]


def test_the_public_class_is_small():
    public = (*dir(audoformer.Adaptation), *typing.get_type_hints(audoformer.Adaptation))
    assert {name for name in public if not name.startswith("_")} == {
        *("name", "title", "own_settings", "needs_pixels", "model", "settings", "device"),
        *("start", "refresh", "losses"),
    }


def test_three_members_train_as_the_built_in_method_does(tmp_path, source_model, target_images):
    for out, method in (("own", Plain), ("built-in", "im")):
        summary = audoformer.adapt(
            source_model, target_images, tmp_path / out, method=method, train_blocks=1, **QUICK
        )
        assert summary.health["verdict"]
    assert_same_training(tmp_path / "own", tmp_path / "built-in", tolerance=0)


def test_the_example_runs_and_its_run_opens_without_it(command, in_folder, target_images):
    (in_folder / "settings.yaml").write_text(f"method: {TEACHER}\nthreshold: 0.9\ndecay: 5e-1")
    status, _, errors = command(f"{ADAPT} --config settings.yaml --threshold 0.4")
    assert status == 0, errors
    run = in_folder / "o"
    stored = stored_settings(run)
    assert (stored["method"], stored["threshold"], stored["decay"]) == (TEACHER, 0.4, 0.5)
    assert logged(run)[0]["trusted"] > 0
    assert "--threshold" in command(f"adapt --method {TEACHER} --help")[1]
    status, _, errors = command(f"{ADAPT} --config settings.yaml --resume")
    assert status == 2 and "threshold" in errors
    module = timm.create_model("vit_tiny_patch16_224", num_classes=3, **TINY)
    audoformer.adapt(module, target_images, "from-timm", method=TEACHER, epochs=1, **QUICK)

    del sys.modules[EXAMPLE.stem]
    (in_folder / EXAMPLE.name).write_text("open('imported', 'w').close()")
    for line in (
        "predict --model o --data {target} --out rows.csv",
        "evaluate --model o --data {target}",
        "export --model from-timm --out exported",
        "report o",
        "adapt --model o --data {target} --out again --epochs 0",
    ):
        status, _, errors = command(line)
        assert status == 0, errors
    assert audoformer.load(run).classes
    assert TEACHER in (run / "report.html").read_text(encoding="utf-8")
    assert not (in_folder / "imported").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method absent:Method", "no module 'absent'"),
        ("--method absent.py:Method", "file that exists"),
        ("--method confident_teacher:Absent", "has no class 'Absent'"),
        ("--method confident_teacher:F", "subclass of audoformer.Adaptation"),
        ("--method broken:Method", "broken.py:1: ModuleNotFoundError"),
        (f"--method {TEACHER} --alpha 1", "--alpha has no effect"),
        (f"--method {TEACHER} --treshold 1", "threshold"),
        (f"--method {EXAMPLE.name}:ConfidentTeacher --threshold high", "--threshold"),
        ("--method shot --expanded-neighbours 3", "--expanded-neighbours has no effect"),
    ],
)
def test_a_wrong_command_says_what_is_wrong(command, in_folder, flags, message):
    (in_folder / "broken.py").write_text("import a_library_that_is_absent")
    status, _, errors = command(f"{ADAPT} {flags}")
    assert status == 2 and message in errors, errors
    assert not (in_folder / "o").exists()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Plain(), "subclass"),
        (type("Bare", (audoformer.Adaptation,), {"name": "bare"}), "`title` and `losses`"),
        (with_losses(Plain.losses, __init__=lambda self, margin: None), "no arguments"),
        (with_losses(Plain.losses, own_settings={"momentum": 0.5}), "--momentum already means"),
        (with_losses(Plain.losses, own_settings={"out": 1}), "--out already means"),
        (with_losses(Plain.losses, own_settings={"K": 1}), "lower case"),
        (with_losses(Plain.losses, own_settings={"margin": None}), "gives its type"),
        (with_losses(lambda self, step: {"entropy": step.forward().logits.sum()}), 'as "loss"'),
        (with_losses(lambda self, step: step.forward().logits), "must be a scalar"),
        (with_losses(lambda self, step: Plain.losses(self, step) | {"step": 1}), "'step'"),
        (with_losses(lambda self, step: Plain.losses(self, step) | {"phase": "warm"}), "'phase' a str"),
        (with_losses(lambda self, step: setattr(self.settings, "lr", 1)), "cannot change the setting 'lr'"),
        (with_losses(lambda self, step: step.pixels()), "needs_pixels"),
        (with_losses(lambda self, step: step.forward(step.pixels()[:2]), needs_pixels=True), "2 images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_class_says_what_is_wrong(tmp_path, source_model, target_images, method, message):
    with pytest.raises(InputError, match=message):
        audoformer.adapt(source_model, target_images, tmp_path, method=method, **QUICK)


def test_own_settings_are_checked_and_have_their_own_defaults(tmp_path):
    settings = resolve(choose({"method": Weighted, "weight": "3"}, None, "adapt"))
    assert settings.own == {"weight": 3.0, "alpha": 2.0, "temperature": 1.0, "sharp": False}
    assert settings.alpha == 2.0
    for wrong, message in (({"sharp": 1}, "true or false"), ({"wieght": 1}, "Did you mean 'weight'")):
        with pytest.raises(InputError, match=message):
            choose({"method": Weighted} | wrong, None, "adapt")
    (config := tmp_path / "shared.yaml").write_text("weight: 2\nexpanded_neighbours: 4")
    assert choose({"method": Weighted}, config, "source").keys() == {"method"}


class Aliased(audoformer.Adaptation):
    """Its tensors share memory with each other, with the model and with an optimiser."""

    name, title = "aliased", "Aliased"

    def start(self):
        self.pair = torch.ones(2)
        self.first, self.second = self.pair
        self.live = [weight.data for weight in self.model.neck.parameters()]
        self.rebound = self.live[0]
        self.bias = torch.zeros(3, requires_grad=True)
        self.optimiser = torch.optim.SGD([self.bias], 0.1, momentum=0.9)
        self.counts = defaultdict(lambda: defaultdict(int))

    def losses(self, step):
        self.first.mul_(0.5)
        self.live[0].mul_(0.99)
        self.rebound = 0.5 * self.rebound
        self.counts["steps"][step.number] += 1
        self.optimiser.zero_grad()
        (self.bias - torch.arange(3)).square().sum().backward()
        self.optimiser.step()
        probs = (step.forward().logits + self.bias.detach()).softmax(dim=1)
        return -probs.square().sum(dim=1).mean() * (self.pair.sum() + self.rebound.norm())


def test_tensors_that_share_memory_still_do_after_resuming(tmp_path, source_model, target_images):
    def adapt(out):
        return audoformer.adapt(
            source_model, target_images, tmp_path / out, method=Aliased, resume=True, **QUICK
        )

    adapt("unbroken")
    interrupting = register_optimizer_step_post_hook(
        lambda optimiser, *_: optimiser.defaults["nesterov"] and signal.raise_signal(signal.SIGINT)
    )
    with interrupting, pytest.raises(KeyboardInterrupt):
        adapt("broken")
    assert adapt("broken").resumed_from_step == 1
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "unbroken"), rtol=0, atol=0)


def test_all_that_it_keeps_and_draws_resumes_exactly(tmp_path, source_model, target_images, monkeypatch):
    def adapt(out):
        return audoformer.adapt(
            source_model, target_images, tmp_path / out, method=Busy, resume=True, **QUICK
        )

    def interrupted(self, step, losses=Busy.losses):
        if step.number in (0, 2, 3):
            signal.raise_signal(signal.SIGINT)
        return losses(self, step)

    callers = random.getstate(), np.random.get_state()[1].tolist()
    adapt("unbroken")
    assert callers == (random.getstate(), np.random.get_state()[1].tolist())
    monkeypatch.setattr(Busy, "losses", interrupted)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            adapt("broken")
    assert adapt("broken").resumed_from_step == 4
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    first, second = logged(tmp_path / "broken", "refresh")
    assert second["steps"] == 3 and first["head"] != second["head"]


class Renormalising(Plain):
    """Takes no gradient: it only lets the backbone's BatchNorm see the images."""

    def start(self):
        self.model.requires_grad_(False)
        for layer in self.model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.train()

    def losses(self, step):
        step.forward()


def test_a_method_may_take_no_gradient(tmp_path, target_images):
    resnet = timm.create_model("test_resnet", num_classes=3)
    summary = audoformer.adapt(resnet, target_images, tmp_path, method=Renormalising, image_size=32, **QUICK)
    adapted = audoformer.load(tmp_path).backbone.module
    assert torch.equal(adapted.conv1[0].weight, resnet.conv1[0].weight)
    assert not torch.equal(adapted.bn1.running_mean, resnet.bn1.running_mean)
    assert not [warning for warning in summary.warnings if "gradient" in warning]


def test_a_gradient_that_was_lost_is_named_and_moves_no_weight(tmp_path, source_model, target_images):
    method = with_losses(lambda self, step: step.forward().logits.detach().sum())
    summary = audoformer.adapt(source_model, target_images, tmp_path, method=method, **QUICK)
    assert "The method Faulty gave a loss with no gradient, which trains no weight." in summary.warnings
    assert torch.equal(weights(tmp_path)["neck.0.weight"], weights(source_model)["neck.0.weight"])


def test_a_checkpoint_cannot_name_code(backbone, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    layout = torch.tensor(list(pickle.dumps({"steps": Hostile()})), dtype=torch.uint8)
    with pytest.raises(InputError, match="not data"):
        upgraded_checkpoint({"method/layout": layout}, version=3)
    with pytest.raises(InputError, match="not data"):
        MethodState(started(Plain(), tiny_model(backbone))).restore(
            {"layout": layout_bytes({"steps": Hostile()})}
        )
    assert not (tmp_path / "ran").exists()


@pytest.mark.gpu
def test_it_runs_on_a_card(tmp_path, source_model, target_images):
    settings = QUICK | {"device": "cuda", "epochs": 1, "method": Busy}
    assert audoformer.adapt(source_model, target_images, tmp_path, **settings).device == "cuda:0"


def test_a_sweep_varies_own_settings_and_methods(command, in_folder, source_model, target_images):
    vary = {"method": [Weighted, "im"], "weight": [1, 3]}
    table = sweep(target_images, "python", vary, model=source_model, epochs=1, temperature=2, **QUICK)
    assert [row[1] for row in table.rows] == ["1.0", "3.0"] * 2
    assert sorted(logged(run)[0]["product"] for run in Path("python/adapted").glob("weighted_1-*")) == [2, 6]
    assert len(list(Path("python/adapted").glob("im-*"))) == 1

    line = "sweep --model {model} --target {target} --out cli --epochs 1 --decay 0 --vary threshold=0.3"
    for edits in (1, 2):
        status, _, errors = command(f"{line} --vary method={TEACHER}")
        assert status == 0, errors
        assert len(list(Path("cli/adapted").iterdir())) == edits
        del sys.modules[EXAMPLE.stem]
        Path(EXAMPLE.name).write_text(EXAMPLE.read_text().replace("fit + balance", "fit"))


def test_reproduce_puts_it_beside_the_others(tmp_path, backbone):
    for domain in ("amazon", "dslr"):
        write_images(tmp_path / domain, (3, 3, 3))
    small = QUICK | {"backbones": [str(backbone)], "image_size": 32, "epochs": 1, "source_epochs": 1}
    tables = reproduce(
        "office31", tmp_path, tmp_path / "o", methods=["nrc", Weighted], tasks=["A-D"], weight=4, **small
    )
    assert [row[1] for row in tables["comparison"].rows] == ["Source only", "NRC", "Weighted"]
    assert len(list((tmp_path / "o/sources").iterdir())) == 1
    (run,) = (tmp_path / "o/adapted").glob("*weighted*")
    assert logged(run)[0]["product"] == 8


def test_a_class_and_its_name_are_one_method(in_folder):
    by_name = find_method(TEACHER)
    assert by_name == find_method(sys.modules[EXAMPLE.stem].ConfidentTeacher) == TEACHER


def adapt_in_several_ways(model, data, out):
    settings = QUICK | {"batch_size": 13}
    for method in (Busy, OnEmbeddings, "nrc"):
        audoformer.adapt(
            model, data, Path(out, getattr(method, "__name__", method)), method=method, **settings
        )
    torch.manual_seed(0)
    resnet = timm.create_model("test_resnet", num_classes=3)
    audoformer.adapt(resnet, data, Path(out, "no gradient"), method=Renormalising, image_size=32, **settings)
    audoformer.adapt(resnet, data, Path(out, "tent"), method="tent", image_size=32, **settings)


def test_two_processes_train_it_as_one_does(tmp_path, source_model, target_images):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = subprocess.run(
        [
            *torchrun,
            *rendezvous,
            "-m",
            "tests.methods.test_own",
            source_model,
            target_images,
            tmp_path / "two",
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        cwd=EXAMPLE.parents[1],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    adapt_in_several_ways(source_model, target_images, tmp_path / "one")
    for job in ("Busy", "OnEmbeddings", "nrc"):
        assert_same_training(tmp_path / "two" / job, tmp_path / "one" / job)
    # Tent's BatchNorm sees half a batch in each. The saved model must still be the one that was scored.
    rows = audoformer.predict(tmp_path / "two/tent", target_images, **QUICK)
    scored = [float(row["confidence"]) for row in predictions(tmp_path / "two/tent/predictions.csv")]
    assert [row.confidence for row in rows] == pytest.approx(scored, abs=2e-4)


if __name__ == "__main__":
    adapt_in_several_ways(*sys.argv[1:])
