"""Writes a run's report: it gathers what the run folder holds, and fills the template `page.html` with it."""

import json
from pathlib import Path
from typing import Any

import jinja2

from audoformer.errors import InputError
from audoformer.reporting import Reporter
from audoformer.reports import charts, galleries
from audoformer.reports.checking import check_run
from audoformer.reports.decision import decide
from audoformer.reports.stored_run import StoredRun, finished_folder
from audoformer.reports.wording import changed_count, counted, outcome_sentences, unknown_sentence
from audoformer.runs import review
from audoformer.runs.destination import Destination
from audoformer.runs.folder import RUN, read_summary
from audoformer.runs.names import CONFIG, REPORT, REVIEW


def write_report(run: Path, reporter: Reporter) -> Path:
    """Write `run`/report.html, and return its path."""
    folder = finished_folder(run)
    Destination(folder, RUN).require_unlocked()
    destination = Destination(run, RUN, reporter=reporter)
    destination.require([REPORT])
    summary = read_summary(folder)
    adaptation = StoredRun(folder) if summary.stage == "adapt" else None
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        content = {
            "name": run.resolve().name,
            "summary": summary,
            "settings": config["settings"],
            "classes": config["class_names"],
            "curves": charts.training_curves(folder),
        }
        if adaptation:
            content |= _adaptation_content(adaptation)
    except (OSError, KeyError, IndexError, ValueError) as error:
        raise InputError(
            f"Cannot report on {folder}: a file of the run is missing or was changed ({error})."
        ) from error
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(content, counted=counted)
    destination.write({REPORT: page.encode(errors="replace")})
    return run / REPORT


def _adaptation_content(run: StoredRun) -> dict[str, Any]:
    """What the template shows of an adaptation, beyond what it shows of any run."""
    check, problem = None, None
    to_label: dict[int, int] = {}
    if (run.folder / REVIEW).exists():
        try:
            check = check_run(run, Reporter(quiet=True))
            to_label = galleries.unlabelled_rows(run)
        except InputError as error:  # the pictures are then shown in the rows that the run wrote
            problem = str(error)
            to_label = {image: line for line, image in enumerate(run.review_order[: review.FIRST_DRAW], 2)}
    decision = decide(run, check)
    if decision.is_settled:
        to_label = {}
    pictures = galleries.Galleries(run, hidden=to_label)
    on_unknown = unknown_sentence(run.summary)
    return {
        "decision": decision,
        "changed_count": changed_count(run.summary),
        "check": check if check and check.labelled else None,
        "review_problem": problem,
        "questions": galleries.questions(run, to_label),
        "outcome": [sentence for sentence in outcome_sentences(run.summary) if sentence != on_unknown],
        "on_unknown": on_unknown,
        "class_accuracy": charts.class_accuracy(run),
        "confusion": charts.confusion(run),
        "class_shares": charts.class_shares(run),
        "changed": pictures.changed(),
        "least_certain": pictures.least_certain(),
        "unknown": pictures.unknown(),
        "attention": pictures.attention(),
    }
