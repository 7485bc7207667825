"""LiRA and RMIA, which compare the target's phi with that of reference models."""

import numpy as np

from leakmeter.membership.classifier.attacks import reference_model_attack
from leakmeter.membership.classifier.signals import Signals
from leakmeter.membership.signals import compute_log_likelihood_ratio, estimate_shrunk_std
from leakmeter.models.classifier.task import PredictionTask

RMIA_OFFLINE_SLOPE = 0.3
"""The paper's `a`: a model that saw a record is assumed to give it a p of a x p_out + (1 - a)."""


@reference_model_attack("lira", paper="Carlini et al. 2022")
def score_lira(signals: Signals) -> np.ndarray:
    """The log-likelihood ratio of phi, under models that saw the record and models that did not."""
    return compute_log_likelihood_ratio(signals.phi, signals.trained_references)


@reference_model_attack("lira-offline", paper="Carlini et al. 2022")
def score_lira_offline(signals: Signals) -> np.ndarray:
    """The z-score of phi among the models that never saw the record.

    The paper takes the normal CDF of this, which would tie the highest scores.
    """
    phi_out = signals.trained_references.outside
    return (signals.phi - phi_out.mean(axis=0)) / estimate_shrunk_std(phi_out)


@reference_model_attack("rmia", paper="Zarifzadeh et al. 2024")
def score_rmia(signals: Signals) -> np.ndarray:
    """The log-ratio of the true label's probability to its mean over the reference models.

    The paper then ranks this against a population, which keeps the order and adds ties.
    """
    log_mean_p = compute_log_mean_probability(signals.task, signals.trained_references.phi)
    return signals.task.compute_log_probability(signals.phi) - log_mean_p


@reference_model_attack("rmia-offline", paper="Zarifzadeh et al. 2024")
def score_rmia_offline(signals: Signals) -> np.ndarray:
    """RMIA with only the models that never saw the record."""
    p_out = np.exp(compute_log_mean_probability(signals.task, signals.trained_references.outside))
    mean_p = (1 + RMIA_OFFLINE_SLOPE) / 2 * p_out + (1 - RMIA_OFFLINE_SLOPE) / 2
    return signals.task.compute_log_probability(signals.phi) - np.log(mean_p)


def compute_log_mean_probability(task: PredictionTask, phi: np.ndarray) -> np.ndarray:
    """Return the log of the true label's mean probability over the models, one per row of `phi`."""
    log_p = task.compute_log_probability(phi)
    max_log_p = log_p.max(axis=0)
    return max_log_p + np.log(np.exp(log_p - max_log_p).mean(axis=0))
