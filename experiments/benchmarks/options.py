"""The command-line options that the training benchmarks share, and the output that they govern."""

import argparse
import json
from pathlib import Path
from typing import Any

from experiments.benchmarks.timing import machine


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def new_file(text: str) -> Path:
    """Checked at the start, so that minutes of measuring are not lost at the end."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in a folder that exists")
    return path


def add_shared_options(parser: argparse.ArgumentParser, *, rounds: int) -> None:
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--rounds", type=count, default=rounds, help="turns for each rival")
    parser.add_argument("--json", type=new_file, metavar="FILE", help="also write the figures here")


def print_conditions(options: argparse.Namespace) -> None:
    print(f"{machine()}, {options.dtype}. Median (quartiles) of interleaved rounds.")


def write_figures(options: argparse.Namespace, figures: dict[str, Any]) -> None:
    if options.json:
        report = {"machine": machine(), "dtype": options.dtype, **figures}
        options.json.write_text(json.dumps(report, indent=1) + "\n")
