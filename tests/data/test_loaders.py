import numpy as np
import pytest
import torch
from PIL import Image

from audoformer import InputError
from audoformer.data import loaders
from audoformer.data.checking import readable_in_content_order
from audoformer.data.loaders import dali_installed, open_loader
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.sampling import centre_crops, random_crops, split_by_class, training_batches
from audoformer.reporting import Reporter

CPU = torch.device("cpu")
GREY_LEVELS = Preprocessing(28, (0.0,) * 3, (1 / 255,) * 3)
needs_dali = pytest.mark.skipif(not dali_installed(), reason="DALI is not installed")
LOADERS = ["torch", "memory", pytest.param("dali", marks=needs_dali)]
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def opened(name, paths, device="cpu", budget=0):
    return open_loader(name, paths, GREY_LEVELS, torch.device(device), budget, Reporter(quiet=True))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LOADERS)
def test_every_epoch_gives_each_image_once_with_its_own_crop(target_images, name, device):
    paths = sorted(target_images.rglob("*.jpg"))
    loader = opened(name, paths, device)
    next(loader.load([torch.arange(3)] * 4, centre_crops(len(paths), 4)))  # a pass that is abandoned
    for epoch in range(2):
        batches = training_batches(torch.arange(len(paths)), 8, 0, epoch)
        crops = random_crops(len(paths), 4, True, 0, epoch)
        images = torch.cat(list(loader.load(batches, crops))).cpu()
        assert sorted(torch.cat(batches).tolist()) == list(range(len(paths)))
        for index, image in zip(torch.cat(batches).tolist(), images, strict=True):
            top, left = crops.corners[index].tolist()
            picture = Image.open(paths[index]).resize((32, 32), Image.Resampling.BILINEAR)
            expected = np.array(picture.crop((left, top, left + 28, top + 28)), dtype=np.float32)
            expected = expected[:, ::-1] if crops.flips[index] else expected
            # DALI rounds once where Pillow rounds after each axis; a GPU also has its own JPEG decoder.
            allowed = 0 if name != "dali" else 1 if device == "cpu" else 4
            assert np.abs(image.permute(1, 2, 0).numpy() - expected).max() <= allowed + 1e-3


@pytest.mark.parametrize("name", LOADERS)
def test_every_kind_of_file_gives_the_picture_a_viewer_shows(tmp_path, name):
    grey = np.tile(np.linspace(20, 220, 64).astype(np.uint8), (48, 1))
    plain = Image.fromarray(grey).convert("RGB")
    turned = Image.Exif()
    turned[0x0112] = 6
    veiled = np.dstack([np.zeros((48, 64, 3), np.uint8), 255 - grey])  # black ink on a white page
    kinds = {
        "plain.png": (plain, {}),
        "png_named.jpg": (plain, {"format": "PNG"}),
        "upper.JPG": (plain, {"quality": 100}),
        "grey.jpeg": (plain.convert("L"), {"quality": 100}),
        "cmyk.jpg": (plain.convert("CMYK"), {"quality": 100}),
        "turned.jpg": (plain.rotate(90, expand=True), {"quality": 100, "exif": turned}),
        "turned.png": (plain.rotate(90, expand=True), {"exif": turned}),
        "palette.png": (plain.convert("L").convert("P"), {}),
        "alpha.png": (Image.fromarray(veiled), {}),
        "deep.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}),
        "deep.tiff": (Image.fromarray(grey.astype(np.uint16) * 257), {}),
        "写真.webp": (plain, {"lossless": True}),
        "plain.bmp": (plain, {}),
        "plain.gif": (plain, {}),
    }
    for file, (image, options) in kinds.items():
        image.save(tmp_path / file, **options)
    paths = [tmp_path / file for file in kinds]
    assert len(readable_in_content_order(paths, False, Reporter(quiet=True))) == len(paths)
    (images,) = opened(name, paths).load([torch.arange(len(paths))], centre_crops(len(paths), 4))
    expected = torch.from_numpy(np.array(plain.resize((32, 32), Image.Resampling.BILINEAR)))[2:30, 2:30]
    for file, image in zip(kinds, images, strict=True):
        assert (image.permute(1, 2, 0) - expected).abs().max() <= 2.001, file


def test_auto_holds_what_fits_and_streams_the_rest(target_images):
    paths = sorted(target_images.rglob("*.jpg"))
    needed = len(paths) * 32 * 32 * 3
    assert opened("auto", paths, budget=needed).name == "memory"
    assert opened("auto", paths, budget=needed - 1).name == "torch"


@needs_dali
def test_a_dali_that_disagrees_with_pillow_is_caught(target_images, monkeypatch):
    paths = sorted(target_images.rglob("*.jpg"))[:4]
    assert loaders.dali_problem(paths, GREY_LEVELS, CPU) is None
    read = Preprocessing.read_square
    monkeypatch.setattr(Preprocessing, "read_square", lambda *given: read(*given)[..., ::-1].copy())
    assert "differ" in loaders.dali_problem(paths, GREY_LEVELS, CPU)


def test_all_bad_files_are_named_at_once_or_skipped(tmp_path, target_images):
    good = next(target_images.rglob("*.jpg"))
    (tmp_path / "cut.jpg").write_bytes(good.read_bytes()[:-150])
    (tmp_path / "empty.png").touch()
    Image.new("1", (10_001, 10_000)).save(tmp_path / "huge.png")
    paths = [tmp_path / "cut.jpg", good, tmp_path / "empty.png", tmp_path / "huge.png", tmp_path / "gone.jpg"]
    reporter = Reporter(quiet=True)
    with pytest.raises(
        InputError, match=r"(?s)4 of 5.*cut\.jpg.*empty\.png.*huge\.png.*100 megapixels.*gone"
    ):
        readable_in_content_order(paths, False, reporter)
    assert [at for _, at in readable_in_content_order(paths, True, reporter)] == [1]
    assert len(reporter.warnings) == 4


@pytest.mark.parametrize(
    ("count", "batch_size", "sizes"), [(65, 64, [33, 32]), (5, 64, [5]), (128, 64, [64, 64]), (5, 2, [3, 2])]
)
def test_no_training_batch_is_a_small_remainder(count, batch_size, sizes):
    assert [len(batch) for batch in training_batches(torch.arange(count), batch_size, 0, 0)] == sizes


def test_the_holdout_takes_a_tenth_of_each_class_but_never_its_last_image():
    labels = torch.tensor([0] * 50 + [1] * 20 + [3])
    trained, held = split_by_class(labels, 0.1, seed=0)
    assert labels[held].bincount().tolist() == [5, 2]
    assert sorted([*trained.tolist(), *held.tolist()]) == list(range(71))
    assert labels[split_by_class(labels, 0.99, seed=0)[0]].tolist() == [0, 1, 3]


def test_flipping_can_be_turned_off():
    assert 30 < random_crops(100, 4, True, 0, 1).flips.sum() < 70
    assert not random_crops(100, 4, False, 0, 1).flips.any()
