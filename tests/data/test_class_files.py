import json

import pytest

from audoformer import InputError
from audoformer.data.class_files import read_class_names, read_class_prompts, read_shares

CLASSES = [
    "backpack, back pack, knapsack",
    "mug",
    "crane (2)",
    "crane (3)",
    "laptop, laptop computer",
    "notebook",
]
RENAMED = {CLASSES[0]: "bag", CLASSES[4]: "laptop", "notebook": "laptop", "mug": "mug"}


def written(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return str(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("c.txt", "backpack: bag\nlaptop\nnotebook: laptop\nmug\n", "utf-8"),
        (
            "c.txt",
            "# ours\r\nbackpack, back pack, knapsack = bag\r\n\r\n4\tlaptop\r\n Notebook : Laptop\r\n1",
            "utf-16",
        ),
        (
            "c.csv",
            'class,new name\n"backpack, back pack, knapsack",bag\nlaptop,\n5,laptop\nmug\n,\n',
            "utf-8-sig",
        ),
        ("c.csv", ",old,new\n0,backpack,bag\n1,laptop,\n2,notebook,laptop\n3,mug,", "utf-8"),
        (
            "c.csv",
            "class,n,new name,note\nbackpack,3,bag,x\nlaptop,1,,\nnotebook,2,laptop,y\nmug,4,,z",
            "utf-8",
        ),
        ("c.csv", "backpack,bag,big\nlaptop,,\nnotebook,laptop,small\nmug", "utf-8"),
        ("c.csv", "0,1\nbackpack,bag\nlaptop,\nnotebook,laptop\nmug,", "utf-8"),
        ("c.json", '{"backpack":"bag",\n\t"laptop":"","notebook":"laptop","mug":"mug"}', "utf-8"),
        ("c.yaml", "backpack: 'bag'\nlaptop  # also below\nnotebook: \"laptop\" # merged\nmug", "utf-8"),
        ("c.csv", "sep=;\rback pack;bag\rlaptop, laptop computer;laptop\rnotebook;laptop\rmug;;", "utf-8"),
    ],
)
def test_classes_are_kept_renamed_and_merged(tmp_path, name, text, encoding):
    names = read_class_names(written(tmp_path, name, text, encoding), CLASSES)
    assert list(names.items()) == list(RENAMED.items())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.txt", "mug: 3\nnotebook: 1\nlaptop: 0"),
        ("s.yaml", "mug: 75%\nnotebook: 25 %\n"),
        ("s.csv", "Class;Share\r\nmug;0,75\r\nnotebook;0,25\r\n"),
        ("s.csv", ",count\n1,3,0\n5,1,2\n"),
        ("s.csv", "count,class\n3,mug\n1,notebook\n"),
        ("s.csv", ",label,count\n0,mug,3\n1,notebook,1\n"),
        ("s.csv", ",count\nmug,3\nnotebook,1\n"),
        ("s.csv", ",count\n1,3\n5,1\n"),
        ("s.csv", "class,count,percent\nmug,3,75%\nnotebook,1,25%\n"),
        ("s.csv", "class_id,class,where,share\n0,mug,desk,.75\n1,notebook,bag,.25\n"),
        ("s.csv", "mug,3,most\nnotebook,1,few\n"),
        ("s.csv", ",0\nmug,3\nnotebook,1\n"),
        ("s.csv", "label,0\nmug,3\nnotebook,1\n"),
        ("s.csv", ",0,1\n0,mug,3\n1,notebook,1\n"),
        ("s.json", '{"mug": 3, "notebook": 1}'),
        ("s.tsv", "mug\t3e3\nnotebook\t1 000\n"),
    ],
)
def test_shares_may_be_counts_or_percentages(tmp_path, name, text):
    assert read_shares(written(tmp_path, name, text), CLASSES).tolist() == [0, 0.75, 0, 0, 0, 0.25]


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_class_names, "mug\nnote", "line 2: .*no class 'note'. Did you mean 'notebook'"),
        (read_class_names, "mug\ncrane", "line 2: .*Write 2 for 'crane .2.', 3 for"),
        (read_class_names, "mug\nlaptop\nMug: cup", "line 3: .*on line 1"),
        (read_class_names, "mug: a\nlaptop: a", "two classes"),
        (read_shares, "mug: 1\nlaptop", "line 2: .*a share"),
        (read_shares, "mug: -1", "line 1: .*0 or more"),
        (read_shares, "Stock in May\nmug: 1", "line 1: .*Start a title or a remark with #"),
        (read_shares, "mug: nan", "line 1"),
        (read_shares, "mug: 1,200", "line 1: .*thousands or a decimal"),
        (read_shares, "mug: 500\nlaptop: 1.200", "line 2: .*thousands or a decimal"),
        (read_shares, "mug: 50%\nlaptop: 0.5", "mixes"),
        (read_shares, "mug: 25%\nlaptop: 25%", "add up to 50%"),
        (read_shares, "mug: 0", "no class a share"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, read, text, message):
    with pytest.raises(InputError, match=rf"bad\.txt: .*{message}"):
        read(written(tmp_path, "bad.txt", text), CLASSES)


@pytest.mark.parametrize("heading", [",class", ",0", "id,name"])
def test_row_numbers_beside_classes_rename_nothing(tmp_path, heading):
    file = written(tmp_path, "c.csv", f"{heading}\n0,mug\n1,notebook\n")
    assert read_class_names(file, CLASSES) == {"mug": "mug", "notebook": "notebook"}


@pytest.mark.parametrize(
    ("name", "text"),
    [("c.txt", "mug\npen\n"), ("c.txt", "0: mug\n1: pen"), ("c.csv", "index,class\n0,mug\n1,pen\n")],
)
def test_a_model_without_names_can_be_given_them(tmp_path, name, text):
    assert read_class_names(written(tmp_path, name, text), ["0", "1"]) == {"0": "mug", "1": "pen"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.csv", "0\nmug\nnotebook"),
        ("c.csv", "class,count\nmug,30\nnotebook,10"),
        ("c.csv", "id,class,count,notes\n7,mug,30,white\n8,notebook,10,"),
        ("c.json", '{"notebook": 1, "mug": 0}'),
        ("c.json", '{"label2id": {"notebook": "1", "mug": "0"}}'),
        ("c.yaml", "nc: 2\nnames: ['mug', 'notebook']"),
    ],
)
def test_counts_remarks_and_numbers_rename_nothing(tmp_path, name, text):
    names = read_class_names(written(tmp_path, name, text), CLASSES)
    assert list(names.items()) == [("mug", "mug"), ("notebook", "notebook")]


@pytest.mark.parametrize("nameless", ["{}", "LABEL_{}"])
@pytest.mark.parametrize(
    "names", [list("lkjihgfedcba"), sorted(map(str, range(12)))], ids=["words", "numbers"]
)
def test_label_maps_name_the_rows_in_the_heads_order(tmp_path, names, nameless):
    id2label = {str(at): name for at, name in enumerate(names)}
    files = {
        "lines.txt": "\n".join(names),
        "printed list.txt": repr(names).replace(", ", ",\n "),
        "printed dict.txt": repr(dict(enumerate(names))).replace(", ", ",\n "),
        "list.json": json.dumps(names),
        "config.json": json.dumps({"id2label": id2label}, sort_keys=True),
        "class_to_idx.json": json.dumps({name: names.index(name) for name in reversed(names)}),
        "data.yaml": "names:\n" + "".join(f"  {at}: {name}\n" for at, name in id2label.items()),
        "table.csv": "class,id\n" + "".join(f"{id2label[at]},{at}\n" for at in sorted(id2label)),
    }
    if names[0].isdecimal():
        del files["table.csv"]  # whose `class` column then holds rows
    classes = list(map(nameless.format, range(12)))
    for file, text in files.items():
        found = read_class_names(written(tmp_path, file, text), classes)
        assert list(found.items()) == list(zip(classes, names, strict=True)), file


@pytest.mark.parametrize("text", ["bike 1\nmug 0", "1 bike\n0 mug", "bike,2\nmug,1"])
def test_names_whose_numbers_give_another_order_are_refused(tmp_path, text):
    with pytest.raises(InputError, match="another order"):
        read_class_names(written(tmp_path, "c.txt", text), ["0", "1"])
    assert read_class_names(written(tmp_path, "c.txt", "type 1\ntype 2"), ["0", "1"])["0"] == "type 1"


def test_shares_under_several_unknown_headings_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"train, test\. Rename the one to use to `share`"):
        read_shares(written(tmp_path, "s.csv", "class,train,test\nmug,3,1\nlaptop,1,3"), CLASSES)


def test_an_open_quote_is_refused_with_its_line(tmp_path):
    with pytest.raises(InputError, match="line 2: a quote"):
        read_class_names(written(tmp_path, "c.csv", 'mug\nlaptop,"pc\nnotebook,pc\n'), CLASSES)


@pytest.mark.parametrize(
    "text", ["1: ant\n2: bee\n3: cat", "0: cat\n1: ant\n2: bee", '{"1": "ant", "2": "bee"}']
)
def test_numbers_that_are_not_the_models_are_refused(tmp_path, text):
    with pytest.raises(InputError, match=r"the model's '(ant' is row 0|cat' is row 2), not"):
        read_class_names(written(tmp_path, "c.txt", text), ["ant", "bee", "cat", "dog"])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("0: ant\n1: ant\n2: ant\n3: dog", ["ant", "ant", "ant", "dog"]),
        ("1: ant\n2: ant\n3: ant\nant\n4: other", ["ant"] * 4 + ["other"]),
        ("ant: bee\nbee: ant", ["bee", "ant"]),
    ],
)
def test_a_class_may_take_anothers_name_on_purpose(tmp_path, text, names):
    classes = ["ant", "bee", "cat", "dog", "elk"]
    assert list(read_class_names(written(tmp_path, "c.txt", text), classes).values()) == names


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", "notebook: 1\nmug: 0\n"),
        ("c.yml", "class_to_idx:\n  notebook: 1\n  mug: 0\n"),
        ("c.txt", "notebook: 1\nmug: 0\n"),
        ("c.txt", "{'notebook': 1, 'mug': 0}"),
        ("c.csv", "notebook,1\nmug,0\n"),
        ("c.json", '{"class": {"0": "mug", "1": "notebook"}, "count": {"0": 3, "1": 1}}'),
        ("c.json", '[{"id": 0, "name": "mug"}, {"id": 1, "name": "notebook"}]'),
    ],
)
def test_a_number_after_a_class_is_its_position_and_never_its_name(tmp_path, name, text):
    file = written(tmp_path, name, text)
    expected = [("mug", "mug"), ("notebook", "notebook")]
    assert list(read_class_names(file, CLASSES).items()) == expected
    assert list(read_class_prompts(file).items()) == expected


@pytest.mark.parametrize("text", ["mug: 1\nnotebook: 2", "mug: 0\nnotebook: 0\nlaptop: 1", "mug: 0\nlaptop:"])
def test_numbers_that_are_no_positions_are_refused(tmp_path, text):
    with pytest.raises(InputError, match=r"count the classes from 0.*`class,new name`"):
        read_class_names(written(tmp_path, "c.yaml", text), CLASSES)


def test_a_heading_lets_classes_be_renamed_to_numbers(tmp_path):
    file = written(tmp_path, "c.csv", "class,new name\nmug,7\nnotebook,3")
    assert read_class_names(file, CLASSES) == {"mug": "7", "notebook": "3"}


@pytest.mark.parametrize(
    "heading", ["class\n", "Class names\n", "# ours\nLabels:\n", "class: new name\n", ""]
)
def test_a_heading_is_no_class_of_a_zero_shot_model(tmp_path, heading):
    file = written(tmp_path, "c.txt", f"{heading}old: worn\nnew\nlabel")
    assert read_class_prompts(file) == {"old": "worn", "new": "new", "label": "label"}


@pytest.mark.parametrize(
    "text",
    ['{"count": {"mug": 3, "notebook": 1}}', '[{"class": "mug", "n": 3}, {"class": "notebook", "n": 1}]'],
)
def test_shares_may_be_a_table_in_json(tmp_path, text):
    assert read_shares(written(tmp_path, "s.json", text), CLASSES).tolist() == [0, 0.75, 0, 0, 0, 0.25]


@pytest.mark.parametrize("title", ["Our classes\nMay 2026\n\n", "Values,Values\n"])
def test_a_title_above_a_csvs_heading_is_no_class(tmp_path, title):
    file = written(tmp_path, "c.csv", f"{title}class,new name\nmug,cup\nnotebook,")
    assert (
        read_class_prompts(file) == read_class_names(file, CLASSES) == {"mug": "cup", "notebook": "notebook"}
    )


def test_shares_in_full_width_digits_are_read(tmp_path):
    file = written(tmp_path, "s.txt", "mug: \uff10\uff0e\uff17\uff15\nnotebook: 0.25")
    assert read_shares(file, CLASSES).tolist() == [0, 0.75, 0, 0, 0, 0.25]


def test_a_table_of_shares_without_classes_is_refused(tmp_path):
    with pytest.raises(InputError, match="no column of classes"):
        read_shares(written(tmp_path, "s.csv", "class,share\n,1\n,3"), CLASSES)
