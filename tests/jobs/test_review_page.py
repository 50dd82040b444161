"""`review`: its server, and the labels' way into `review.csv`."""

import csv
import errno
import http.client
import itertools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import timm
import torch

import audoformer
from audoformer import InputError
from audoformer.reporting import Reporter
from audoformer.reports.labelling import Labelling
from audoformer.reports.server import ReviewServer
from audoformer.reports.stored_run import StoredRun
from tests.jobs import test_review
from tests.jobs.test_review import ONE_PASS, fill, listed
from tests.support import CLASSES, QUICK, TINY

photos, finished, run = test_review.photos, test_review.finished, test_review.run
HOSTILE = ['<img src=x onerror="document.title=1">', "=1+1", "</script> {{ 7*7 }}"]


def ask(url, route="", body=None, **headers):
    place = urlsplit(url)
    with closing(http.client.HTTPConnection(place.netloc, timeout=30)) as connection:
        headers = {"Origin": f"http://{place.netloc}"} | headers
        sent = {name: value for name, value in headers.items() if value}
        connection.request("GET" if body is None else "POST", place.path + route, body, sent)
        response = connection.getresponse()
        return response.status, response.read()


class Tab:
    """What the page's script does."""

    def __init__(self, url, run):
        self.url, self.names, self.state = url, StoredRun(run).names, {"step": "check"}
        self.send()

    def send(self, **request):
        reply = json.loads(ask(self.url, "step", json.dumps({"step": self.state["step"]} | request))[1])
        self.state = self.state if "error" in reply else reply
        return reply.get("error")

    def truth(self):
        return CLASSES.index(Path(self.names[self.state["image"]]).parent.name)

    def label(self, count=1, label=None):
        given = []
        while len(given) < count and self.state["image"] is not None:
            given.append([self.state["image"], self.truth() if label is None else label])
            assert self.send(label=given[-1]) is None
        return given


@contextmanager
def serving(run, port=0):
    with ReviewServer(Labelling(StoredRun(run), Reporter(quiet=True)), port) as server:
        (thread := threading.Thread(target=server.serve_forever, args=[0.02])).start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@pytest.fixture
def tab(run):
    with serving(run) as server:
        yield Tab(server.url, run)


def labels(run):
    return [label for _, label in map(dict.values, listed(run)) if label]


def rename_classes(run, names):
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"class_names": names}))


def next_command(run, **answer):
    with serving(run) as server:
        (tab := Tab(server.url, run)).label(4, **answer)
        tab.send(step="adapt")
        return tab.state["next"]


def test_a_sitting_checks_then_teaches_and_its_command_adapts_with_every_label(run, tab, command):
    while tab.state["step"] == "check":
        assert tab.state["check"]["verdict"] == "undecided"
        tab.label()
    checked = audoformer.check(run)
    assert checked.verdict == "better" and tab.state["check"]["sentence"] == str(checked)
    taught = tab.label(100)
    assert len(taught) > 15 and tab.state["step"] == "adapt"
    assert audoformer.check(run) == checked == audoformer.check(run, more=1000, quiet=True)
    assert len({row["path"] for row in listed(run)}) == len(listed(run))
    assert command(tab.state["next"][1].removeprefix("audoformer-train"))[0] == 0
    again, first = StoredRun(run.with_name("run-labelled")), StoredRun(run)
    assert again.trained_on.sum() == checked.labelled + len(taught)
    assert again.summary.scored_images == 180 - again.trained_on.sum()
    assert (again.labels == first.labels)[~again.trained_on].all()
    assert all(
        again.summary.inputs[key] == first.summary.inputs[key] for key in ("model", "images", "epochs")
    )


def test_the_command_of_a_run_without_labels_scores_nothing(tmp_path, source_model, finished, command):
    data = finished[0] / "predictions.csv"
    audoformer.adapt(source_model, data, tmp_path / "run", label_column="none", **QUICK)
    line = next_command(tmp_path / "run")[1]
    assert "--unknown" not in line and "--epochs" not in line
    assert command(line.removeprefix("audoformer-train"))[0] == 0
    again = StoredRun(tmp_path / "run-labelled").summary
    assert (again.images, again.scored_images) == (180, 0)


def test_answers_of_no_class_turn_unknown_on_and_are_used(run, tab, command):
    tab.label(3)
    tab.label(2, label=-1)
    tab.send(step="adapt")
    advice, line = tab.state["next"]
    assert "your 5 labels" in advice and " --unknown " in line and " --epochs 0 " in line
    assert command(line.removeprefix("audoformer-train"))[0] == 0
    assert StoredRun(run.with_name("run-labelled")).trained_on.sum() == 5


def test_a_private_file_stays_private_and_so_does_the_token(run):
    (run / "review.csv").chmod(0o600)
    next_command(run)
    audoformer.check(run, more=5, quiet=True)
    assert {(run / name).stat().st_mode & 0o777 for name in ("review.csv", ".review-progress")} == {0o600}


def test_a_label_that_was_blanked_between_sittings_stays_blank(run):
    with serving(run) as server:
        first, _ = Tab(server.url, run).label(2)
    kept = {listed(run)[0]["path"]: labels(run)[0]}
    fill(run, lambda path: kept.get(path, ""))
    with serving(run) as server:
        last = Tab(server.url, run).state["last"]
    assert labels(run) == list(kept.values()) and [last["image"], last["label"]] == first


def test_a_copy_of_the_run_has_its_own_address(run, tmp_path):
    with serving(run) as server, serving(shutil.copytree(run, tmp_path / "copy")) as other:
        assert server.token != other.token


def test_an_undecided_check_draws_further_images(run):
    fill(run, lambda _: "none")
    with serving(run) as server:
        Tab(server.url, run).label(3, label=-1)
    assert audoformer.check(run).labelled == len(listed(run)) == 33


def test_the_command_repeats_the_settings_and_earlier_labels_from_any_folder(
    tmp_path, monkeypatch, photos, command
):
    (home := tmp_path / "it's $HOME; ok").mkdir()
    monkeypatch.chdir(home)
    torch.save(timm.create_model("test_vit", num_classes=3).state_dict(), "weights.pth")
    Path("names.txt").write_text("\n".join(CLASSES))
    settings = {
        "backbone": "test_vit",
        "classes": "names.txt",
        "seed": 3,
        "unknown": True,
        "resize": "squash",
    }
    shutil.copytree(photos, "few", ignore=lambda _, names: names[3:])
    audoformer.adapt("weights.pth", photos, "run", labels="few", **settings, **ONE_PASS)
    monkeypatch.chdir(tmp_path)
    line = next_command(home / "run")[1]
    words = subprocess.check_output(
        ["sh", "-c", line.replace("audoformer-train", "printf '%s\\n'", 1)], text=True
    )
    assert command(shlex.join(words.splitlines()))[0] == 0
    first, again = (StoredRun(home / name).summary for name in ("run", "run-labelled"))
    assert {key for key, value in first.inputs.items() if again.inputs[key] != value} == {
        "classes",
        "labels",
        "given_labels",
    }
    assert again.health["evidence"]["labels"] == 9 + 4


def test_overwriting_the_run_keeps_the_labels_and_ends_the_sitting(run, tab, source_model, photos):
    tab.label(3)
    filled = (run / "review.csv").read_bytes()
    audoformer.adapt(source_model, photos, run, labels=run / "review.csv", overwrite=True, **ONE_PASS)
    assert "another run" in tab.send(label=[tab.state["image"], 0])
    assert (run / "review-filled-1.csv").read_bytes() == filled and not labels(run)
    assert f"--labels {run}/review-filled-1.csv --labels {run}/review.csv" in next_command(run)[1]


@pytest.mark.parametrize("live", ["model", "data"])
def test_a_run_from_python_objects_is_told_what_to_do(tmp_path, source_model, photos, live):
    from torchvision.datasets import ImageFolder

    torch.manual_seed(0)
    module = timm.create_model("vit_tiny_patch16_224", num_classes=3, **TINY)
    given = (module, photos / "mug") if live == "model" else (source_model, ImageFolder(photos))
    audoformer.adapt(*given, tmp_path / "a", **ONE_PASS)
    with serving(tmp_path / "a") as server:
        (tab := Tab(server.url, tmp_path / "a")).send(step="teach")
        assert ask(server.url, f"image/{tab.state['image']}")[0] == 200
    advice, line = next_command(tmp_path / "a", label=0)
    assert not line and f"labels='{tmp_path}/a/review.csv'" in advice


@pytest.mark.parametrize(("encoding", "separator"), [("utf-8-sig", ";"), ("utf-16", "\t"), ("utf-8", ",")])
def test_a_spreadsheets_own_columns_rows_and_form_stay(run, tab, encoding, separator):
    def rows():
        with (run / "review.csv").open(encoding=encoding, newline="") as file:
            return [[cell.lstrip("\ufeff") for cell in row] for row in csv.reader(file, delimiter=separator)]

    paths = [row["path"] for row in listed(run)]
    saved = [["note", "Label", "path", "who"], ["two\nlines, é;", "bike", "/mine/own.jpg", 'a "b"'], []]
    saved += [["x\ny", "", path, "me"] for path in paths[::-1]][:-1]
    with (run / "review.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows(saved)
    first, second = (CLASSES[label] for _, label in tab.label(2))
    saved[-1][1] = second
    assert rows() == [*saved, ["", first, paths[0], ""]]


@pytest.mark.parametrize(
    ("names", "by_number"),
    [
        *itertools.product([["1", "2", "3"], HOSTILE], [False, True]),
        (["2.0", "1.0", "0.0"], False),
        (["none", "?", "-3"], False),
    ],
    ids=str,
)
def test_any_class_name_is_read_back_as_its_class(run, names, by_number):
    from audoformer.data.checking import ReadOptions
    from audoformer.data.given_labels import NONE_OF_THE_CLASSES, read_given_labels

    rename_classes(run, names)
    if by_number:
        fill(run, lambda _: 0, paths=[listed(run)[-1]["path"]])
    with serving(run) as server:
        tab = Tab(server.url, run)
        for label in (1, -1, 2, 0):
            tab.label(label=label)
    read = read_given_labels(run / "review.csv", names, False, ReadOptions(), Reporter(quiet=True))
    assert list(read.by_digest.values()) == [0] * by_number + [1, NONE_OF_THE_CLASSES, 2, 0]
    assert audoformer.check(run).labelled == 4 + by_number and not any(
        cell[0] in "=-" for cell in labels(run)
    )


def test_an_older_copy_loses_no_label_and_a_deliberate_edit_stands(run, tab):
    tab.label(2)
    older = (run / "review.csv").read_bytes()
    tab.label(3)
    whole = labels(run)
    for damage in (lambda file: file.write_bytes(older), Path.unlink):
        damage(run / "review.csv")
        assert tab.send() is None and labels(run) == whole
    edited = dict(zip((row["path"] for row in listed(run)), ["", "none", *whole[2:4], "?"], strict=False))
    fill(run, lambda path: edited.get(path, ""))
    assert tab.send() is None and labels(run) == [whole[0], *list(edited.values())[1:]]


def test_an_older_copy_brings_back_no_label_that_was_undone(run, tab):
    (image, _), (other, _) = tab.label(2, label=0)
    older = (run / "review.csv").read_bytes()
    assert tab.send(undo=[other, 0]) is tab.send(undo=[image, 0]) is tab.send(label=[image, 2]) is None
    (run / "review.csv").write_bytes(older)
    assert tab.send() is None and labels(run) == ["mug"]


def test_an_image_that_was_replaced_is_not_shown_for_the_old_one(tmp_path, source_model, target_images):
    photos = shutil.copytree(target_images / "mug", tmp_path / "photos")
    audoformer.adapt(source_model, photos, tmp_path / "run", **ONE_PASS)
    stored = StoredRun(tmp_path / "run")
    shutil.copy(stored.names[1], stored.names[0])
    assert stored.picture(0) is None and stored.picture(1) is not None


def test_an_older_copy_is_mended_with_no_tab_open(run):
    labelling = Labelling(StoredRun(run), Reporter(quiet=True))
    with ReviewServer(labelling, 0) as server:
        older = (run / "review.csv").read_bytes()
        server.answer({"step": "check", "label": [labelling.run.review_order[0], 2]})
        (run / "review.csv").write_bytes(older)
        for expected in ([], ["mug"]):
            server.service_actions()
            assert labels(run) == expected


def test_a_second_tab_neither_replaces_nor_undoes_the_firsts_label(run, tab):
    other = Tab(tab.url, run)
    ((image, _),) = tab.label(label=0)
    assert "meanwhile" in other.send(label=[image, 1]) and other.send(undo=[image, 1]) is None
    other.label(label=2)
    assert labels(run) == ["back_pack", "mug"]
    assert tab.send(undo=[image, 0]) is None and labels(run) == ["mug"]


def test_a_full_disk_or_a_broken_file_is_reported_and_loses_nothing(run, tab, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    # The idle server must not read the file while this test is halfway through writing it.
    monkeypatch.setattr(Labelling, "watch", lambda _: None)
    tab.label(2)
    saved, answer = (run / "review.csv").read_bytes(), [tab.state["image"], 0]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in tab.send(label=answer) and (run / "review.csv").read_bytes() == saved
    (run / "review.csv").write_bytes(saved + b'"open')
    assert (
        "quote is opened" in tab.send(label=answer) and (run / "review.csv").read_bytes() == saved + b'"open'
    )
    (run / "review.csv").write_bytes(saved + b"mine.jpg,mugg")
    assert (
        tab.send(label=answer) is None
        and "'mugg' is not one" in tab.state["problem"]
        and len(labels(run)) == 4
    )


def test_only_its_own_page_is_answered_and_only_with_the_runs_images(run):
    with serving(run) as server:
        url, label = server.url, json.dumps({"step": "check", "label": [0, 0]})
        guessed = url.replace(server.token, "0" * 32)
        assert server.socket.getsockname()[0] == "127.0.0.1"
        refused = [
            ask(guessed),
            ask(guessed, "image/0"),
            ask(guessed, "step", label),
            ask(url, Host="site.test"),
        ]
        refused += [ask(url, "step", label, Origin=origin) for origin in (None, "null", "http://site.test")]
        refused += [ask(url, "step", label, Host="site.test", Origin="http://site.test")]
        assert {status for status, _ in refused} == {403}
        routes = "image/180", "image/-1", "image/../config.json", "../review.csv", "review.csv"
        assert {ask(url, route)[0] for route in routes} == {404} and ask(url, "image/179")[0] == 200
        wrong = [
            json.dumps({"step": "check", "label": bad}) for bad in ([180, 0], [0, 3], [0, "mug"], [0.0, 1], 5)
        ]
        assert {ask(url, "step", body)[0] for body in (*wrong, "[]", "{", '{"step": "x"}')} == {400}
        with pytest.raises(InputError, match="Cannot listen"):
            audoformer.review(run, port=server.server_address[1], browser=False)
    assert not labels(run)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_the_command_prints_its_address_and_stopping_it_loses_nothing(run, stop):
    line = [sys.executable, "-m", "audoformer", "review", run, "--no-browser"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            Tab(process.stdout.readline().strip(), run).label(3)
        finally:
            process.send_signal(stop)
        ending = process.stdout.read()
    assert audoformer.check(run).labelled == 3
    assert stop == signal.SIGKILL or (process.returncode == 0 and "\naudoformer-train adapt" in ending)


@pytest.mark.parametrize("version", [1, 2])
def test_runs_of_earlier_formats_can_be_reviewed(tmp_path, monkeypatch, version):
    with tarfile.open(Path(__file__).parents[1] / f"stored/version_{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="source model"):
        audoformer.review("source")
    advice, line = next_command(Path("adapted"), label=0)
    assert audoformer.check("adapted").labelled == len(labels(Path("adapted"))) > 0
    assert "labels=" in advice if version == 1 else f"--model {tmp_path}/source " in line
