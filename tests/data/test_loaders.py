import itertools
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

from audoformer import InputError
from audoformer.core.evidence import NO_LABEL, NONE_OF_THE_CLASSES
from audoformer.data import decoding, workers
from audoformer.data.checking import ReadOptions, readable_in_content_order
from audoformer.data.datasets import dataset_items
from audoformer.data.given_labels import read_given_labels
from audoformer.data.image_set import open_images
from audoformer.data.loaders import decoder
from audoformer.data.loaders.decoder import dali_installed, open_decoder
from audoformer.data.loaders.pixels import PixelSource, room_to_keep
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.sampling import centre_crops, random_crops, split_by_class, training_batches
from audoformer.reporting import Reporter
from audoformer.settings import Settings
from tests.support import CLASSES, image_set

CPU = torch.device("cpu")
GREY_LEVELS = Preprocessing(28, (0.0,) * 3, (1 / 255,) * 3)
needs_dali = pytest.mark.skipif(not dali_installed(), reason="DALI is not installed")
LOADERS = ["torch", "memory", pytest.param("dali", marks=needs_dali)]
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def opened(name, paths, device="cpu", budget=0, how=GREY_LEVELS, reporter=None, room=2**31):
    settings, device = Settings(loader=name, cache_gib=room / 2**30), torch.device(device)
    decoder = open_decoder(paths, [how], settings, device, reporter or Reporter(quiet=True))
    return PixelSource(paths, decoder, room_to_keep(name, len(paths), how, device, budget))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LOADERS)
def test_every_epoch_gives_each_image_once_with_its_own_crop(target_images, name, device):
    paths = sorted(target_images.rglob("*.jpg"))
    loader = opened(name, paths, device)
    next(loader.inputs([torch.arange(3)] * 4, centre_crops(len(paths), 4)))  # a pass that is abandoned
    for epoch in range(2):
        batches = training_batches(torch.arange(len(paths)), 8, 0, epoch)
        crops = random_crops(len(paths), 4, True, 0, epoch)
        images = torch.cat(list(loader.inputs(batches, crops))).cpu()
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
    xmp = b'<rdf:Description tiff:Orientation="6"/>'
    (png_xmp := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", xmp.decode(), zip=True)
    (png_profile := PngImagePlugin.PngInfo()).add_text(
        "Raw profile type exif", "\nexif\n0\n" + turned.tobytes().hex()
    )
    veiled = np.dstack([np.zeros((48, 64, 3), np.uint8), 255 - grey])  # black ink on a white page
    kinds = {
        "plain.png": (plain, {}),
        "png_named.jpg": (plain, {"format": "PNG"}),
        "upper.JPG": (plain, {"quality": 100}),
        "grey.jpeg": (plain.convert("L"), {"quality": 100}),
        "cmyk.jpg": (plain.convert("CMYK"), {"quality": 100}),
        "turned.jpg": (plain.rotate(90, expand=True), {"quality": 100, "exif": turned}),
        "turned.png": (plain.rotate(90, expand=True), {"exif": turned}),
        "xmp.jpg": (plain.rotate(90, expand=True), {"quality": 100, "xmp": xmp}),
        "xmp.png": (plain.rotate(90, expand=True), {"pnginfo": png_xmp}),
        "imagemagick.png": (plain.rotate(90, expand=True), {"pnginfo": png_profile}),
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
    (images,) = opened(name, paths).inputs([torch.arange(len(paths))], centre_crops(len(paths), 4))
    expected = torch.from_numpy(np.array(plain.resize((32, 32), Image.Resampling.BILINEAR)))[2:30, 2:30]
    for file, image in zip(kinds, images, strict=True):
        assert (image.permute(1, 2, 0) - expected).abs().max() <= 2.001, file


def all_resized(loader, size=4):
    batches = torch.arange(len(loader.sources)).split(size)
    return torch.cat([pixels.cpu() for pixels in loader.resized(batches)]).int()


def assert_alike(actual, expected, grey_levels=1):
    """Where a filter hangs over the picture's edge, DALI repeats the last pixel and Pillow leaves it out."""
    errors = (actual - expected).abs()
    assert errors[:, 6:-6, 6:-6].max() <= grey_levels and errors.float().mean() < 0.5


@pytest.fixture
def noisy_jpegs(tmp_path):
    """Black and white blotches, at whose edges a cubic overshoots, in shapes that shrink, grow and round."""
    random = np.random.default_rng(0)
    for at, shape in enumerate([(47, 61), (47, 62), (47, 64), (201, 97), (13, 20), (33, 33), (6, 400)]):
        Image.fromarray(255 * random.integers(0, 2, (*shape, 3), np.uint8)).save(tmp_path / f"{at}.jpg")
    return sorted(tmp_path.glob("*.jpg"))


@pytest.fixture
def finished_by_pillow(monkeypatch):
    sizes, square = [], Preprocessing.resized
    monkeypatch.setattr(
        Preprocessing, "resized", lambda how, image: sizes.append(image.size) or square(how, image)
    )
    return sizes


@needs_dali
@pytest.mark.parametrize(
    "how",
    [
        {"resize_to": 31, "keep_aspect": True, "interpolation": "bicubic", "round_crop": True},  # timm
        {"resize_to": 32, "interpolation": "bicubic"},  # DeiT
        {"resize_to": 32, "keep_aspect": True, "interpolation": "bicubic"},  # DINOv2
        {"resize_to": 29, "keep_aspect": True, "round_crop": True},  # torchvision
        {"interpolation": "lanczos"},
    ],
    ids=str,
)
def test_dali_itself_resizes_as_each_library_does(noisy_jpegs, finished_by_pillow, how):
    how, reporter = replace(GREY_LEVELS, **how), Reporter(quiet=True)
    actual = all_resized(opened("dali", noisy_jpegs, how=how, reporter=reporter))
    assert how.is_plain_resize and finished_by_pillow == [(400, 6)] and not reporter.warnings
    expected = all_resized(opened("torch", noisy_jpegs, how=how))
    # On noise, the longer filters are up to four levels apart. A shift by a pixel would show in the mean.
    assert_alike(actual, expected, 1 if how.interpolation == "bilinear" else 4)


@needs_dali
def test_dali_gets_no_picture_beyond_its_room(noisy_jpegs, finished_by_pillow):
    loader = opened("dali", noisy_jpegs, room=64 * 9 * 47 * 64)
    actual = all_resized(loader)
    assert set(finished_by_pillow) == {(97, 201), (400, 6)} and loader.held_bytes == 64 * 9 * 47 * 64
    assert_alike(actual, all_resized(opened("torch", noisy_jpegs)))


@needs_dali
@pytest.mark.parametrize("kind", [MemoryError, RuntimeError])
def test_pillow_takes_over_where_dali_runs_out_of_memory(noisy_jpegs, monkeypatch, kind):
    from nvidia.dali import Pipeline

    calls, run, reporter = itertools.count(), Pipeline.run, Reporter(quiet=True)

    def failing(*arguments, **inputs):
        if next(calls):
            raise kind("Critical error in pipeline:\nCan't allocate 129499136 bytes on device 0.")
        return run(*arguments, **inputs)

    monkeypatch.setattr(Pipeline, "run", failing)
    loader, expected = (
        opened("dali", noisy_jpegs, reporter=reporter),
        all_resized(opened("torch", noisy_jpegs)),
    )
    assert_alike(all_resized(loader, 2), expected)
    tries = next(calls)
    assert_alike(all_resized(loader, 2), expected)
    assert next(calls) == tries + 1 and "Can't allocate" in reporter.warnings[0]


def test_a_card_gets_dali_for_the_jpegs_of_any_usual_model(target_images, monkeypatch):
    monkeypatch.setattr(decoder, "dali_installed", lambda: True)
    monkeypatch.setattr(decoder, "dali_problem", lambda *_: None)
    monkeypatch.setattr(decoder.augment, "resolve_backend", Mock())
    monkeypatch.setattr(decoder, "_dali", lambda *_: Mock())
    paths = sorted(target_images.rglob("*.jpg"))
    timms = replace(GREY_LEVELS, keep_aspect=True, interpolation="bicubic", round_crop=True)
    assert opened("auto", paths, "cuda:0", how=timms).name == "dali"
    assert (
        opened("auto", paths, "cuda:0", how=timms.by_library("timm", {}, timms.input_shape[1:])).name
        == "torch"
    )
    assert opened("auto", [path.with_suffix(".png") for path in paths], "cuda:0").name == "torch"


@pytest.mark.gpu
@pytest.mark.parametrize("as_dataset", [False, True])
def test_streaming_to_a_card_needs_no_shared_memory(noisy_jpegs, monkeypatch, as_dataset):
    def full(*_, **__):
        raise RuntimeError("unable to allocate shared memory: No space left on device")

    expected = all_resized(opened("torch", noisy_jpegs))
    for name in ("_share_fd_cpu_", "_share_filename_cpu_", "_new_shared"):
        monkeypatch.setattr(torch.UntypedStorage, name, full)
    monkeypatch.setattr(workers, "_WORTH_A_PROCESS", 1)
    pictures = [Image.open(path).copy() for path in noisy_jpegs]
    loader = opened("torch", dataset_items(pictures, None) if as_dataset else noisy_jpegs, "cuda:0")
    readable_in_content_order(loader.sources, False, Reporter(quiet=True))
    assert all(torch.equal(all_resized(loader, size), expected) for size in (1, 3))


def test_larger_pictures_in_a_dataset_get_fewer_workers(monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 2)
    monkeypatch.setattr(decoding, "BYTES_AT_ONCE", 100_000)
    for side, count in ((10, 2), (100, 1)):
        images = image_set([Image.new("RGB", (10, 10)), Image.new("RGB", (side, side))])
        assert workers._workers_for(images.sources, 1000) == (count, True)


def test_auto_holds_what_fits_and_streams_the_rest(target_images):
    paths = sorted(target_images.rglob("*.jpg"))
    needed = len(paths) * 32 * 32 * 3
    assert opened("auto", paths, budget=needed).name == "memory"
    assert opened("auto", paths, budget=needed - 1).name == "torch"


@needs_dali
def test_a_dali_that_disagrees_with_pillow_is_caught(monkeypatch):
    forms = [GREY_LEVELS, Preprocessing(224, (0.5,) * 3, (0.5,) * 3, 248, True, "bicubic")]
    assert decoder.dali_problem(forms, CPU) is None
    square = Preprocessing.resized
    monkeypatch.setattr(Preprocessing, "resized", lambda *given: square(*given)[..., ::-1].copy())
    assert "differ" in decoder.dali_problem(forms, CPU)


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


def test_a_great_many_bad_files_are_counted_and_the_first_named(tmp_path, target_images):
    paths = [next(target_images.rglob("*.jpg")), *(tmp_path / f"{at}.jpg" for at in range(1020))]
    reporter = Reporter(quiet=True)
    with pytest.raises(InputError, match=r"(?s)1,020 of 1,021.*0\.jpg.*and 1,000 more") as refusal:
        readable_in_content_order(paths, False, reporter)
    assert len(str(refusal.value).splitlines()) == 22
    readable_in_content_order(paths, True, reporter)
    assert len(reporter.warnings) == 21 and "1,020 in all" in reporter.warnings[-1]


def test_a_target_of_copies_gets_a_warning():
    reporter = Reporter(quiet=True)
    assert len(open_images([Image.new("RGB", (8, 8))] * 40, ["a", "b"], False, reporter)) == 40
    assert "39 of the 40 images are copies" in reporter.warnings[0]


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


def test_warnings_have_a_form_that_names_no_image(tmp_path, target_images):
    folder = shutil.copytree(target_images, tmp_path / "images")
    (folder / "mug/JANE_DOE.png").touch()
    Image.fromarray(np.linspace(-3, 900, 64, dtype=np.float32).reshape(8, 8)).save(
        folder / "mug/JOHN_DOE.tif"
    )
    reporter = Reporter(quiet=True)
    open_images(folder, None, True, reporter)
    with reporter.naming_images():
        reporter.warn("A new warning about JIM_DOE.png.")
    reporter.warn("A warning about the model.")
    assert sum("_DOE" in warning for warning in reporter.warnings) == 3
    stored = " ".join(reporter.warnings_without_names)
    assert "_DOE" not in stored and str(tmp_path) not in stored
    assert all(words in stored for words in ("Skipped 1", "no usual range", "not stored", "about the model"))


def test_a_given_label_of_none_is_the_adapters(tmp_path, target_images):
    paths = sorted(target_images.rglob("*.jpg"))[:3]
    rows = [f"{path},{label}" for path, label in zip(paths, ["bike", "None of these", "?"], strict=True)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))
    given = read_given_labels(tmp_path / "labels.csv", CLASSES, False, ReadOptions(), Reporter(quiet=True))
    images = image_set(paths)
    assert given.for_images(images)[images.listed_order].tolist() == [1, NONE_OF_THE_CLASSES, NO_LABEL]
    assert len({images.digest(torch.tensor([label, 0, 0])) for label in range(-2, 3)}) == 5
