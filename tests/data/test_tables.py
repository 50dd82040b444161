"""Tables in every layout, the class list that a table's numbers count, and the limit on a list's length."""

import json

import pytest

from audoformer import InputError
from audoformer.data import list_files
from audoformer.data.entries import splits_in
from audoformer.data.listing import list_images
from audoformer.reporting import Reporter
from tests.data.test_listing import CLASSES, labelled, touch

RECORDS = [{"path": "a.jpg", "label": "mug"}, {"path": "b.jpg", "label": "bike"}]
JSON_LAYOUTS = {
    "pandas' default": {"path": {"7": "a.jpg", "3": "b.jpg"}, "label": {"3": "bike", "7": "mug"}},
    "indexed by path": {"label": {"a.jpg": "mug", "b.jpg": "bike"}},
    "index": {"0": RECORDS[0], "1": RECORDS[1]},
    "split": {"columns": ["path", "label"], "index": [0, 1], "data": [["a.jpg", "mug"], ["b.jpg", "bike"]]},
    "table": {"schema": {"fields": [{"name": "path"}]}, "data": RECORDS},
    "values": [["a.jpg", "mug"], ["b.jpg", "bike"]],
    "series": {"a.jpg": "mug", "b.jpg": "bike"},
    "lists": {"path": ["a.jpg", "b.jpg"], "label": ["mug", "bike"]},
    "under a key": {"images": RECORDS},
}


def warnings_and_labels(file, classes=CLASSES):
    reporter = Reporter(quiet=True)
    list_images(file, classes, reporter)
    return " ".join(reporter.warnings), list(labelled(file, classes).values())


@pytest.mark.parametrize("layout", JSON_LAYOUTS)
def test_json_is_read_in_every_layout_that_pandas_writes(tmp_path, layout):
    (tmp_path / "l.json").write_text(json.dumps(JSON_LAYOUTS[layout]))
    assert labelled(tmp_path / "l.json") == {"a.jpg": 2, "b.jpg": 1}


def test_a_single_record_is_a_table_of_one_row(tmp_path):
    (tmp_path / "l.jsonl").write_text(json.dumps({**RECORDS[0], "objects": [{"box": [1, 2]}]}))
    assert labelled(tmp_path / "l.jsonl") == {"a.jpg": 2}


def test_label_column_may_be_a_number_where_there_are_headings(tmp_path):
    (tmp_path / "l.csv").write_text("path,coarse,fine\na.jpg,bike,mug")
    assert list_images(tmp_path / "l.csv", CLASSES, label_column="3")[0].label == "mug"


def test_names_win_over_numbers_even_if_the_model_lacks_most_of_them(tmp_path):
    (tmp_path / "l.csv").write_text("path,label,kind\na.jpg,0,mug\nb.jpg,1,pen\nc.jpg,2,yak\nd.jpg,,")
    assert list(labelled(tmp_path / "l.csv").values()) == [2, -1, -1, -1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "mug\nbike\n"),
        ("label2id.json", '{"bike": 1, "mug": 0}'),
        ("id2label.json", '{"1": "bike", "0": "mug"}'),
        ("data.yaml", "nc: 2\nnames: [mug, bike]"),
    ],
)
def test_numbers_count_the_class_list_beside_them(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (tmp_path / "l.txt").write_text("a.jpg 0\nb.jpg 1\nc.jpg -1")
    warnings, labels = warnings_and_labels(tmp_path / "l.txt")
    assert labels == [2, 1, -1] and f"read by {name}" in warnings


def test_class_folders_that_confirm_the_numbers_win_over_a_class_list(tmp_path):
    (tmp_path / "classes.txt").write_text("mug\nbike\nback_pack")
    (tmp_path / "l.txt").write_text("back_pack/a.jpg 0\nmug/b.jpg 2")
    assert warnings_and_labels(tmp_path / "l.txt") == ("", [0, 2])


def test_numbers_that_nothing_confirms_get_a_warning(tmp_path):
    file = tmp_path / "l.csv"
    file.write_text("path,class_index\na.jpg,0\nb.jpg,1")
    assert warnings_and_labels(file) == ("", [0, 1])
    file.write_text("path,label\na.jpg,0\nb.jpg,1")
    warnings, labels = warnings_and_labels(file)
    assert labels == [0, 1] and "0 is 'back_pack'" in warnings
    assert warnings_and_labels(file, ["LABEL_0", "LABEL_1"]) == ("", [0, 1])
    (tmp_path / "classes.txt").write_text("\n".join(CLASSES))
    assert warnings_and_labels(file) == ("", [0, 1])


@pytest.mark.parametrize("ending", ["", "\n"])
@pytest.mark.parametrize(("name", "heading"), [("l.txt", ""), ("l.csv", "path,label\n")])
def test_one_row_past_the_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch, name, heading, ending):
    monkeypatch.setattr(list_files, "MAX_IMAGES", 3)
    (tmp_path / name).write_text(heading + "\n".join(["a.jpg,0"] * 3) + ending)
    assert len(list_images(tmp_path / name)) == 3
    (tmp_path / name).write_text(heading + "\n".join(["a.jpg,0"] * 4) + ending)
    with pytest.raises(InputError, match="limit of 3 lines"):
        list_images(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("trainLabels.csv", {"train"}),
        ("ISIC_2019_Training_Input", {"train"}),
        ("TEST1", {"test"}),
        ("data/validation-00001-of-00004.parquet", {"val"}),
        ("dev.tar", {"val"}),
        ("trainval.txt", {"train", "val"}),
        ("valley.zip", set()),
        ("pretrained", set()),
    ],
)
def test_a_name_mentions_its_splits(name, splits):
    assert splits_in(name) == splits


def test_a_list_never_finds_its_images_in_a_split_of_another_name(tmp_path):
    touch(tmp_path, ["train/a.jpg", "dev/a.jpg", "train.txt"]).joinpath("train.txt").write_text("a.jpg")
    assert [entry.path for entry in list_images(tmp_path / "train.txt")] == [tmp_path / "train/a.jpg"]
