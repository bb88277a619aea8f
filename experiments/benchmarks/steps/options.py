"""Options that choose among the suite's models and peers."""

import argparse
from collections.abc import Callable, Collection

from experiments.benchmarks.steps.models import MODELS


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name for name in dict.fromkeys(text.split(",")) if name]
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {','.join(choices)}")
        return names

    return parse


def add_models_option(parser: argparse.ArgumentParser, keys: Collection[str]) -> None:
    listed = ", ".join(f"{key}: {MODELS[key].name}" for key in keys)
    parser.add_argument("--models", type=some_of(keys), default=list(keys), help=listed)
