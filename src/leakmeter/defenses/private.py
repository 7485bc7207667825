"""A classifier that is trained by DP-SGD with Opacus, and an empirical audit of its epsilon."""

import warnings
from functools import cache
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import logit
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted, validate_data

from leakmeter.data.dataset import to_dense
from leakmeter.models.surrogate.predictors import Network
from leakmeter.runtime.extras import require_extra
from leakmeter.stats.significance import compute_epsilon_lower_bound

DP_AUDIT_CANARY_COUNT = 1000
DP_AUDIT_GUESS_FRACTION = 0.1
DP_AUDIT_CANARY_NORM = 3
"""Large enough that a canary's gradient reaches the clipping norm, and small enough that the model
does not fit the canary, after which its gradient would vanish."""


class PrivateClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A linear model or small MLP, trained with per-record gradient clipping and noise (DP-SGD).

    The guarantee covers this step only: a scaler or encoder before it still sees the records, and
    the number of records and the classes are treated as public. The noise does not come from a
    cryptographic generator. Prediction does not need torch.

    Args:
        epsilon: The target epsilon.
        delta: The target delta.
        hidden: The widths of the hidden layers. Without any, the model is linear.
        epochs: The expected number of passes over the records.
        batch_size: The expected batch size, which is capped at a quarter of the records.
        learning_rate: Adam's learning rate.
        random_state: The seed of training. Leave it None in production, because anyone who knows
            the seed can reproduce the noise.

    Attributes:
        epsilon_: The epsilon that the RDP accountant reports for the training, at `delta`.
    """

    def __init__(
        self,
        epsilon: float = 3.0,
        delta: float = 1e-5,
        hidden: tuple[int, ...] = (),
        epochs: int = 15,
        batch_size: int = 256,
        learning_rate: float = 0.02,
        random_state: int | None = None,
    ) -> None:
        self.epsilon, self.delta, self.hidden = epsilon, delta, hidden
        self.epochs, self.batch_size, self.learning_rate = epochs, batch_size, learning_rate
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Train on the features `X` and labels `y`.

        Raises:
            InputError: If the `private` extra is not installed.
        """
        require_extra("private", "training by DP-SGD")
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float32)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        with warnings.catch_warnings(action="ignore"):
            layers = self._train_layers(X, class_indices)
        self.coefs_ = [layer.weight.detach().numpy().T for layer in layers]
        self.intercepts_ = [layer.bias.detach().numpy() for layer in layers]
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_` for each row of `X`."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", dtype=float, reset=False)
        return Network("softmax", self.coefs_, self.intercepts_, "tanh").predict_outputs(X)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class for each row of `X`."""
        return self.classes_[self.predict_proba(X).argmax(axis=1)]

    def _train_layers(self, X: Any, y: np.ndarray) -> list[Any]:
        """Run DP-SGD on the class indices `y`, set `epsilon_`, and return the linear layers."""
        import opacus
        import torch

        sample_rate = min(0.25, self.batch_size / len(y))
        step_count = round(self.epochs / sample_rate)
        noise_multiplier, self.epsilon_ = compute_noise_multiplier(
            self.epsilon, self.delta, sample_rate, step_count
        )
        rng = np.random.default_rng(self.random_state)
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            layers = [
                torch.nn.Linear(*shape)
                for shape in pairwise([X.shape[1], *self.hidden, len(self.classes_)])
            ]
            # Every layer but the last is followed by tanh.
            modules = [module for layer in layers for module in (layer, torch.nn.Tanh())][:-1]
            network = opacus.GradSampleModule(torch.nn.Sequential(*modules))
            optimizer = opacus.optimizers.DPOptimizer(
                torch.optim.Adam(network.parameters(), self.learning_rate),
                noise_multiplier=noise_multiplier,
                max_grad_norm=1,
                expected_batch_size=round(sample_rate * len(y)),
            )
            for _ in range(step_count):
                # The accountant assumes Poisson sampling.
                rows = np.flatnonzero(rng.random(len(y)) < sample_rate)
                batch = torch.tensor(to_dense(X[rows]))
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(network(batch), torch.tensor(y[rows])).backward()
                optimizer.step()
        return layers


@cache
def compute_noise_multiplier(
    epsilon: float, delta: float, sample_rate: float, step_count: int
) -> tuple[float, float]:
    """Calibrate the noise of DP-SGD with the RDP accountant.

    Args:
        epsilon: The target epsilon.
        delta: The target delta.
        sample_rate: The probability that a record is in a batch.
        step_count: The number of optimizer steps.

    Returns:
        The noise multiplier, and the epsilon that it achieves.
    """
    from opacus.accountants import RDPAccountant
    from opacus.accountants.utils import get_noise_multiplier

    with warnings.catch_warnings(action="ignore"):
        noise_multiplier = get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=sample_rate,
            steps=step_count,
            accountant="rdp",
        )
        accountant = RDPAccountant()
        accountant.history = [(noise_multiplier, sample_rate, step_count)]
        return noise_multiplier, accountant.get_epsilon(delta)


def estimate_empirical_epsilon(model: PrivateClassifier, X: Any, y: np.ndarray, seed: int) -> float:
    """Return a 95% lower bound on epsilon from one run with canaries (Steinke et al. 2023).

    Canaries are random rows with random labels, each included with probability 0.5. They are ranked
    by their gain in logit over a run without canaries. The top `DP_AUDIT_GUESS_FRACTION` is guessed
    to be included, and the same fraction at the bottom to be excluded.

    Args:
        model: The classifier, of which two clones are trained.
        X: Its training features.
        y: Its training labels.
        seed: The seed of the canaries and of both runs.

    Returns:
        The lower bound, which is 0 if the guesses are no better than chance.
    """
    rng = np.random.default_rng([seed, 11])
    classes = np.unique(y)
    X = X.toarray() if sparse.issparse(X) else np.asarray(X, dtype=float)
    # As orthogonal as the feature count allows, so that learning one does not affect another.
    u, _, vt = np.linalg.svd(
        rng.normal(size=(DP_AUDIT_CANARY_COUNT, X.shape[1])), full_matrices=False
    )
    canaries = u @ vt
    canaries *= DP_AUDIT_CANARY_NORM / np.linalg.norm(canaries, axis=1, keepdims=True)
    labels = rng.integers(len(classes), size=DP_AUDIT_CANARY_COUNT)
    is_included = rng.random(DP_AUDIT_CANARY_COUNT) < 0.5

    def train_and_score(mask: np.ndarray) -> np.ndarray:
        # Each run has its own seed. Shared noise would cancel, which no attacker could arrange.
        trained = clone(model).set_params(random_state=int(rng.integers(2**32)))
        trained.fit(np.vstack([X, canaries[mask]]), np.concatenate([y, classes[labels[mask]]]))
        probabilities = trained.predict_proba(canaries)[np.arange(DP_AUDIT_CANARY_COUNT), labels]
        return np.asarray(logit(probabilities.clip(1e-15, 1 - 1e-15)))

    order = np.argsort(train_and_score(is_included) - train_and_score(np.zeros_like(is_included)))
    guess_count = int(DP_AUDIT_GUESS_FRACTION * DP_AUDIT_CANARY_COUNT)
    correct_count = int(
        np.sum(~is_included[order[:guess_count]]) + np.sum(is_included[order[-guess_count:]])
    )
    return compute_epsilon_lower_bound(
        DP_AUDIT_CANARY_COUNT, 2 * guess_count, correct_count, model.delta
    )
