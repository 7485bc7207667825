"""Attacks that threshold a record's score.

Some first calibrate the score by the record's difficulty for another model or for similar records.
"""

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

from leakmeter.core.attacks import Need, attack
from leakmeter.membership.classifier.references import (
    DEFAULT_PERTURBATION_COUNT,
    MAX_PERTURBATION_COUNT,
)
from leakmeter.membership.classifier.signals import Signals
from leakmeter.stats.crossfit import cross_fit, get_boosting_parameters, score_in_batches


@attack("loss", paper="Yeom et al. 2018", needs=[Need.SCORES])
def score_loss(signals: Signals) -> np.ndarray:
    """The log-probability of the true class, or minus a regressor's absolute error.

    Training lowers the loss of the members.
    """
    if signals.task.classes is None:
        return signals.phi * signals.task.error_scale
    return signals.outputs["log_p"]


@attack(
    "confidence",
    paper="Salem et al. 2019",
    needs=[Need.CLASSES, Need.SCORES],
    assumes="a record and the model's answer to it; not even its label",
    reads_labels=False,
)
def score_confidence(signals: Signals) -> np.ndarray:
    """The largest predicted probability, which tends to be higher for members."""
    return signals.outputs["confidence"]


@attack(
    "correctness",
    paper="Yeom et al. 2018",
    needs=[Need.CLASSES],
    assumes="a record, its label and the label that the model gives it",
    knowledge="black",
)
def score_correctness(signals: Signals) -> np.ndarray:
    """1 if the predicted label is correct, which is more frequent for members."""
    return signals.outputs["correct"].astype(float)


@attack(
    "entropy",
    paper="Salem et al. 2019",
    needs=[Need.CLASSES, Need.SCORES],
    assumes="a record and the model's answer to it; not even its label",
    reads_labels=False,
)
def score_entropy(signals: Signals) -> np.ndarray:
    """Minus the entropy of the probabilities, which are more concentrated for members."""
    return -signals.outputs["entropy"]


@attack("modified-entropy", paper="Song and Mittal 2021", needs=[Need.CLASSES, Need.SCORES])
def score_modified_entropy(signals: Signals) -> np.ndarray:
    """Minus an entropy that counts a confident mistake as uncertain.

    With p for the true class and q for each other, it is (1 - p) log p + sum of q log (1 - q).
    """
    return -signals.outputs["modified_entropy"]


@attack(
    "label-only",
    paper="Choquette-Choo et al. 2021",
    needs=[Need.CLASSES, Need.QUERIES],
    assumes="a record, its label and the labels that the model gives to perturbed copies",
    cost=f"{DEFAULT_PERTURBATION_COUNT} to {MAX_PERTURBATION_COUNT} more queries a record",
    knowledge="black",
    extra_queries=MAX_PERTURBATION_COUNT,
)
def score_label_only(signals: Signals) -> np.ndarray:
    """The fraction of perturbed copies that get the true label.

    Members lie further from the decision boundary, which shows even without probabilities.
    The paper shifts images and adds noise. Here a few values are swapped for another record's,
    which keeps categories and ranges valid for any model.
    """
    return signals.label_stability


@attack(
    "reference",
    paper="Watson et al. 2022",
    needs=[Need.OTHER_MODEL],
    assumes="a record, its label, the model's answer, and a similar model that never saw it",
    cost="1 query a record to each model",
)
def score_reference(signals: Signals) -> np.ndarray:
    """The log-probability of the true label, minus that under the --reference model."""
    assert signals.external_reference_outputs is not None
    reference_phi = signals.clip_phi(signals.external_reference_outputs["phi"])
    reference_log_p = signals.task.compute_log_probability(reference_phi)
    return signals.task.compute_log_probability(signals.phi) - reference_log_p


@attack(
    "quantile",
    paper="Bertran et al. 2023",
    needs=[Need.SCORES, Need.FEATURES, Need.NON_MEMBERS],
    assumes="a record, its label, and the model's answers to it and to known non-members",
    cost="2 small regressions",
    cross_fitted=True,
)
def score_quantile(signals: Signals) -> np.ndarray:
    """Phi minus the high quantile of phi that is predicted for non-members with these features."""

    def get_features(indices: np.ndarray) -> np.ndarray:
        return np.column_stack([signals.encoded.dense[indices], signals.label_feature[indices]])

    def score_fold(train_indices: np.ndarray, test_indices: np.ndarray) -> np.ndarray:
        model = HistGradientBoostingRegressor(
            "quantile",
            quantile=0.95,
            **get_boosting_parameters(len(train_indices), signals.seed, rounds=30),
        )
        model.fit(get_features(train_indices), signals.phi[train_indices])
        quantiles = score_in_batches(lambda batch: model.predict(get_features(batch)), test_indices)
        return signals.phi[test_indices] - quantiles

    return cross_fit(
        score_fold, signals.known.held_out, signals.known.non_member, max_train_size=20_000
    )
