"""Run ART's Knockoff Nets on the victims that extraction.py wrote, in the peers' environment.

It trains a linear student and a network, and saves their labels for the evaluation rows.
"""

import pickle
import sys
import time
from pathlib import Path

import numpy as np
import torch
from art.attacks.extraction import KnockoffNets
from art.estimators.classification import BlackBoxClassifier, PyTorchClassifier

STEP_COUNT, BATCH_SIZE = 3000, 128


def compute_soft_label_loss(logits, probabilities):
    # With torch's CrossEntropyLoss, ART would reduce the probabilities to labels.
    return torch.nn.functional.cross_entropy(logits, probabilities.float())


def run_knockoff(predict_victim, class_count, query_rows, evaluation_sets, budget, seed):
    low, span = query_rows.min(axis=0), np.ptp(query_rows, axis=0).clip(1e-9)
    feature_count = query_rows.shape[1]

    def scale_rows(rows):
        return (2 * (rows - low) / span - 1).astype(np.float32)

    def predict(rows):
        outputs = predict_victim((rows + 1) / 2 * span + low)
        return outputs if outputs.ndim == 2 else np.eye(class_count)[outputs]

    torch.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (ART draws from the global generator)
    for student in (
        torch.nn.Linear(feature_count, class_count),
        torch.nn.Sequential(
            torch.nn.Linear(feature_count, 64), torch.nn.Tanh(), torch.nn.Linear(64, class_count)
        ),
    ):
        start_time = time.perf_counter()
        optimizer = torch.optim.Adam(student.parameters(), 0.02 if feature_count < 1000 else 1e-3)
        surrogate = PyTorchClassifier(
            student, compute_soft_label_loss, (feature_count,), class_count, optimizer
        )
        epoch_count = max(1, STEP_COUNT // -(-budget // BATCH_SIZE))
        victim = BlackBoxClassifier(predict, (feature_count,), class_count)
        attack = KnockoffNets(victim, BATCH_SIZE, 1024, epoch_count, budget, use_probability=True)
        attack.extract(scale_rows(query_rows), thieved_classifier=surrogate)
        labels = [
            surrogate.predict(scale_rows(rows), 4096).argmax(axis=1) for rows in evaluation_sets
        ]
        yield labels, time.perf_counter() - start_time


if __name__ == "__main__":
    torch.set_num_threads(1)
    job_path = Path(sys.argv[1])
    results = [list(run_knockoff(*job)) for job in pickle.loads(job_path.read_bytes())]
    job_path.write_bytes(pickle.dumps(results))
