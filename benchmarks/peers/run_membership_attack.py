"""Run one peer's attack, with its default settings, on the files that speed.py wrote.

This runs in the peers' environment, and saves the membership scores for speed.py to evaluate.
"""

import json
import sys
import time
from pathlib import Path
from unittest.mock import patch

import joblib
import numpy as np
import pandas as pd


def run_sacroml(forest, members, non_members):
    from sacroml.attacks.likelihood_attack import LIRAAttack
    from sacroml.attacks.target import Target

    start_time = time.process_time()
    (X_train, y_train), (X_test, y_test) = members, non_members
    target = Target(model=forest, X_train=X_train, y_train=y_train, X_test=X_test, y_test=y_test)
    # Its option to report each score would add to its time, so a spy captures the scores.
    attack = LIRAAttack()
    with patch.object(attack, "_save_attack_metrics", wraps=attack._save_attack_metrics) as spy:
        attack.attack(target)
    is_member = np.arange(len(y_train) + len(y_test)) < len(y_train)
    return np.array(spy.call_args.args[0])[:, 1], is_member, time.process_time() - start_time


def run_art(forest, members, non_members):
    from art.attacks.inference.membership_inference import MembershipInferenceBlackBox
    from art.estimators.classification import SklearnClassifier

    start_time = time.process_time()
    # The attack trains on half of the labeled records, and is evaluated on the other half.
    train_sets, test_sets = (
        [(X[half], y[half]) for X, y in (members, non_members)]
        for half in (slice(0, None, 2), slice(1, None, 2))
    )
    attack = MembershipInferenceBlackBox(SklearnClassifier(forest))
    attack.fit(*train_sets[0], *train_sets[1])
    scores = [attack.infer(X, y, probabilities=True).ravel() for X, y in test_sets]
    is_member = np.repeat([True, False], [len(set_scores) for set_scores in scores])
    return np.concatenate(scores), is_member, time.process_time() - start_time


if __name__ == "__main__":
    # Neither peer takes raw columns, so both get the pipeline's encoding and its final estimator.
    pipeline = joblib.load("model.joblib")
    tables = (pd.read_csv(name) for name in ("train.csv", "test.csv"))
    sets = [(pipeline[0].transform(table), table["income"].to_numpy()) for table in tables]
    run_attack = {"sacroml": run_sacroml, "art": run_art}[sys.argv[1]]
    scores, is_member, seconds = run_attack(pipeline[-1], *sets)
    Path("peer.json").write_text(json.dumps([scores.tolist(), is_member.tolist(), seconds]))
