"""Zip, tar, WebDataset and Parquet files give what the unpacked folder gives."""

import csv
import gzip
import io
import json
import multiprocessing
import os
import pickle
import random
import struct
import tarfile
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pyarrow
import pytest
import torch
from pyarrow import parquet

from audoformer import InputError
from audoformer.data import archives
from audoformer.data.archives import members, row_groups
from audoformer.data.classes import label_indices, source_classes
from audoformer.data.listing import image_named, list_images
from audoformer.reporting import Reporter
from audoformer.runtime.processes import Processes

CLASSES = ["back_pack", "bike", "mug"]
FILES = [(f"{CLASSES[at % 3]}/{at}.jpg", b"image %d" % at * 20) for at in range(9)]
RIGHT = {content: at % 3 for at, (_, content) in enumerate(FILES)}


def write_zip(file, files, method=zipfile.ZIP_DEFLATED):
    file.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in files:
            archive.writestr(name, content)
    return file


def write_tar(file, files):
    """A content of (type, target) makes a link."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w") as archive:
        for name, content in files:
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (info.type, info.linkname), content = content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file


def write_parquet(file, files, names=None, options=None, **columns):
    """`names` has those of each ClassLabel column."""
    file.parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.table({"image": [{"bytes": content, "path": name} for name, content in files], **columns})
    features = {title: {"names": found, "_type": "ClassLabel"} for title, found in (names or {}).items()}
    stated = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}, **features}}})}
    parquet.write_table(table.replace_schema_metadata(stated), file, **options or {"row_group_size": 2})
    return file


def write_shards(folder, files, label=lambda name: ("cls", b"%d" % CLASSES.index(name)), count=3):
    for shard in range(count):
        samples = []
        for at, (name, content) in list(enumerate(files))[shard::count]:
            ending, text = label(name.partition("/")[0])
            samples += [(f"{at:04}.jpg", content), (f"{at:04}.{ending}", text), (f"{at:04}.txt", b"a photo")]
        write_tar(folder / f"shard-{shard}.tar", samples)
    return folder


def write_parquet_shards(folder, files, count=2):
    names = CLASSES[::-1]
    for shard in range(count):
        own = files[shard::count]
        labels = [names.index(name.partition("/")[0]) for name, _ in own]
        write_parquet(folder / f"data/train-{shard}.parquet", own, {"label": names}, label=labels)
    return folder


def flat(files):
    return [(name.partition("/")[2], content) for name, content in files]


def with_table(files, name="metadata.csv"):
    rows = [f"{Path(path).name},{Path(path).parent}" for path, _ in files]
    return [
        (f"train/{n}", c) for n, c in [*flat(files), (name, "\n".join(["file_name,label", *rows]).encode())]
    ]


LITTER = [("__MACOSX/mug/._0.jpg", b"x"), ("mug/.hidden.jpg", b"x"), ("notes.txt", b"x")]
LAYOUTS = {
    "zip": lambda root, files: write_zip(root / "a.ZIP", [("mug/", b""), *files, *LITTER]),
    "stored zip": lambda root, files: write_zip(root / "a.zip", files, zipfile.ZIP_STORED),
    "bzip2 zip": lambda root, files: write_zip(root / "a.zip", files, zipfile.ZIP_BZIP2),
    "lzma zip": lambda root, files: write_zip(root / "a.zip", files, zipfile.ZIP_LZMA),
    "windows zip": lambda root, files: write_zip(
        root / "a.zip", [("x\\" + n.replace("/", "\\"), c) for n, c in files]
    ),
    "zip with a table": lambda root, files: write_zip(root / "a.zip", with_table(files)),
    "tar": lambda root, files: write_tar(root / "a.tar", [(f"./{'x' * 120}/{n}", c) for n, c in files]),
    "tar with a table": lambda root, files: write_tar(root / "a.tar", with_table(files)),
    "shards with names": lambda root, files: write_shards(root, files, lambda name: ("cls", name.encode())),
    "shards with json": lambda root, files: write_shards(
        root, files, lambda name: ("json", json.dumps({"width": 3, "label": name}).encode())
    ),
    "parquet shards": write_parquet_shards,
    "parquet without paths": lambda root, files: write_parquet(
        root / "a.parquet", [(None, c) for _, c in files], label=[n.partition("/")[0] for n, _ in files]
    ),
}


def read(data, classes=CLASSES, **options):
    """Each image's bytes with its class, and each bad file's name with its problem."""
    entries, good, bad = list_images(data, classes, **options), {}, {}
    for entry, label in zip(entries, label_indices(entries, classes, Reporter(quiet=True)), strict=True):
        try:
            good[entry.path.read_bytes()] = label
        except (InputError, OSError) as error:
            bad[str(entry.path).removeprefix(str(data))] = str(error)
    return good, bad


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_archive_has_its_folders_labels_and_its_names_lead_back(tmp_path, layout):
    data = LAYOUTS[layout](tmp_path / "data", FILES)
    assert read(data) == read(tmp_path / "data") == (RIGHT, {})
    entries = list_images(data)
    assert source_classes(entries, reporter := Reporter(quiet=True)) == CLASSES and not reporter.warnings
    for entry in entries:
        found = image_named(str(entry.path))
        assert {found, pickle.loads(pickle.dumps(entry.path))} == {entry.path}
        assert found.read_bytes() == entry.path.read_bytes()
    rows = [f"{os.path.relpath(str(entry.path), tmp_path)},{entry.label}" for entry in entries]
    (tmp_path / "p.csv").write_text("\n".join(["path,label", *rows]))
    assert read(tmp_path / "p.csv") == (RIGHT, {})
    assert set(read(data, label_column="none")[0]) == set(RIGHT)


def test_a_shards_numbers_index_the_classes_and_its_name_is_no_class(tmp_path):
    assert read(write_shards(tmp_path, FILES)) == (RIGHT, {})
    assert source_classes(list_images(tmp_path), Reporter(quiet=True)) == ["0", "1", "2"]
    with pytest.raises(InputError, match=r"shard-2\.tar/0002\.jpg: Label 2 is out of range"):
        read(tmp_path, CLASSES[:2])
    write_shards(tmp_path, FILES, lambda name: ("json", json.dumps({"kind": name}).encode()))
    assert set(read(tmp_path)[0].values()) == {-1} and read(tmp_path, label_column="kind") == (RIGHT, {})
    with pytest.raises(InputError, match="must be one of `kind`"):
        read(tmp_path, label_column="sort")


def test_class_labels_are_names_whatever_they_look_like(tmp_path):
    names = ["2", "none", "1", "Mug", "mug"]
    file = write_parquet(tmp_path / "a.parquet", FILES[:7], {"digit": names}, digit=[0, 1, 2, 3, 4, -1, None])
    entries = list_images(file)
    assert [entry.label for entry in entries] == [*names, None, None]
    assert source_classes(entries[:5], Reporter(quiet=True)) == sorted(names)
    write_parquet(file, FILES[:1], {"fine": ["mug"], "coarse": ["thing"]}, fine=[0], coarse=[0])
    with pytest.raises(InputError, match=r"`fine`, `coarse`.*--label-column"):
        list_images(file)
    assert list_images(file, label_column="fine")[0].label == "mug"
    with pytest.raises(InputError, match="1 class names, and none for 4"):
        list_images(write_parquet(file, FILES[:1], {"label": ["mug"]}, label=[4]))


def test_a_parquet_table_labels_the_images_beside_it(tmp_path):
    for name, content in flat(FILES):
        (tmp_path / name).write_bytes(content)
    table = pyarrow.table({"file_name": [name for name, _ in flat(FILES)], "label": list(RIGHT.values())})
    parquet.write_table(table, tmp_path / "metadata.parquet")
    assert read(tmp_path) == read(tmp_path / "metadata.parquet") == (RIGHT, {})


def test_a_source_never_trains_on_its_test_shards(tmp_path):
    write_parquet_shards(tmp_path, FILES)
    (tmp_path / "data/train-1.parquet").rename(tmp_path / "data/test-0.parquet")
    assert read(tmp_path) == (RIGHT, {})
    with pytest.raises(InputError, match="several splits"):
        list_images(tmp_path)


def test_a_folder_with_images_keeps_its_archives_closed(tmp_path):
    write_zip(tmp_path / "backup.zip", FILES)
    (tmp_path / "cut.tar.gz").touch()
    (tmp_path / "a.jpg").write_bytes(b"loose")
    assert read(tmp_path) == ({b"loose": -1}, {})


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(("write", "name"), [(write_zip, "a.zip"), (write_tar, "a.tar")])
def test_no_name_leads_out_of_the_archive_or_hides_another(tmp_path, write, name):
    (outside := tmp_path / "a.jpg").write_bytes(b"outside")
    names = [
        "../a.jpg",
        str(outside),
        "..\\a.jpg",
        "a.jpg",
        "a.jpg",
        "a~2.jpg",
        "b//./c\n.jpg",
        "é.jpg",
        "e\u0301.jpg",
    ]
    names += [os.fsdecode(b"caf\xe9.jpg")] * (write is write_tar)
    table = b"file_name,label\n../a.jpg,mug\n" + bytes(outside) + b",mug"
    file = write(
        tmp_path / name, [*((one, b"%d" % at) for at, one in enumerate(names)), ("metadata.csv", table)]
    )
    entries = list_images(file, CLASSES, reporter := Reporter(quiet=True))
    assert "more than once" in reporter.warnings[0]
    with (tmp_path / "p.csv").open("w", encoding="utf-8", errors="surrogateescape", newline="") as listed:
        csv.writer(listed).writerows([["path"], *([entry.path] for entry in entries)])
    for data in (file, tmp_path / "p.csv"):
        assert sorted(map(int, read(data)[0])) == list(range(len(names)))
    with pytest.raises(InputError, match="not in the archive"):
        image_named(f"{file}/../../absent.jpg").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zips_names_without_the_flag_keep_their_accents(tmp_path, encoding):
    stored = "café".encode(encoding)
    file = write_zip(tmp_path / "a.zip", [("Q" * len(stored) + "/a.jpg", b"a"), ("tea/b.jpg", b"b")])
    file.write_bytes(file.read_bytes().replace(b"Q" * len(stored), stored))
    assert read(file, ["tea", "café"]) == ({b"a": 1, b"b": 0}, {})


def test_links_lead_only_to_other_members(tmp_path):
    (outside := tmp_path / "a.jpg").write_bytes(b"outside")
    links = {
        "bike/hard.jpg": (tarfile.LNKTYPE, "mug/a.jpg"),
        "bike/out.jpg": (tarfile.SYMTYPE, str(outside)),
        "bike/pipe.jpg": (tarfile.FIFOTYPE, ""),
        "bike/soft.jpg": (tarfile.SYMTYPE, "../mug/a.jpg"),
    }
    file = write_tar(tmp_path / "a.tar", [("mug/a.jpg", b"inside"), *links.items()])
    good, bad = read(file)
    assert list(good) == [b"inside"] and list(bad) == ["/bike/out.jpg", "/bike/pipe.jpg"]
    assert len(list_images(file)) == 5


@pytest.mark.parametrize("kept", [7 * 1024, 7 * 1024 + 100, 6 * 1024 + 600, 7 * 1024 + 512, 9 * 1024])
def test_a_cut_tar_is_named_and_what_it_still_holds_is_read(tmp_path, kept):
    write_shards(tmp_path, FILES)
    (file := tmp_path / "shard-1.tar").write_bytes(file.read_bytes()[:kept])
    good, bad = read(tmp_path)
    assert "cut short" in bad["/shard-1.tar"] and len(good) >= 8 and good.items() <= RIGHT.items()
    assert source_classes(list_images(tmp_path), Reporter(quiet=True)) == ["0", "1", "2"]


def test_a_damaged_header_or_a_second_tar_does_not_end_a_tar_silently(tmp_path):
    whole = (file := write_tar(tmp_path / "a.tar", FILES)).read_bytes()
    for content in (whole[:2048] + b"x" * 512 + whole[2560:], whole + whole):
        file.write_bytes(content)
        assert list(read(file)[1]) == [""]


@pytest.mark.parametrize("layout", ["zip", "tar", "parquet without paths"])
def test_an_archive_that_cannot_be_opened_is_one_bad_file(tmp_path, layout):
    whole = LAYOUTS[layout](tmp_path, FILES)
    (cut := whole.with_stem("b")).write_bytes(whole.read_bytes()[:300])
    good, bad = read(tmp_path)
    assert good == RIGHT and list(bad) == [f"/{cut.name}"]
    with pytest.raises(InputError, match=f"{cut.name}: cut short"):
        list_images(cut)


def test_a_compressed_tar_is_refused_with_the_command_that_fixes_it(tmp_path):
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(b"a"))
    for data in (tmp_path, tmp_path / "a.tar.gz"):
        with pytest.raises(InputError, match=r"`gunzip .*a\.tar\.gz`"):
            list_images(data)


def with_first_entry(file, offset, value):
    """Alter a field of the first entry in a zip's directory."""
    content = bytearray(file.read_bytes())
    struct.pack_into("<I" if offset > 10 else "<H", content, content.index(b"PK\1\2") + offset, value)
    file.write_bytes(content)
    return file


@pytest.mark.parametrize(
    ("offset", "value", "problem"),
    [
        (8, 1, "encrypted"),
        (10, 9, "not supported"),
        (16, 0, "CRC"),
        (20, 9, "damaged"),
        (24, 2**31, "256 MiB"),
    ],
)
def test_a_bad_member_is_one_bad_file(tmp_path, offset, value, problem):
    good, bad = read(with_first_entry(write_zip(tmp_path / "a.zip", FILES), offset, value))
    assert len(good) == 8 and problem in bad["/back_pack/0.jpg"]


def test_a_member_is_never_inflated_past_its_declared_size(tmp_path):
    file = with_first_entry(write_zip(tmp_path / "a.zip", [("a.jpg", bytes(2**25))]), 24, 1000)
    tracemalloc.start()
    bad, peak = read(file)[1], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "CRC" in bad["/a.jpg"] and peak < 2**22


def test_a_parquet_row_that_is_empty_or_too_large_is_one_bad_file(tmp_path, monkeypatch):
    (outside := tmp_path / "a.jpg").write_bytes(b"outside")
    monkeypatch.setattr(row_groups, "MAX_MEMBER_BYTES", 1000)
    file = write_parquet(tmp_path / "a.parquet", [(str(outside), None), ("b.jpg", bytes(1001)), FILES[0]])
    good, bad = read(file)
    assert list(good) == [FILES[0][1]] and bad == {
        "/0-a.jpg": row_groups.NO_BYTES,
        "/1-b.jpg": members.TOO_LARGE,
    }


def test_a_damaged_row_group_leaves_the_others(tmp_path):
    file = write_parquet(tmp_path / "a.parquet", FILES)
    start = parquet.read_metadata(file).row_group(1).column(0).dictionary_page_offset
    file.write_bytes((content := file.read_bytes())[:start] + b"\xff" * 20 + content[start + 20 :])
    good, bad = read(file)
    assert len(good) == 7 and list(bad) == ["/2-2.jpg", "/3-3.jpg"]


@pytest.mark.parametrize("shuffled", [50, 1000], ids=["in blocks", "at random"])
def test_one_large_row_group_is_read_in_bounded_memory_and_few_passes(tmp_path, monkeypatch, shuffled):
    files, passes, values = [("a.jpg", b"%04d" % at * 1000) for at in range(1000)], [], row_groups._values
    entries = list_images(write_parquet(tmp_path / "a.parquet", files, options={"row_group_size": 1000}))
    monkeypatch.setattr(row_groups, "_KEPT_BYTES", 300_000)
    monkeypatch.setattr(row_groups, "_LARGE_GROUP_BYTES", 100_000)
    monkeypatch.setattr(row_groups, "_values", lambda *key: passes.append(key) or values(*key))
    monkeypatch.setattr(row_groups, "_reader", row_groups._Reader())
    order = [
        at + start
        for start in range(0, 1000, shuffled)
        for at in random.Random(0).sample(range(shuffled), shuffled)
    ]
    tracemalloc.start()
    assert all(entries[at].path.read_bytes() == files[at][1] for at in order)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(passes) == (1 if shuffled == 50 else 3) and peak < 1_000_000


def read_on_threads(files):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda file: file.read_bytes(), files))


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it counts open files as Linux does")
@pytest.mark.parametrize("write", [write_zip, write_tar, write_parquet])
def test_threads_and_forks_read_many_shards_with_few_open_files(tmp_path, monkeypatch, write):
    monkeypatch.setattr(row_groups, "_KEPT_IMAGES", 2)
    monkeypatch.setattr(row_groups, "_LARGE_GROUP_BYTES", 0)
    for shard in range(30):
        write(
            tmp_path / f"{shard:02}.{write.__name__[6:]}",
            [(f"{at}.jpg", b"%d" % (4 * shard + at)) for at in range(4)],
        )
    before, files = len(os.listdir("/proc/self/fd")), [entry.path for entry in list_images(tmp_path)]  # noqa: PTH208
    order = random.Random(0).choices(range(120), k=400)
    expected, chosen = [b"%d" % at for at in order], [files[at] for at in order]
    assert read_on_threads(chosen) == expected and len(os.listdir("/proc/self/fd")) <= before + 3  # noqa: PTH208
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(read_on_threads, [chosen] * 2) == [expected] * 2
    assert read_on_threads(chosen) == expected


@dataclass(frozen=True)
class Threads(Processes):
    board: dict = None
    barrier: threading.Barrier = None

    def collect(self, value):
        self.board[self.rank] = pickle.dumps(value)
        self.barrier.wait(20)
        values = [pickle.loads(self.board[rank]) for rank in range(self.size)]
        self.barrier.wait(20)
        return values


def test_each_process_opens_only_its_own_shards_wherever_they_are_mounted(tmp_path, monkeypatch):
    roots, opened, scanned = (
        [write_shards(tmp_path / f"m{rank}", FILES) for rank in range(2)],
        [],
        archives._scanned,
    )
    expected = [list_images(root, CLASSES) for root in roots]
    monkeypatch.setattr(archives, "_scanned", lambda file, key: opened.append(file) or scanned(file, key))
    board, barrier = {}, threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(
            lambda at: list_images(
                roots[at], CLASSES, processes=Threads(torch.device("cpu"), at, 2, board, barrier)
            ),
            (0, 1),
        )
        assert list(found) == expected
    assert sorted(opened) == sorted(roots[shard % 2] / f"shard-{shard}.tar" for shard in range(3))


@pytest.mark.parametrize(("write", "name"), [(write_zip, "a.zip"), (write_tar, "a.tar")])
def test_a_folder_inside_an_archive_is_read_alone(tmp_path, write, name):
    files = [f"{split}/{label}/1.jpg" for split in ("train", "train2") for label in ("bike", "mug")]
    archive = write(tmp_path / name, [(file, b"x") for file in files])
    listed = [(str(entry.path), entry.label) for entry in list_images(archive / "train")]
    assert listed == [(f"{archive}/train/{label}/1.jpg", label) for label in ("bike", "mug")]
    with pytest.raises(InputError, match="holds no images"):
        list_images(archive / "test")


BY_NAME = [name.partition("/")[0] for name, _ in FILES]
COUNTED_BACKWARDS = [CLASSES[::-1].index(name) for name in BY_NAME]


@pytest.mark.parametrize("heading", ["label_name", "species"])
def test_names_win_over_numbers_in_every_format(tmp_path, heading):
    columns = {"label": COUNTED_BACKWARDS, heading: BY_NAME, "width": [640] * 9}
    assert read(write_parquet(tmp_path / "a.parquet", FILES, **columns)) == (RIGHT, {})
    shards = write_shards(
        tmp_path / "shards",
        FILES,
        lambda name: ("json", json.dumps({"label": CLASSES[::-1].index(name), heading: name}).encode()),
    )
    assert read(shards) == (RIGHT, {})


def test_parquet_columns_are_chosen_as_a_csvs_are(tmp_path):
    file = tmp_path / "a.parquet"
    assert read(write_parquet(file, FILES, species=BY_NAME, embedding=[[0.5]] * 9)) == (RIGHT, {})
    entries = list_images(write_parquet(file, FILES, text=["a photo"] * 9), CLASSES)
    assert [entry.label for entry in entries] == [None] * 9
    with pytest.raises(InputError, match=r"a\.parquet: `label`, `true_label` may or may not"):
        read(write_parquet(file, FILES, label=BY_NAME, true_label=BY_NAME[::-1]))


@pytest.mark.parametrize("kind", [pyarrow.binary(), pyarrow.null()], ids=str)
def test_parquet_with_only_paths_is_a_list_of_files(tmp_path, kind):
    for name, content in flat(FILES):
        (tmp_path / name).write_bytes(content)
    images = pyarrow.array(
        [{"bytes": None, "path": str(tmp_path / name)} for name, _ in flat(FILES)],
        pyarrow.struct([("bytes", kind), ("path", pyarrow.string())]),
    )
    file = write_parquet(
        tmp_path / "data/a.parquet", FILES, {"label": CLASSES[::-1]}, image=images, label=COUNTED_BACKWARDS
    )
    assert read(file) == read(file.parent) == (RIGHT, {})


@pytest.mark.parametrize(
    "fields",
    [
        ("jpg", "seg.png", "cls"),
        ("input.png", "output.cls"),
        ("input.png", "input.json", "output.cls"),
        ("rgb.png", "depth.png", "cls"),
        ("front.png", "instance_mask.png", "json"),
        ("jpg", "png", "cls"),
        ("png", "sketch.png", "cls"),
    ],
    ids=" ".join,
)
def test_a_shards_sample_is_one_image_with_its_label(tmp_path, fields):
    files = []
    for key, (content, label) in enumerate(RIGHT.items()):
        others = {"cls": b"%d" % label, "json": b'{"label": %d}' % label}
        files += [(f"v1.0/{key}.{one}", others.get(one.split(".")[-1], b"a mask")) for one in fields[1:]]
        files.append((f"v1.0/{key}.{fields[0]}", content))
    shard = write_tar(tmp_path / "a.tar", files)
    assert read(shard) == (RIGHT, {})
    assert set(read(shard, label_column="none")[0]) == set(RIGHT)


@pytest.mark.parametrize("field", ["seg.png", "sketch.png"])
def test_an_unlabelled_samples_second_image_is_read_only_by_its_name(tmp_path, field):
    files = [("0.jpg", b"a"), (f"0.{field}", b"x"), ("1.jpg", b"b"), (f"1.{field}", b"y")]
    shard = write_tar(tmp_path / "a.tar", files)
    assert read(shard) == ({b"a": -1, b"b": -1}, {})
    assert image_named(f"{shard}/1.{field}").read_bytes() == b"y"


def test_dots_in_an_ordinary_tars_names_join_no_images(tmp_path):
    names = [
        "mug/cup.jpg",
        "mug/cup.1.jpg",
        "mug/cup.2.jpg",
        "bike/a_jpg.rf.f1e.jpg",
        "bike/a_jpg.rf.c3b.jpg",
    ]
    assert len(list_images(write_tar(tmp_path / "a.tar", [(name, b"x") for name in names]))) == 5
    files = [("x.1.jpg", b"a"), ("x.1.cls", b"2"), ("x.2.jpg", b"b"), ("x.2.cls", b"0")]
    assert read(write_tar(tmp_path / "b.tar", files)) == ({b"a": 2, b"b": 0}, {})


def test_a_sample_of_two_equal_images_keeps_both_with_a_warning(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [("0.left.jpg", b"a"), ("0.right.jpg", b"b"), ("0.cls", b"2")])
    reporter = Reporter(quiet=True)
    assert read(shard, reporter=reporter) == ({b"a": 2, b"b": 2}, {})
    assert "several images" in reporter.warnings[0]


def test_a_shards_numbers_count_the_class_list_that_came_with_it(tmp_path):
    write_shards(tmp_path / "test", FILES, lambda name: ("cls", b"%d" % CLASSES[::-1].index(name)))
    (tmp_path / "classnames.txt").write_text("\n".join(CLASSES[::-1]))
    assert read(tmp_path / "test") == (RIGHT, {})


def write_zip_in(encoding, file, names):
    """Without the flag for UTF-8, as Windows writes names in its own code page."""
    stored = [name.encode(encoding) for name in names]
    stand_ins = [chr(ord("Q") + at) * len(name) for at, name in enumerate(stored)]
    content = write_zip(file, [(name, name[:1].encode()) for name in stand_ins]).read_bytes()
    for stand_in, name in zip(stand_ins, stored, strict=True):
        content = content.replace(stand_in.encode(), name)
    file.write_bytes(content)
    return file


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("gbk", ["猫", "狗"]),
        ("shift_jis", ["ネコ", "イヌ"]),
        ("cp949", ["고양이", "개"]),
        ("cp866", ["кот", "пёс"]),
    ],
)
def test_garbled_classes_in_a_zip_are_refused_with_the_cause(tmp_path, encoding, classes):
    file = write_zip_in(encoding, tmp_path / "a.zip", [f"{name}/1.jpg" for name in classes])
    for known in (classes, ()):
        with pytest.raises(InputError, match="local encoding such as GBK"):
            list_images(file, known)
    assert len(list_images(file, classes, label_column="none")) == 2


def test_garbled_file_names_in_a_zip_only_warn(tmp_path):
    file = write_zip_in("gbk", tmp_path / "a.zip", ["照片/mug/狗.jpg", "照片/bike/猫.jpg"])
    reporter = Reporter(quiet=True)
    assert read(file, reporter=reporter) == ({b"Q": 2, b"R": 1}, {})
    assert "GBK" in reporter.warnings[0]


def test_deflate64_is_named(tmp_path):
    _, bad = read(with_first_entry(write_zip(tmp_path / "a.zip", FILES), 10, 9))
    assert "Deflate64" in bad["/back_pack/0.jpg"] and "damaged" not in bad["/back_pack/0.jpg"]


def test_one_group_of_many_small_images_is_read_in_few_passes(tmp_path, monkeypatch):
    files = [("a.jpg", b"%d" % at) for at in range(5000)]
    entries = list_images(write_parquet(tmp_path / "a.parquet", files, options={"row_group_size": None}))
    passes = []
    values = row_groups._values
    monkeypatch.setattr(row_groups, "_values", lambda *key: passes.append(key) or values(*key))
    assert [entry.path.read_bytes() for entry in entries] == [content for _, content in files]
    assert len(passes) == 1
    for at in random.Random(0).choices(range(5000), k=10_000):
        assert entries[at].path.read_bytes() == files[at][1]
    assert len(passes) <= 3
