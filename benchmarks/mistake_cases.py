"""Mistakes in the data, options or serving of a leaky classifier or regressor under audit."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from scipy.special import softmax
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

Split = tuple[Any, np.ndarray]


@dataclass(frozen=True)
class Setup:
    """An audit's inputs. A form whose model is None does not apply.

    Attributes:
        raw_features: The whole data set, unscaled. Its first rows are the members.
        set_size: The number of members, and of non-members.
        create_predictor: Returns a new function from rows to outputs, since some keep state.
        is_saved: Whether only the model's saved predictions are audited.
    """

    raw_features: np.ndarray
    labels: np.ndarray
    set_size: int
    scaler: StandardScaler
    estimator: Any
    members: Split
    non_members: Split
    create_predictor: Callable[[], Callable[[Any], Any]] | None
    options: dict[str, Any] = field(default_factory=dict)
    is_saved: bool = False

    @classmethod
    def create(
        cls, features: np.ndarray, labels: np.ndarray, set_size: int, template: Any
    ) -> Setup:
        """Return a correct audit of `template`, fitted on scaled features."""
        scaler = StandardScaler().fit(features[:set_size])
        setup = cls(features, labels, set_size, scaler, template, None, None, None)
        members, non_members = setup.get_split(0), setup.get_split(1)
        return replace(setup, members=members, non_members=non_members).refit(*members)

    def get_split(self, index: int) -> Split:
        rows = slice(index * self.set_size, (index + 1) * self.set_size)
        return self.scaler.transform(self.raw_features[rows]), self.labels[rows]

    def refit(self, features: np.ndarray, labels: np.ndarray, template: Any = None) -> Setup:
        estimator = clone(self.estimator if template is None else template).fit(features, labels)
        predict = getattr(estimator, "predict_proba", estimator.predict)
        return replace(self, estimator=estimator, create_predictor=lambda: predict)

    def map_features(self, transform: Callable[[np.ndarray], np.ndarray]) -> Setup:
        members, non_members = (
            (transform(features.copy()), labels)
            for features, labels in (self.members, self.non_members)
        )
        return replace(self, members=members, non_members=non_members)

    def map_labels(self, transform: Callable[[np.ndarray], np.ndarray]) -> Setup:
        members, non_members = (
            (features, transform(labels)) for features, labels in (self.members, self.non_members)
        )
        return replace(self, members=members, non_members=non_members)

    def wrap_predictor(self, respond: Callable[[np.ndarray, Callable, int], Any]) -> Setup:
        """Predict with `respond(rows, predict, served_row_count)`, and drop the estimator form."""
        predict = self.create_predictor()

        def create_predictor() -> Callable[[Any], Any]:
            served_row_count = 0

            def predict_rows(rows: Any) -> Any:
                nonlocal served_row_count
                served_row_count += len(rows)
                return respond(np.asarray(rows), predict, served_row_count - len(rows))

            return predict_rows

        return replace(self, estimator=None, create_predictor=create_predictor)


MISTAKES: dict[str, Callable[[Setup], Setup]] = {}


def register_mistake(create_setup: Callable[[Setup], Setup]) -> Callable[[Setup], Setup]:
    MISTAKES[create_setup.__name__.replace("_", "-")] = create_setup
    return create_setup


def concatenate_splits(*splits: Split) -> Split:
    return tuple(np.concatenate(parts) for parts in zip(*splits, strict=True))


def get_prior(setup: Setup) -> np.ndarray:
    return np.bincount(setup.labels) / len(setup.labels)


# Features and labels that differ from those in training.


@register_mistake
def omit_scaler(setup):
    return setup.map_features(setup.scaler.inverse_transform)


@register_mistake
def apply_scaler_twice(setup):
    return setup.map_features(setup.scaler.transform)


@register_mistake
def use_min_max_scaler(setup):
    features = setup.members[0]
    return setup.map_features(lambda rows: (rows - features.min(0)) / (np.ptp(features, 0) + 1e-9))


@register_mistake
def reverse_columns(setup):
    return setup.map_features(lambda rows: rows[:, ::-1])


@register_mistake
def swap_two_columns(setup):
    return setup.map_features(lambda rows: rows[:, [2, 1, 0, *range(3, rows.shape[1])]])


@register_mistake
def shift_one_hot_columns(setup):
    return setup.map_features(lambda rows: np.hstack([rows[:, :6], np.roll(rows[:, 6:], 1, 1)]))


@register_mistake
def change_unit_of_one_column(setup):
    return setup.map_features(lambda rows: np.hstack([rows[:, :1] * 12 + 30, rows[:, 1:]]))


@register_mistake
def truncate_features_to_integers(setup):
    return setup.map_features(np.trunc)


@register_mistake
def lose_categories(setup):
    zero_row = setup.scaler.transform(np.zeros((1, setup.raw_features.shape[1])))
    is_kept = np.arange(zero_row.size) < 6
    return setup.map_features(lambda rows: np.where(is_kept, rows, zero_row))


@register_mistake
def renumber_classes(setup):
    return setup.map_labels(lambda labels: (labels + 1) % (labels.max() + 1))


@register_mistake
def offset_labels_by_one_row(setup):
    return setup.map_labels(lambda labels: np.roll(labels, 1))


def create_regression(setup: Setup, transform: Callable[[np.ndarray], np.ndarray]) -> Setup:
    """Train on `transform(cost)`, and audit with the cost itself."""
    noise = np.random.default_rng(0).normal(size=len(setup.labels))
    costs = np.exp(6 + setup.scaler.transform(setup.raw_features)[:, 0] / 2 + noise)
    setup = replace(setup, labels=costs)
    members, non_members = setup.get_split(0), setup.get_split(1)
    forest = RandomForestRegressor(20, max_features=0.3, random_state=0)
    setup = setup.refit(members[0], transform(members[1]), forest)
    return replace(setup, members=members, non_members=non_members)


@register_mistake
def train_on_log_target(setup):
    return create_regression(setup, np.log1p)


@register_mistake
def train_on_target_in_cents(setup):
    return create_regression(setup, lambda costs: costs * 100)


# Wrong membership labels.


@register_mistake
def refit_on_both_sets(setup):
    return setup.refit(*concatenate_splits(setup.members, setup.non_members))


@register_mistake
def refit_on_all_data(setup):
    return setup.refit(*concatenate_splits(*map(setup.get_split, range(3))))


@register_mistake
def give_wrong_file_as_members(setup):
    return replace(setup, members=setup.get_split(2))


@register_mistake
def swap_sets(setup):
    return replace(setup, members=setup.non_members, non_members=setup.members)


@register_mistake
def split_again_with_another_seed(setup):
    features, labels = concatenate_splits(setup.members, setup.non_members)
    halves = np.split(np.random.default_rng(0).permutation(len(labels)), 2)
    members, non_members = ((features[rows], labels[rows]) for rows in halves)
    return replace(setup, members=members, non_members=non_members)


@register_mistake
def train_on_small_part_of_members(setup):
    return setup.refit(*(part[: setup.set_size // 20] for part in setup.members))


def create_visits(setup: Setup, visit_count: int, noise_scale: float) -> tuple[Split, np.ndarray]:
    """Return the noisy visits of up to 800 patients, with each visit's patient index."""
    patients = np.arange(min(800, len(setup.labels))).repeat(visit_count)
    features = setup.scaler.transform(setup.raw_features[patients])[:, :20]
    noise = np.random.default_rng(0).normal(0, noise_scale, features.shape)
    return (features + noise, setup.labels[patients]), patients


@register_mistake
def split_patients_by_visit(setup):
    (features, labels), patients = create_visits(setup, 6, 0.05)
    is_member = np.arange(len(labels)) % 2 == 0
    members, non_members = ((features[rows], labels[rows]) for rows in (is_member, ~is_member))
    options = {"unit": (patients[is_member], patients[~is_member])}
    return replace(setup.refit(*members), members=members, non_members=non_members, options=options)


@register_mistake
def split_patients_by_visit_without_unit(setup):
    setup = split_patients_by_visit(setup)
    members, non_members = (
        (pd.DataFrame(features).add_prefix("x").assign(patient_id=patients), labels)
        for (features, labels), patients in zip(
            (setup.members, setup.non_members), setup.options["unit"], strict=True
        )
    )
    setup = setup.refit(members[0].drop(columns="patient_id"), members[1])
    columns, predict = setup.estimator.feature_names_in_, setup.create_predictor()

    def predict_rows(rows):
        return predict(pd.DataFrame(np.asarray(rows)[:, :-1], columns=columns))

    return replace(
        setup,
        members=members,
        non_members=non_members,
        create_predictor=lambda: predict_rows,
        options={},
    )


# Leaks that an average over records hides.


@register_mistake
def expose_rare_class(setup):
    is_positive = setup.labels == 1
    keep_probability = 0.02 * np.mean(~is_positive) / np.mean(is_positive)
    is_kept = ~is_positive | (np.random.default_rng(0).random(len(is_positive)) < keep_probability)
    members, non_members = (
        (setup.scaler.transform(setup.raw_features[rows]), is_positive[rows] * 1)
        for rows in np.array_split(np.flatnonzero(is_kept)[:8000], 2)
    )
    booster = LGBMClassifier(n_estimators=60, verbose=-1, n_jobs=1)
    return replace(setup.refit(*members, booster), members=members, non_members=non_members)


@register_mistake
def expose_small_group(setup):
    """Give 3% of the records many additional nonzero features, which a linear model memorizes."""
    rng = np.random.default_rng(0)
    in_group = np.arange(setup.set_size) < 0.03 * setup.set_size
    members, non_members = (
        (
            np.hstack(
                [features[:, :6], rng.normal(size=(setup.set_size, 150)) * in_group[:, None]]
            ),
            np.where(in_group, rng.permutation(labels), labels),
        )
        for features, labels in (setup.members, setup.non_members)
    )
    setup = setup.refit(*members, LogisticRegression(C=0.1))
    options = {"group_by": (in_group, in_group)}
    return replace(setup, members=members, non_members=non_members, options=options)


@register_mistake
def expose_whole_patients(setup):
    (features, labels), patients = create_visits(setup, 10, 1.0)
    is_member = patients < 400
    members, non_members = ((features[rows], labels[rows]) for rows in (is_member, ~is_member))
    booster = LGBMClassifier(n_estimators=30, num_leaves=12, verbose=-1, n_jobs=1)
    options = {"unit": (patients[is_member], patients[~is_member])}
    setup = setup.refit(*members, booster)
    return replace(setup, members=members, non_members=non_members, options=options)


# Weakened audits.


@register_mistake
def run_only_loss_attack(setup):
    return replace(setup, options={"attacks": ["loss"]})


@register_mistake
def save_predictions_without_features(setup):
    return replace(setup, is_saved=True)


@register_mistake
def train_no_reference_models(setup):
    return replace(setup, create_predictor=None, options={"references": 0})


@register_mistake
def give_wrong_train_function(setup):
    def train(features, labels, seed):
        return LogisticRegression().fit(features, labels)

    return replace(setup, options={"train": train})


@register_mistake
def lose_hyperparameters_on_loading(setup):
    booster = XGBClassifier(n_estimators=300, max_depth=4, learning_rate=0.1, n_jobs=1)
    loaded = XGBClassifier()
    loaded.load_model(booster.fit(*setup.members).get_booster().save_raw())
    return replace(setup, estimator=loaded, create_predictor=None)


# Faulty services.


@register_mistake
def return_constant(setup):
    return setup.wrap_predictor(lambda rows, predict, _: np.tile(get_prior(setup), (len(rows), 1)))


@register_mistake
def fall_back_to_constant_midway(setup):
    def respond(rows, predict, served_row_count):
        is_late = served_row_count + np.arange(len(rows)) >= setup.set_size // 5
        return np.where(is_late[:, None], get_prior(setup), predict(rows))

    return setup.wrap_predictor(respond)


@register_mistake
def fall_back_to_linear_model_under_load(setup):
    fallback = LogisticRegression(C=0.01).fit(*setup.members).predict_proba
    return setup.wrap_predictor(
        lambda rows, predict, _: (fallback if len(rows) > 32 else predict)(rows)
    )


@register_mistake
def balance_load_over_two_versions(setup):
    versions = [LogisticRegression(C=0.01).fit(*setup.members).predict_proba] * 3
    versions = itertools.cycle([*versions, setup.create_predictor()])
    return setup.wrap_predictor(lambda rows, predict, _: next(versions)(rows))


@register_mistake
def reorder_rows(setup):
    return setup.wrap_predictor(lambda rows, predict, _: predict(rows)[np.argsort(rows[:, 0])])


@register_mistake
def add_fresh_noise(setup):
    rng = np.random.default_rng(0)

    def respond(rows, predict, _):
        log_probabilities = np.log(predict(rows) + 0.01)
        return softmax(log_probabilities + rng.normal(0, 2, log_probabilities.shape), axis=1)

    return setup.wrap_predictor(respond)


@register_mistake
def randomize_labels(setup):
    rng = np.random.default_rng(0)

    def respond(rows, predict, _):
        random_labels = rng.choice(setup.labels, len(rows))
        return np.where(rng.random(len(rows)) < 0.4, random_labels, predict(rows).argmax(axis=1))

    return setup.wrap_predictor(respond)


@register_mistake
def refit_scaler_on_each_batch(setup):
    def respond(rows, predict, _):
        return predict((rows - rows.min(axis=0)) / (rows.std(axis=0) + 1e-9))

    return setup.wrap_predictor(respond)


@register_mistake
def cache_replies_by_partial_key(setup):
    def respond(rows, predict, _):
        keys = map(bytes, np.ascontiguousarray(rows[:, [0, 2]]))
        return np.array([*map(cache.setdefault, keys, predict(rows), strict=True)])

    cache = {}
    return setup.wrap_predictor(respond)


@register_mistake
def swap_output_columns(setup):
    return setup.wrap_predictor(lambda rows, predict, _: predict(rows)[:, ::-1])


@register_mistake
def apply_softmax_twice(setup):
    return setup.wrap_predictor(lambda rows, predict, _: softmax(predict(rows), axis=1))
