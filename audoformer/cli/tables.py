"""The closing tables."""

import shlex
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table

from audoformer.reporting import printable
from audoformer.reports.wording import changed_count, estimate_sentence, outcome_sentences
from audoformer.runtime.launch import is_writer

if TYPE_CHECKING:
    from audoformer.cli.doctor import BackendStatus
    from audoformer.experiments.tables import Table as Results
    from audoformer.jobs.both_stages import RunSummary
    from audoformer.jobs.monitor import Drift
    from audoformer.runs.results import Summary
    from audoformer.runs.scores import Scores


def say(*parts: Table | str) -> None:
    console = Console(markup=False, emoji=False, highlight=False, quiet=not is_writer())
    for part in parts:
        console.print(printable(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))


def print_run(result: "RunSummary", out: Path) -> None:
    print_stage(result.source, out / "source")
    print_stage(result.adapted, out / "adapted")


def print_stage(summary: "Summary", out: Path) -> None:
    adapted = summary.stage == "adapt"
    title = (
        f"Target, {summary.images:,} images"
        if adapted
        else f"Source, {summary.scored_images:,} images held out"
    )
    table = Table(
        title, *(Column(name, justify="right") for name in ("before", "after", "change")), box=box.SIMPLE
    )
    for name, before, after in (
        ("accuracy", summary.accuracy_before, summary.accuracy_after),
        ("mean class accuracy", summary.mean_class_accuracy_before, summary.mean_class_accuracy_after),
    ):
        if before is None or after is None:
            table.add_row(name, "-", "-", "no labels" if adapted else "none held out")
        else:
            table.add_row(name, f"{before:.1f}%", f"{after:.1f}%", f"{after - before:+.1f}")
    if adapted:
        table.add_row("predictions changed", "", "", changed_count(summary))
    ran = ", ".join(
        f"{name} {value}".lower() for name, value in summary.backends.items() if value is not None
    )
    say(
        *_judgement(summary),
        table,
        *(outcome_sentences(summary) if adapted else ()),
        *(summary.health or {}).get("untried", ()),
        f"Took {timedelta(seconds=round(summary.seconds))} on {summary.device} ({ran}).",
        f"Model: {out}" + (f"\nPredictions: {out / 'predictions.csv'}" if adapted else ""),
    )
    if adapted and (out / "review.csv").exists():
        say(f"To label images: audoformer-train review {shlex.quote(str(out))}")


def _judgement(summary: "Summary") -> list[str]:
    """How good the model is, and then whether the change did harm. Runs of earlier formats say less."""
    health = summary.health
    if not health:
        return []
    lines = [health.get("warning"), estimate_sentence(summary), f"Verdict: {health['verdict']}."]
    lines += [f"  {reason}" for reason in health.get("reasons", ())]
    if health.get("next_step"):
        lines.append(f"Next: {health['next_step']}")
    return [line for line in lines if line]


def print_scores(scores: "Scores") -> None:
    table = Table(f"{scores.labelled_images:,} labelled images", Column(justify="right"), box=box.SIMPLE)
    table.add_row("accuracy", f"{scores.accuracy:.1f}%")
    table.add_row("mean class accuracy", f"{scores.mean_class_accuracy:.1f}%")
    say(table)


def print_drift(found: "Drift") -> None:
    finding = "Drift" if found.drift else "No drift" if found.conclusive else "Cannot tell if there is drift"
    say(
        f"{finding} in {found.images:,} new image{'s' * (found.images > 1)} "
        f"(p = {found.p_value:.3f}, MMD {found.mmd:.4f}).",
        f"Compared with {found.compared_with}.",
    )
    if found.mix_changed:
        table = Table(
            "predicted", *(Column(name, justify="right") for name in ("before", "now")), box=box.SIMPLE
        )
        for name, shares in list(found.class_shares.items())[:5]:
            table.add_row(printable(name) or "none of the classes", *(f"{share:.0%}" for share in shares))
        say("The mix of classes has changed.", table)
    say("Moved most:", *(f"  {name}" for name in found.moved_most), f"Next: {found.next_step}")


def print_experiment(results: "Iterable[Results]", out: Path) -> None:
    for result in results:
        table = Table(*result.heading, box=box.SIMPLE)
        for row in result.text_rows():
            table.add_row(*map(printable, row))
        say(result.title, table)
    say(f"Tables: {out}")


def print_diagnosis(findings: "list[BackendStatus]") -> None:
    table = Table("part", "back end", "status", "why", box=box.SIMPLE)
    for finding in findings:
        table.add_row(*finding)
    say(table)
