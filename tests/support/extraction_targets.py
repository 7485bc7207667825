"""Small target models for extraction and inversion, and a wrapper that records queries."""

from functools import cache

import numpy as np
from scipy.special import softmax
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.multiclass import OneVsRestClassifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor


@cache
def make_classification_data(feature_count=5, classes=2, size=600):
    return make_classification(
        size, feature_count, n_informative=min(feature_count, 4), n_redundant=0, n_classes=classes,
        n_clusters_per_class=1, flip_y=0.1, random_state=1,
    )  # fmt: skip


@cache
def train_logistic_model(feature_count=5, classes=2):
    return LogisticRegression().fit(*make_classification_data(feature_count, classes))


def train_one_vs_rest_model():
    return OneVsRestClassifier(LogisticRegression()).fit(*make_classification_data(5, 3))


@cache
def train_regression_tree(leaf_count=12):
    """Return a regression tree whose leaf values are all distinct."""
    X, _ = make_classification_data()
    return DecisionTreeRegressor(max_leaf_nodes=leaf_count, random_state=0).fit(X, X.sum(axis=1))


def train_classification_tree(classes=2):
    return DecisionTreeClassifier(random_state=0).fit(*make_classification_data(5, classes))


def predict_tanh_network(rows):
    rng = np.random.default_rng(0)
    return softmax(np.tanh(rows @ rng.normal(0, 0.4, (5, 4)) + 0.2) @ rng.normal(0, 2, (4, 3)), 1)


def predict_kernel_model(rows):
    """Return the probabilities of an RBF model centered on the first 6 rows of the data."""
    kernel = rbf_kernel(rows, make_classification_data()[0][:6], gamma=0.1)
    return softmax(kernel @ np.random.default_rng(0).normal(0, 4, (6, 4)), axis=1)


def make_face_images(seed=0, classes=8, images_per_class=6):
    """Return flattened 8 x 8 images, each a noisy copy of its class's pattern, and their labels."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(classes), images_per_class)
    patterns = rng.random((classes, 64))
    return (patterns[labels] + rng.normal(0, 0.2, (len(labels), 64))).clip(0, 1), labels


class RecordingFunction:
    """Records the batches passed to `predict`, and hides the type of the model behind it."""

    def __init__(self, predict):
        self._predict, self.batches = predict, []

    def __call__(self, rows):
        self.batches.append(rows.copy())
        return self._predict(rows)

    @property
    def rows(self):
        return sum(batch.shape[0] for batch in self.batches)


def sample_uniform_rows(sample, row_count=3000):
    return np.random.default_rng(7).uniform(
        sample.min(0), sample.max(0), (row_count, sample.shape[1])
    )


def shuffle_rows(predict):
    rng = np.random.default_rng(0)
    return lambda rows: rng.permutation(predict(rows))


def redeploy_after_two_calls(predict):
    call_sizes = []

    def predict_after_redeployment(rows):
        call_sizes.append(len(rows))
        return np.roll(predict(rows), len(call_sizes) > 2, axis=1)

    return predict_after_redeployment
