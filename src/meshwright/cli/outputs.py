"""The files that a command saves its result to."""

import argparse
from typing import Any

from meshwright.model.files import require_writable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", help="also save the result as JSON")


def check_paths(options: argparse.Namespace) -> None:
    if options.json:
        require_writable(options.json)


def save(options: argparse.Namespace, result: Any) -> None:
    if options.json:
        result.save(options.json)
