"""What a label means: in a table's column, as a gap, as a number, and in a dataset's items."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder, OxfordIIITPet

from audoformer import InputError
from audoformer.data.checking import ReadOptions
from audoformer.data.image_set import open_images
from audoformer.data.listing import list_images
from audoformer.reporting import Reporter
from tests.data.test_listing import classes_of, labelled, touch
from tests.support import CLASSES, write_images

GAPS = ["NA", "nan", "NULL", "None", "?", "#N/A", "<NA>"]


def listed(tmp_path, text, classes=CLASSES, name="l.csv", column=None):
    (tmp_path / name).write_text(text)
    entries = list_images(tmp_path / name, classes, reporter := Reporter(quiet=True), column)
    return [entry.label for entry in entries], " ".join(reporter.warnings)


@pytest.mark.parametrize("name", ["l.csv", "l.txt"])
@pytest.mark.parametrize("gap", GAPS)
def test_a_gap_among_names_is_a_class_only_if_there_is_one(tmp_path, gap, name):
    text = f"a.jpg,mug\nb.jpg,{gap}\nc.jpg,bike"
    assert listed(tmp_path, text, name=name) == (["mug", None, "bike"], "")
    with pytest.raises(InputError, match=r"needs a class.*b\.jpg"):
        classes_of(tmp_path / name)
    labels, warning = listed(tmp_path, text, ["mug", "bike", gap], name)
    assert labels[1] == gap and "taken for the class of that name" in warning


def test_a_sources_folder_shows_that_none_is_a_class(tmp_path):
    (tmp_path / "l.csv").write_text("None/a.jpg,None\ncrack/b.jpg,crack")
    assert classes_of(tmp_path / "l.csv") == ["None", "crack"]


@pytest.mark.parametrize(
    ("heading", "numbers", "labels", "doubted"),
    [
        ("label", "01", [0, 1], False),
        ("label", "13", ["1", "3"], False),
        ("label", "12", ["1", "2"], True),
        ("class_name", "12", ["1", "2"], False),
        ("class_index", "12", [1, 2], False),
    ],
)
def test_numbers_that_fit_names_and_rows_are_doubted(tmp_path, heading, numbers, labels, doubted):
    found, warning = listed(tmp_path, "path,{}\na.jpg,{}\nb.jpg,{}".format(heading, *numbers), list("123"))
    assert found == labels and ("or, counted from 0" in warning) == doubted


@pytest.mark.parametrize("line", ["\t{}\t1\t2\t30\t40", " {} 1 2 30 40", ",{},1,2,30,40", "\t{}\t0.9"])
@pytest.mark.parametrize("labels", [["Golf 2", "mug"], [1, 0]], ids=str)
def test_box_numbers_never_become_part_of_a_class(tmp_path, line, labels):
    text = "\n".join(f"{at}.jpg{line.format(label)}" for at, label in enumerate(labels))
    with pytest.raises(InputError, match="`--label-column 2`" if "\t" in line else "Separate them by tabs"):
        listed(tmp_path, text, (), "l.txt")
    if "\t" in line:
        assert listed(tmp_path, text, (), "l.txt", column="2")[0] == labels


@pytest.mark.parametrize(("column", "label"), [("Fine Label", 2), ("label", "bike"), ("none", None)])
def test_the_named_column_wins(tmp_path, column, label):
    text = "path,label,fine_label\na.jpg,bike,2"
    assert listed(tmp_path, text, column=column)[0] == [label]
    (touch(tmp_path, ["a.jpg"]) / "metadata.csv").write_text(text)
    assert list_images(tmp_path, CLASSES, label_column=column)[0].label == label
    for data in (tmp_path, tmp_path / "l.csv"):
        with pytest.raises(InputError, match="must be one of `label`, `fine_label`, not `fine`"):
            list_images(data, CLASSES, label_column="fine")


def test_a_pandas_table_is_read_as_its_csv(tmp_path, monkeypatch):
    class Frame:
        """What pandas writes for a filtered table with a gap, as pandas itself is no dependency."""

        iloc = None

        def to_csv(self, lineterminator):
            return lineterminator.join([",path,label", "7,a.jpg,2.0", "3,b.jpg,", ""])

    monkeypatch.chdir(touch(tmp_path, ["a.jpg", "b.jpg"]))
    assert labelled(Frame()) == {"a.jpg": 2, "b.jpg": -1}


class Items(list):
    def __init__(self, labels, **attributes):
        super().__init__((Image.new("L", (4, 4), at), label) for at, label in enumerate(labels))
        vars(self).update(attributes)


def meant(dataset, classes=CLASSES, reporter=None, column=None):
    options = ReadOptions(label_column=column)
    images = open_images(dataset, classes, False, reporter or Reporter(quiet=True), options=options)
    return [[*images.classes, None][at] for at in images.labels[images.listed_order]]


@pytest.mark.parametrize(
    "form",
    [
        lambda at: np.array([at]),
        lambda at: torch.tensor([float(at)]),
        lambda at: [[at]],
        np.eye(3).__getitem__,
    ],
    ids=["array", "floats", "nested", "one-hot"],
)
def test_a_label_may_come_in_an_array(form):
    assert meant(Items(map(form, (2, 0, 1)))) == ["mug", "back_pack", "bike"]


def test_a_datasets_gaps_are_no_labels_and_its_measurements_are_refused():
    assert meant(Items([np.array(["mug"]), float("nan"), "NA", -1])) == ["mug", None, None, None]
    with pytest.raises(InputError, match="needs a class"):
        meant(Items(["mug", "bike", "None"]), None)
    for label in (0.5, [1, 1, 0]):
        with pytest.raises(InputError, match="must be a class's name or number"):
            meant(Items([label]))


@pytest.mark.parametrize("listed_classes", [CLASSES, CLASSES[:2], None])
def test_class_to_idx_numbers_the_items(listed_classes):
    items = Items([0, 1, 2], classes=listed_classes, class_to_idx={"back_pack": 2, "bike": 0, "mug": 1})
    assert meant(items) == meant(items, None) == ["bike", "mug", "back_pack"]
    assert meant(Subset(items, [2, 0])) == ["back_pack", "bike"]


def test_renamed_and_merged_classes_keep_their_meaning(tmp_path):
    class Merged(ImageFolder):
        def find_classes(self, _):
            return CLASSES, {"back_pack": 1, "bike": 0, "mug": 1}

    folder = ImageFolder(write_images(tmp_path, (1, 1, 1)))
    assert meant(Merged(tmp_path)) == CLASSES
    folder.classes = ["bag", "cycle", "cup"]
    assert meant(folder, ["cup", "bag", "cycle"]) == folder.classes


def test_a_transform_that_renumbers_keeps_the_names_and_one_that_merges_does_not(tmp_path):
    write_images(tmp_path, (1, 1, 1))
    assert meant(ImageFolder(tmp_path, target_transform=lambda at: 2 - at)) == CLASSES
    merged = ImageFolder(tmp_path, target_transform=lambda at: int(at != 1))
    assert meant(merged, ["outdoors", "indoors"]) == ["indoors", "outdoors", "indoors"]
    assert meant(merged, None) == ["1", "0", "1"]
    for dataset in (merged, Items([1, 2, 0], classes=CLASSES, targets=torch.arange(3))):
        with pytest.raises(InputError, match="has the label 1, but the dataset stores it as 0, 'back_pack'"):
            meant(dataset)


def test_classes_of_another_target_are_not_taken_for_the_items(tmp_path):
    (tmp_path / "oxford-iiit-pet/annotations").mkdir(parents=True)
    (tmp_path / "oxford-iiit-pet/images").mkdir()
    lines = ["Bengal_1 1 1 1", "Birman_1 2 1 2", "pug_1 3 2 1"]
    (tmp_path / "oxford-iiit-pet/annotations/trainval.txt").write_text("\n".join(lines))
    for at, line in enumerate(lines):
        Image.new("L", (4, 4), 50 * at).save(tmp_path / f"oxford-iiit-pet/images/{line.split()[0]}.jpg")
    assert meant(OxfordIIITPet(tmp_path), None) == ["Bengal", "Birman", "Pug"]
    assert meant(OxfordIIITPet(tmp_path, target_types="binary-category"), None) == ["Cat", "Cat", "Dog"]
    with pytest.raises(InputError, match="first classes, or another target"):
        meant(Items([0, 0, 1], classes=CLASSES), None)
    meant(Items([0, 0, 1], classes=CLASSES), reporter=(reporter := Reporter(quiet=True)))
    assert "another target" in reporter.warnings[0]
    with pytest.raises(InputError, match="have no number 3"):
        meant(Items([0, 3], classes=CLASSES))


def test_label_column_names_the_key_of_a_datasets_items():
    items = [{"img": image, "coarse_label": 0, "fine_label": label} for image, label in Items([2, 1])]
    assert meant(items, column="fine_label") == ["mug", "bike"]
    with pytest.raises(InputError, match="--label-column names their column"):
        meant(items, None)
    with pytest.raises(InputError, match="one of img, coarse_label, fine_label"):
        meant(items, column="fine")
