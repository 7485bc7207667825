"""Fitting each of an audit's own seeded models once per process, for identical inputs.

The key covers every input of the fit, so no result changes. A test that the seed determines the
scores must not use this.
"""

from functools import cache

import joblib
import pytest


def _memoize_function(function, select_inputs):
    results_by_key = {}

    def get_or_compute_result(*arguments, **options):
        key = joblib.hash(select_inputs(*arguments, **options))
        if key not in results_by_key:
            results_by_key[key] = function(*arguments, **options)
        return results_by_key[key]

    return get_or_compute_result


@cache
def _create_patches():
    """Return each `(owner, attribute name, memoized function)`."""
    from leakmeter.membership.classifier import references, signals
    from leakmeter.membership.classifier.attacks import learned
    from leakmeter.stats import crossfit

    train_proxy = _memoize_function(
        references.ProxyTrainer.train_model,
        lambda trainer, dataset, **options: (trainer, dataset.features, dataset.labels, options),
    )
    find_neighbors = _memoize_function(
        signals.find_leaf_neighbors,
        lambda encoded, task, seed: (encoded.matrix, task.y_true, task.classes is None, seed),
    )
    fit_classifier = _memoize_function(
        crossfit.fit_membership_classifier, lambda *arguments, **options: (arguments, options)
    )
    return [
        (references.ProxyTrainer, "train_model", train_proxy),
        (signals, "find_leaf_neighbors", find_neighbors),
        (crossfit, "fit_membership_classifier", fit_classifier),
        (learned, "fit_membership_classifier", fit_classifier),
    ]


@pytest.fixture(scope="module")
def shared_fits():
    """Reuse proxy models, leaf neighbors and membership classifiers in a module's audits."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        for patch in _create_patches():
            monkeypatch.setattr(*patch)
        yield
