"""The `jaxdl` command: look at the runs that a StatsListener or a Recorder has stored."""

import argparse
import contextlib
import errno
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxdl._util.files import write_atomically
from jaxdl._util.text import listing
from jaxdl.stats.diagnosis import REPORTS_READ, diagnose
from jaxdl.stats.storage import FILE_NAME, read_run
from jaxdl.ui import page
from jaxdl.ui.catalog import find_runs
from jaxdl.ui.outline import UNREADABLE
from jaxdl.ui.server import Dashboard


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command. The status is 0, 1 if `diagnose` found something, or 2 for an error."""
    options = _parser().parse_args(arguments)
    try:
        return options.command(options)
    except (*UNREADABLE, ModuleNotFoundError) as error:
        _complain(error)
        return 2


def _complain(problem: object) -> None:
    print(f"jaxdl: {problem}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxdl", description="Look at stored training runs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    added = {}
    for name, command in (("ui", _ui), ("report", _report), ("diagnose", _diagnose)):
        added[name] = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        added[name].set_defaults(command=command)
        added[name].add_argument(
            "runs", nargs="+", type=Path, metavar="RUNS", help="a run's folder, or one above runs"
        )
    added["ui"].add_argument(
        "--port", type=int, default=9000, help="by default 9000; 0 takes any that is free"
    )
    added["report"].add_argument(
        "-o", "--output", type=Path, default=Path("report.html"), help="by default report.html"
    )
    return parser


def _ui(options: argparse.Namespace) -> int:
    """Serve a live, read-only dashboard on 127.0.0.1."""
    _check_exist(options.runs)
    if not 0 <= options.port < 2**16:
        raise ValueError(f"--port must be from 0 to 65535, got {options.port}.")
    try:
        dashboard = Dashboard(options.runs, options.port)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise OSError(f"Port {options.port} is in use. Choose another with --port.") from error
    with dashboard, contextlib.suppress(KeyboardInterrupt):
        print(f"The dashboard is at {dashboard.url} (Ctrl-C stops it).", flush=True)
        dashboard.serve_forever()
    return 0


def _report(options: argparse.Namespace) -> int:
    """Write the dashboard as one HTML file, which needs no server."""
    if options.output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The report is a web page, so {options.output} should end in .html.")
    output = options.output.resolve()  # so that a link stays one
    if output.exists() and output.stat().st_size and not page.is_page(output):
        raise FileExistsError(
            f"{options.output} is there already, and is not a jaxdl report. Name another file with "
            "-o, or move that one away."
        )
    stored = page.report_data(_some_runs(options.runs))
    errors = [run["error"] for run in stored["runs"] if "error" in run]
    for error in errors:
        _complain(error)
    if len(errors) == len(stored["runs"]):
        return 2
    html = page.report_page(stored)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(output, html)
    print(f"Wrote {options.output}.")
    return 0


def _diagnose(options: argparse.Namespace) -> int:
    """Print what is wrong with runs. The status is 1 if anything is."""
    runs, unreadable, has_findings = _some_runs(options.runs), 0, False
    for name, folder in runs.items():
        try:
            run = read_run(folder, max_reports=REPORTS_READ)
        except UNREADABLE as error:
            _complain(error)
            unreadable += 1
            continue
        findings = diagnose(run)
        has_findings |= bool(findings)
        otherwise = "no findings" if run.reports or run.first_measured else "no step was measured"
        for line in list(map(str, findings)) or [otherwise]:
            print(f"{name}: {line}")
    return 2 if unreadable == len(runs) else int(has_findings or unreadable > 0)


def _some_runs(places: Sequence[Path]) -> dict[str, Path]:
    _check_exist(places)
    if runs := find_runs(places, set_aside=False):
        return runs
    raise FileNotFoundError(
        f"There is no {FILE_NAME} in or under {listing(places)}. Give the folder that a "
        "StatsListener or a Recorder was given."
    )


def _check_exist(places: Sequence[Path]) -> None:
    for place in places:
        if not (place.is_dir() or (place.is_file() and place.name == FILE_NAME)):
            raise FileNotFoundError(
                f"{place} is not a folder. Give one that holds or will hold runs."
            )
