"""The encoding pass of ViT-B at 224: beside other runtimes, and in int8."""

import copy
import time
from functools import partial

import numpy as np
import pytest
import timm
import torch

import audoformer
from audoformer.data.loaders.batches import Batch, Batches
from audoformer.data.loaders.decoder import BatchDecoder
from audoformer.data.preprocessing import Preprocessing
from audoformer.models.architecture import Architecture
from audoformer.models.embedding.embed import BatchEncoder
from audoformer.models.libraries.guides import open_guide
from audoformer.models.network import AudoFormer
from audoformer.models.vit_backbone import ViTBackbone
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.runtime.processes import ALONE
from audoformer.settings import Settings
from benchmarks.harness.arithmetic import beside_the_product_rate, counted_flops
from benchmarks.harness.timing import in_turns
from benchmarks.photographs import PACS, SHARED_CLASSES, needs_office31, needs_pacs, shared_webcam
from tests.support import square_of

VIT_B = "vit_base_patch16_224"
IMAGES = {"cpu": 16, "cuda": 1024}
# On a CPU, larger batches fault their pages in and are slower.
PEERS_BATCH = {"cpu": 8, "cuda": 64}
CPU = torch.device("cpu")


def our_pass(model, pixels, precision):
    """On images that are decoded already, so that no side pays for that."""
    settings, how = Settings(precision=precision), model.preprocessing
    size = BatchDecoder([how], settings, pixels.device, Reporter(quiet=True)).batch_size_for(len(pixels))
    batches = [Batch(list(range(len(part))), {how: part}) for part in pixels.split(size)]
    stream = Batches(lambda _: iter(batches), pixels.device, ALONE, torch.zeros(len(pixels)))
    encode = BatchEncoder(model, stream, settings, Reporter(quiet=True))
    return lambda: torch.cat([encode(batch) for batch in stream])


def in_onnx_runtime(vit, batch, folder):
    import onnxruntime

    torch.onnx.export(vit, (batch,), folder / "vit.onnx", input_names=["images"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "vit.onnx", options, ["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def random_case(device):
    """A timm ViT-B, our model on a copy of it, and resized images as bytes."""
    torch.manual_seed(0)
    vit = timm.create_model(VIT_B, num_classes=0).eval().to(device)
    backbone = ViTBackbone(copy.deepcopy(vit), Architecture(VIT_B), Settings.attention_decay)
    model = AudoFormer(backbone, Preprocessing(224, (0.5,) * 3, (0.5,) * 3, 224), ["a", "b"], neck=False)
    return (
        vit,
        model.to(device),
        torch.randint(256, (IMAGES[device.type], 224, 224, 3), dtype=torch.uint8, device=device),
    )


def test_the_pass_beside_other_runtimes(record, device, tmp_path):
    device = hardware.choose_device(device.type)
    precision, size = hardware.choose_precision("auto", device), PEERS_BATCH[device.type]
    vit, model, pixels = random_case(device)
    images = (pixels.permute(0, 3, 1, 2) / 127.5 - 1).contiguous()

    @torch.no_grad()
    @torch._inductor.config.patch(freezing=True)
    def their_pass(encode):
        with hardware.autocast(device, precision):
            return torch.cat([encode(batch).float() for batch in images.split(size)])

    peers = {"eager timm": vit, "compiled timm": torch.compile(copy.deepcopy(vit))}
    if device.type == "cpu":
        pytest.importorskip("onnxscript")
        peers["ONNX Runtime, fp32"] = in_onnx_runtime(vit, images[:size], tmp_path)
    ours, outputs = our_pass(model, pixels, precision), {}
    calls = {"ours": ours} | {name: partial(their_pass, f) for name, f in peers.items()}
    seconds = in_turns(
        {name: lambda name=name: outputs.update({name: calls[name]()}) for name in calls}, device
    )

    row = {"device": device, "table": "encoding", "ours": seconds["ours"]}
    row["case"] = f"{len(images):,} images, {precision}"
    for name in peers:
        error = (outputs[name] - outputs["ours"]).norm() / outputs["ours"].norm()
        assert error < (1e-4 if precision == "fp32" else 5e-2)
        record(**row, baseline=name, theirs=seconds[name], goal=1)


def test_the_pass_beside_the_product_rate(record, device):
    device = hardware.choose_device(device.type)
    precision, (_, model, images) = hardware.choose_precision("auto", device), random_case(device)
    flops = len(images) * counted_flops(
        lambda: model.encode(torch.zeros(1, 3, 224, 224, device=device), False, None)
    )
    row = beside_the_product_rate(
        our_pass(model, images, precision), flops, device, hardware.DTYPES[precision]
    )
    record(
        device=device, table="rate", case=f"a pass over {len(images):,} images, {precision}", goal=0.75, **row
    )


def vit_on_webcam():
    model = audoformer.load("google/vit-base-patch16-224", classes=SHARED_CLASSES)
    return (
        "ViT-B",
        "webcam images",
        model,
        shared_webcam()[::2],
        model.classes,
        lambda embeddings: model.classify(embeddings)[1].detach(),
    )


def siglip_on_sketches():
    paths = sorted((PACS / "sketch").rglob("*.jpg"))[::2]
    classes = sorted({path.parent.name for path in paths})
    guide = open_guide("google/siglip-base-patch16-224", classes, None)

    def logits_of(embeddings):
        return guide.evidence(embeddings)["guide_logits"]

    return "SigLIP", "sketches", guide.encoder, paths, classes, logits_of


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "task",
    [pytest.param(vit_on_webcam, marks=needs_office31), pytest.param(siglip_on_sketches, marks=needs_pacs)],
)
def test_int8_beside_fp32(record, task):
    name, kind, model, paths, classes, logits_of = task()
    images = torch.from_numpy(np.stack([square_of(path, model.preprocessing) for path in paths]))
    labels = torch.tensor([classes.index(path.parent.name) for path in paths])
    seconds, predicted = {}, {}
    for precision in ("int8", "fp32"):
        start = time.perf_counter()
        embeddings = our_pass(model, images, precision)()
        seconds[precision] = time.perf_counter() - start
        logits = logits_of(embeddings)
        adapted = torch.as_tensor(audoformer.Adapter().fit(embeddings, logits).labels_)
        predicted[precision] = torch.stack([logits.argmax(dim=1), adapted])
    ours, exact = (100 * (predicted[precision] == labels).float().mean(dim=1) for precision in predicted)
    changed = (predicted["int8"] != predicted["fp32"]).sum(dim=1)
    record(
        device=CPU,
        table="int8",
        case=f"{name}, {len(paths)} {kind}",
        ours=seconds["int8"],
        baseline="our fp32 pass",
        theirs=seconds["fp32"],
        goal=1.5,
        note="; ".join(
            f"{moment} {ours[at]:.1f}% against {exact[at]:.1f}%, {changed[at]} labels differ"
            for at, moment in enumerate(("unadapted", "adapted"))
        ),
    )
