"""The write guard itself: what proves a file ours, and the atomic switch."""

import errno
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from audoformer import InputError
from audoformer.reporting import Reporter
from audoformer.runs.destination import Destination
from audoformer.runs.destination.ledger import INTERIM, LEDGER

OLD = {"config": b"old config", "weights": b"old weights", "stale": b"old extra"}
NEW = {"config": b"new config", "weights": b"new weights", "deep/added": b"new extra"}
# It forks before each attempt, and the child is killed just before its nth change to the disk.
KILLER = f"""
import itertools, os, signal, sys
from pathlib import Path
from audoformer.runs.destination import Destination

for moment in itertools.count():
    destination = Destination(Path(sys.argv[1], str(moment)), "test")
    destination.write({OLD})
    if child := os.fork():
        if os.waitpid(child, 0)[1]:
            continue
        break
    changes = itertools.count()
    watched = {{"os.rename", "os.remove", "os.link", "os.symlink", "os.rmdir"}}
    kill = lambda: os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(lambda event, _: event in watched and next(changes) == moment and kill())
    destination.write({NEW}, obsolete=["stale"])
    os._exit(0)
"""


def guard(folder, kind="test", **options):
    return Destination(folder, kind, reporter=Reporter(quiet=True), **options)


def held(folder):
    """What any program reads there."""
    return {name: (folder / name).read_bytes() for name in OLD | NEW if (folder / name).exists()}


def visible(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name not in (LEDGER, INTERIM)}


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="it forks and kills")
def test_a_kill_at_any_moment_leaves_the_old_set_or_the_new(tmp_path):
    subprocess.run([sys.executable, "-c", KILLER, tmp_path], check=True)
    folders = sorted(tmp_path.iterdir(), key=lambda folder: int(folder.name))
    assert [files for files, _ in itertools.groupby(map(held, folders))] == [OLD, NEW]
    for folder in folders:
        before = held(folder)
        guard(folder).require(OLD | NEW | before)
        guard(folder).write({"other": b"x"})
        assert held(folder) == before
        files = [file for file in folder.rglob("*") if not file.is_dir() and file.lstat().st_size]
        left = {str(file.relative_to(folder)) for file in files if ".audoformer-" not in str(file)}
        assert left == {*before, "other"} and not any((folder / name).is_symlink() for name in left)
        assert not [file for file in folder.glob(".*/*/*") if file.is_file()]


def test_without_links_two_sets_are_still_never_mixed(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    seen, replace = [], Path.replace
    guard(tmp_path).write(OLD)
    monkeypatch.setattr(Path, "symlink_to", unsupported)
    monkeypatch.setattr(Path, "replace", lambda *files: (replace(*files), seen.append(held(tmp_path))))
    guard(tmp_path).write(NEW, obsolete=["stale"])
    assert held(tmp_path) == NEW and len(seen) == 3
    assert all(files.get("weights", b"new").startswith(b"new") for files in seen)


def test_two_writers_of_one_file_leave_one_whole(tmp_path):
    with guard(tmp_path).replacing("p.csv") as (first,), first.open("wb", buffering=0) as file:
        file.write(b"first ")
        guard(tmp_path).write({"p.csv": b"second"})
        assert (tmp_path / "p.csv").read_bytes() == b"second"
        file.write(b"whole")
    assert visible(tmp_path) == {"p.csv": b"first whole"}


def test_two_switches_in_one_folder_do_not_interleave(tmp_path, monkeypatch):
    replace = Path.replace

    def interrupted(*files):
        monkeypatch.setattr(Path, "replace", replace)
        with pytest.raises(InputError, match="Another run is writing"):
            guard(tmp_path).write(OLD)
        return replace(*files)

    monkeypatch.setattr(Path, "replace", interrupted)
    guard(tmp_path).write(NEW)
    assert held(tmp_path) == NEW and Path.replace is replace


@pytest.mark.parametrize("kind", ["link", "dangling link", "file"])
def test_what_stands_in_the_ledgers_place_is_not_written_through(tmp_path, kind):
    (out := tmp_path / "out").mkdir()
    mine = out / LEDGER if kind == "file" else tmp_path / "mine"
    if kind != "dangling link":
        mine.write_text("mine" * (kind == "file"))
    if kind != "file":
        (out / LEDGER).symlink_to(mine)
    for content in (b"old", b"new"):
        guard(out).write({"a": content})
    assert sorted(file.name for file in out.iterdir()) == [LEDGER, f"{LEDGER}-kept-1", "a"]
    kept = out / f"{LEDGER}-kept-1"
    assert (kept.read_text() if kept.exists() else None) == {"link": "", "file": "mine"}.get(kind)


def test_files_named_like_our_partial_ones_stay(tmp_path):
    mine = [tmp_path / ".a.partial", tmp_path / ".audoformer-partial-0123456789abcdef/new/a"]
    for file in mine:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    guard(tmp_path).write({"a": b"new", "b": b"new"})
    assert [file.read_text() for file in mine] == ["mine"] * 2


@pytest.mark.parametrize("target", ["ours", "nowhere"])
def test_a_link_is_the_users_wherever_it_leads(tmp_path, target):
    guard(tmp_path).write({"a": b"old", "ours": b"old"})
    (tmp_path / "a").unlink()
    (tmp_path / "a").symlink_to(target)
    with pytest.raises(InputError, match="never replaced"):
        guard(tmp_path, overwrite=True).require(["a"])
    guard(tmp_path).write({"a": b"new"})
    assert os.readlink(tmp_path / "a-kept-1") == target  # noqa: PTH115


def test_only_the_same_kind_of_command_replaces_a_file(tmp_path):
    guard(tmp_path).write({"a": b"old"})
    guard(tmp_path).require(["a"])
    with pytest.raises(InputError, match="never replaced"):
        guard(tmp_path, "another").require(["a"])


def test_removing_deletes_only_what_is_as_we_wrote_it(tmp_path):
    guard(tmp_path).write(dict.fromkeys(("ours", "edited", "read"), b"old"))
    for name in ("edited", "edited-kept-1", "foreign"):
        (tmp_path / name).write_text(name)
    guard(tmp_path, inputs=[tmp_path / "read"]).remove(["ours", "edited", "foreign", "read"])
    kept = {"edited-kept-1": b"edited-kept-1", "edited-kept-2": b"edited"}
    assert visible(tmp_path) == kept | {"foreign": b"foreign", "read": b"old"}


def test_a_log_stays_ours_until_someone_else_writes_in_it(tmp_path):
    guard(tmp_path).write({"log": b"1\n"})
    guard(tmp_path).append("log", ["1\n", "2\n"])
    guard(tmp_path).require(["log"])
    (tmp_path / "log").write_text("1\n2\nmine\n")
    guard(tmp_path).append("log", ["1\n", "2\n", "3\n"])
    assert visible(tmp_path) == {"log": b"1\n2\n3\n", "log-kept-1": b"1\n2\nmine\n"}


@pytest.mark.parametrize("filled", [False, True])
def test_adding_to_a_shared_file_does_not_make_the_users_part_ours(tmp_path, filled):
    guard(tmp_path).write({"review": b"a,"})
    (tmp_path / "review").write_bytes(b"a," + b"mug" * filled)
    guard(tmp_path).amend("review", lambda content: content + b" b,")
    guard(tmp_path).write({"review": b"c,"})
    assert visible(tmp_path) == {"review": b"c,"} | ({"review-kept-1": b"a,mug b,"} if filled else {})


def test_a_file_keeps_its_mode_when_it_is_replaced_or_amended(tmp_path):
    guard(tmp_path).write(OLD)
    (tmp_path / "config").chmod(0o600)
    (tmp_path / "weights").chmod(0o664)
    guard(tmp_path).write(NEW)
    for name in ("config", "weights"):
        guard(tmp_path).amend(name, bytes.upper)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("config", "weights")] == [0o600, 0o664]


def test_a_subfolder_goes_with_its_last_file(tmp_path):
    guard(tmp_path).write(dict.fromkeys(("pictures/a/1", "pictures/b/1", "other"), b"old"))
    (tmp_path / "pictures/b/mine").write_text("mine")
    guard(tmp_path).write({"new": b"new"}, obsolete=guard(tmp_path).written_in("pictures"))
    assert sorted(file.name for file in tmp_path.rglob("*")) == [
        LEDGER,
        "b",
        "mine",
        "new",
        "other",
        "pictures",
    ]


def test_a_ledger_that_was_cut_short_takes_further_lines(tmp_path):
    guard(tmp_path).write({"a": b"old"})
    with (tmp_path / LEDGER).open("a") as file:
        file.write("test 01")
    for content in (b"new", b"newer"):
        guard(tmp_path).write({"a": content})
    assert visible(tmp_path) == {"a": b"newer"}
