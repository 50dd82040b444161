"""`report`, `check` and `review`: the functions that show what a finished run did."""

import threading
import webbrowser
from contextlib import suppress
from pathlib import Path

from audoformer.core.caller_state import default_torch_state
from audoformer.errors import InputError
from audoformer.jobs.arguments import Location
from audoformer.reporting import Reporter, printable
from audoformer.reports.checking import Check, check_run, draw_more
from audoformer.reports.stored_run import StoredRun, finished_folder


@default_torch_state()
def report(run: Location, *, quiet: bool = False) -> Path:
    """Write a run's report, one HTML page that needs no other file.

    Args:
        run: the folder of a finished run. An earlier report in it is replaced, unless it was edited.
        quiet: print nothing.

    Returns:
        The page's path, `run`/report.html.
    """
    from audoformer.reports.page import write_report

    return write_report(Path(run).expanduser(), Reporter(quiet))


@default_torch_state()
def check(run: Location, *, more: int = 0, quiet: bool = False) -> Check:
    """Whether an adaptation helped, from the true classes that were filled into its `review.csv`.

    Args:
        run: the run folder.
        more: first add this many further images to `review.csv`, to be labelled.
        quiet: print no warnings.

    Returns:
        The `verdict` ("better", "worse", "same" or "undecided"); the `gain` in points, with its 95% interval
        from `low` to `high`; how many images were `labelled` and how many `changed` class; and the
        `labels_needed` to decide it. It prints as a sentence.
    """
    if more < 0:
        raise InputError(f"--more must be at least 0, not {more}.")
    stored = StoredRun(finished_folder(Path(run).expanduser()))
    reporter = Reporter(quiet)
    if more:
        added = draw_more(stored, more)
        reporter.say(f"Added {added:,} images to review.csv. `report` shows their pictures.")
    return check_run(stored, reporter)


def review(run: Location, *, port: int = 0, browser: bool = True, quiet: bool = False) -> Check:
    """Label a run's images in a page on this machine, until you finish there or press Ctrl-C.

    It prints the page's address, saves each label to `review.csv` at once, and ends with the command that
    adapts with them.

    Args:
        run: the run folder.
        port: where to listen on 127.0.0.1; 0 takes a free one.
        browser: open the page in the default browser.
        quiet: print only the address.

    Returns:
        What `check` then says.
    """
    from audoformer.reports.labelling import Labelling
    from audoformer.reports.server import ReviewServer

    stored = StoredRun(finished_folder(Path(run).expanduser()))
    reporter = Reporter(quiet)
    labelling = Labelling(stored, reporter)
    with ReviewServer(labelling, port) as server, suppress(KeyboardInterrupt):
        reporter.say("Label the images at this address. Ctrl-C stops, and loses nothing.")
        print(server.url, flush=True)
        if browser:  # in a thread, since a browser that runs in the terminal returns only when it is closed
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        server.serve_forever()
    with server.lock:  # a label may be on its way to the disk
        labelling.restore()
    result = check_run(stored, reporter)
    if not quiet:
        advice, command = labelling.next_run()
        print(printable(f"{result}\n{advice}\n{command}".rstrip()))
    return result
