"""Run a subset of the benchmarks that takes about 15 minutes. docs/benchmarks.md lists them all."""

import shlex
import subprocess
import sys
import time

import harness

FULL_DEFAULTS = {
    "command_lines": [
        "speed.py {data_directory} {peers} --seeds 1",
        "power.py {data_directory} --cases credit-xgboost credit-svm --seeds 0",
        "calibration.py {data_directory} --audits 10",
        "extraction.py {data_directory} --peers {peers} --seeds 1 --only softmax,tree,mlp-a",
        "inversion.py {data_directory} --seeds 1",
        "commands.py --sizes medium --interfaces cli",
        "kills.py --kills 2",
    ]
}
TINY_DEFAULTS = {"command_lines": ["extraction.py {data_directory} --seeds 1 --only softmax"]}


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("peers", nargs="?", help="the Python executable of the peers' environment")
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    if not arguments.tiny and not arguments.peers:
        parser.error("peers is required without --tiny")
    if not (adult_path := arguments.data_directory / "adult/adult.data").is_file():
        sys.exit(f"{adult_path} is missing. Set DATA to the data sets of docs/benchmarks.md.")
    start_time = time.monotonic()
    for command_line in arguments.command_lines:
        script, *flags = (word.format(**vars(arguments)) for word in command_line.split())
        print(f"\n$ python benchmarks/{script} {shlex.join(flags)}", flush=True)
        subprocess.run([sys.executable, harness.BENCHMARK_DIRECTORY / script, *flags], check=True)
        print(f"({(time.monotonic() - start_time) / 60:.1f} min elapsed)", flush=True)


if __name__ == "__main__":
    main()
