"""The command-line options that all benchmarks share. It imports only the standard library.

With `--tiny`, a benchmark runs its usual code offline on a few synthetic records. The figures mean
nothing; tests/benchmarks runs every script this way to detect code that no longer works.
"""

import argparse
import atexit
import shutil
import sys
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
CACHE_DIRECTORY = BENCHMARK_DIRECTORY / ".cache"

# Makes the tests' support modules importable by the benchmarks.
sys.path.append(str(BENCHMARK_DIRECTORY.parent / "tests" / "support"))


def create_parser(description: str, *, reads_data: bool = True) -> argparse.ArgumentParser:
    """Return a parser with `--tiny` and, if `reads_data`, the positional DATA."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if reads_data:
        parser.add_argument(
            "data_directory", type=Path, nargs="?", metavar="DATA",
            help="the directory of data sets; required without --tiny",
        )  # fmt: skip
    parser.add_argument(
        "--tiny", action="store_true", help="run offline at a tiny size, as a smoke test"
    )
    return parser


def parse_arguments(
    parser: argparse.ArgumentParser,
    full_defaults: Mapping[str, Any] | None = None,
    tiny_defaults: Mapping[str, Any] | None = None,
) -> argparse.Namespace:
    """Parse the command line. Explicit options take precedence over both sets of defaults.

    Args:
        parser: A parser from `create_parser`.
        full_defaults: The full-size values of settings that have no command-line option.
        tiny_defaults: The values of options and settings under `--tiny`.

    Returns:
        The options and settings, and `cache_directory`. Under `--tiny`, `cache_directory` is
        temporary and `data_directory` holds synthetic data sets.
    """
    parser.set_defaults(cache_directory=CACHE_DIRECTORY, **full_defaults or {})
    arguments = parser.parse_args()
    reads_data = "data_directory" in arguments
    if reads_data and arguments.tiny == (arguments.data_directory is not None):
        parser.error("pass either DATA or --tiny")
    if not arguments.tiny:
        return arguments
    parser.set_defaults(cache_directory=create_temporary_directory(), **tiny_defaults or {})
    arguments = parser.parse_args()
    if reads_data:
        arguments.data_directory = get_tiny_data_directory()
    return arguments


def parse_comma_list(text: str) -> list[str]:
    return text.split(",")


def create_temporary_directory() -> Path:
    """Return a new directory that is deleted when the process exits."""
    directory = Path(tempfile.mkdtemp(prefix="leakmeter-benchmark-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


@cache
def get_tiny_data_directory() -> Path:
    from tiny_data import write_data_sets

    write_data_sets(directory := create_temporary_directory())
    return directory
