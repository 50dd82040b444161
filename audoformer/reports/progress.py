"""Where the user is in `review`. It is saved, so that a reload or a restart goes on from the same place."""

import hashlib
import json
import os
import secrets
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from audoformer.reports.stored_run import StoredRun
from audoformer.runs.folder import run_destination
from audoformer.runs.names import SUMMARY
from audoformer.runs.review import PROGRESS

STEPS = ("check", "teach", "adapt")


class Move(NamedTuple):
    """What the user did with one image."""

    image: int
    label: int | None
    """A class, -1 for none of them, or None for a skip."""
    step: str


@dataclass
class Progress:
    run_id: str
    """Tells the run from a later one in its folder, and from a copy of the folder."""
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    """The secret in the page's address. It is kept, so that an open tab still works after a restart."""
    step: str = STEPS[0]
    moves: list[Move] = field(default_factory=list)
    """The oldest first. Undo takes back the last."""


def load_progress(run: StoredRun) -> Progress:
    """The saved progress, or a fresh start if there is none for this run."""
    identity = os.fsencode(run.folder.resolve()) + (run.folder / SUMMARY).read_bytes()
    run_id = hashlib.sha256(identity).hexdigest()
    try:
        saved = Progress(**json.loads((run.folder / PROGRESS).read_bytes()))
        saved.moves = [Move(*move) for move in saved.moves]
    except (OSError, ValueError, TypeError):
        return Progress(run_id)
    return saved if saved.run_id == run_id else Progress(run_id)


def save_progress(run: StoredRun, progress: Progress) -> None:
    with run_destination(run.folder).replacing(PROGRESS) as (file,):
        file.touch(mode=0o600)  # the token keeps the machine's other users out of the page
        file.write_text(json.dumps(asdict(progress)))
