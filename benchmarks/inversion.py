"""Model inversion of a softmax model of the 40 people in the AT&T faces, through the CLI.

    python benchmarks/inversion.py DATA [--peers .venv-peers/bin/python] [--seeds 5]

The model is trained on 7 images of each person. The reconstructions are scored on the other 3.
"""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import harness
import numpy as np
import skops.io
from extraction import ExtractionTask, format_runs, run_knockoff
from sklearn.linear_model import LogisticRegression
from victims import Victim

import leakmeter

EXECUTABLE = Path(sys.executable).with_name("leakmeter")
FULL_DEFAULTS = {
    "flags_by_run": {
        "default": "--budget 10400",
        "black-box, 1,000 queries": "--budget 1000 --attacks black-box",
        "labels only": "--budget 10400 --answers labels",
    }
}
TINY_DEFAULTS = {"flags_by_run": {"default": "--budget 200"}, "seeds": 1}


def train_face_model(data_directory: Path, seed: int) -> tuple:
    """Return the model, and the held-out images with their labels."""
    with np.load(data_directory / "att-faces/att_faces_112x92.npz") as archive:
        images, labels = archive["images"] / 255, archive["labels"]
    rng = np.random.default_rng(seed)
    test_indices = np.concatenate(
        [rng.permutation(np.flatnonzero(labels == label))[:3] for label in set(labels)]
    )
    train_indices = np.setdiff1d(np.arange(len(labels)), test_indices)
    train_rows = images[train_indices].reshape(len(train_indices), -1)
    model = LogisticRegression(max_iter=300).fit(train_rows, labels[train_indices])
    return model, images[test_indices], labels[test_indices]


def run_inversion(directory: Path, flags: str, seed: int) -> dict[str, float]:
    command = [EXECUTABLE, *f"invert faces.skops --data faces.npz --seed {seed} {flags}".split()]
    start_time = time.perf_counter()
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    seconds = time.perf_counter() - start_time
    result = leakmeter.Report.load(directory / "leakmeter-inversion").result
    assert result.attack != "white-box"
    return {
        "matched": result.likeness.hits,
        "correlation": result.likeness.own.value,
        "nearest other class": result.likeness.other,
        "queries": result.spending.queries,
        "seconds": seconds,
    }


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--peers", help="the Python executable of the peers' environment")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = harness.parse_arguments(parser, FULL_DEFAULTS, TINY_DEFAULTS)
    runs_by_name = defaultdict(list)
    for seed in range(arguments.seeds):
        model, images, labels = train_face_model(arguments.data_directory, seed)
        with tempfile.TemporaryDirectory() as directory:
            skops.io.dump(model, Path(directory, "faces.skops"))
            np.savez(Path(directory, "faces.npz"), images=images, labels=labels)
            for name, flags in arguments.flags_by_run.items():
                runs_by_name[name].append(run_inversion(Path(directory), flags, seed))
        if arguments.peers:
            rows = images.reshape(len(images), -1)
            uniform_rows = np.random.default_rng(seed).random((1000, rows.shape[1]))
            victim = Victim(model.predict_proba, rows[::2], rows[1::2])
            task = ExtractionTask(victim, 10_400, [victim.test_rows, uniform_rows])
            runs_by_name["Knockoff surrogate"] += run_knockoff(arguments.peers, [task])
    for name, runs in runs_by_name.items():
        print(f"{name}: {format_runs(runs)}")


if __name__ == "__main__":
    main()
