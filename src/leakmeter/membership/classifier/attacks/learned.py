"""Attacks that fit a membership classifier, and the features that they are fitted on."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.special import expit
from scipy.stats import rankdata

from leakmeter.core.attacks import Need, attack
from leakmeter.membership.classifier.attacks import reference_model_attack
from leakmeter.membership.classifier.attacks.likelihood_ratio import compute_log_mean_probability
from leakmeter.membership.classifier.signals import Signals
from leakmeter.membership.signals import compute_normal_log_density, estimate_shrunk_std
from leakmeter.models.training import ReferenceModelOutputs
from leakmeter.stats.crossfit import cross_fit_membership, fit_membership_classifier

MAX_SHADOW_FIT_ROWS = 40_000
LEARNED_BOOSTING_ROUNDS = 70
MAX_LEARNED_FIT_ROWS = 200_000
MAX_LEARNED_SCORED_ROWS = 2_000_000
MIN_ALIGNED_CLASS_ROWS = 200
MAX_SAMPLE_ROWS = 50_000


class AttackFeatureExtractor:
    """Compares a model's phi with that of reference models, at each record and its neighbors.

    A model is more confident on a record if it was trained on it, but also if it was trained on
    its neighbors, or by chance in that region. The neighbors' outputs estimate this local effect,
    and the residual is the effect of the record itself.
    """

    def __init__(self, signals: Signals, references: ReferenceModelOutputs) -> None:
        self._task = task = signals.task
        # Training on a record raises phi for neighbors of its class, and lowers it for the others.
        # For a regressor, the class is whether the record's value tends to be overestimated.
        classes = task.y_true
        if task.classes is None:
            classes = references.get_out_signal("error").mean(axis=0) > 0
        other_class_weight = -1 / max(1, len(np.unique(classes)) - 1)

        def build_kernel(neighbors: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
            """Return the matrix that takes a signed, weighted mean over each row's `neighbors`."""
            is_same_class = classes[neighbors] == classes[:, None]
            values = np.where(is_same_class, np.float32(1), np.float32(other_class_weight))
            values *= weights / weights.sum()
            row_starts = np.arange(0, neighbors.size + 1, neighbors.shape[1], dtype=np.int32)
            shape = len(classes), len(classes)
            return sparse.csr_array((values.ravel(), neighbors.ravel(), row_starts), shape)

        nearest, leaf_neighbors = signals.nearest.indices, signals.leaf_neighbors
        self._top_k_kernels = [build_kernel(nearest[:, :k], np.ones(k)) for k in (1, 4)]
        self._neighbor_kernel = build_kernel(nearest, 1 / (2 + np.arange(nearest.shape[1])))
        self._leaf_kernel = build_kernel(leaf_neighbors, np.ones(leaf_neighbors.shape[1]))
        self._record_columns = [
            signals.label_feature,
            signals.nearest.min_distances,
            self._neighbor_kernel.sum(axis=1),
            self._leaf_kernel.sum(axis=1),
        ]
        # With two classes, a linear trend over all records captures what neighbors cannot.
        self._class_signs = np.where(classes == classes[0], 1, -1).astype("f4")[:, None]
        self._smoother = signals.linear_smoother if other_class_weight == -1 else None
        if self._smoother:
            constant_trend = self._predict_trend(np.ones_like(self._class_signs))[:, 0]
            self._record_columns += [self._smoother.leverage, constant_trend]

    def create_feature_function(
        self, references: ReferenceModelOutputs
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function from a model's phi to a row of features for each record."""
        task = self._task
        mean_in, mean_out = references.inside.mean(axis=0), references.outside.mean(axis=0)
        std_in, std_out = map(estimate_shrunk_std, (references.inside, references.outside))
        mean_gap = mean_in - mean_out
        midpoint = (mean_in + mean_out) / 2
        log_mean_p = compute_log_mean_probability(task, references.phi)
        p_out = np.exp(task.compute_log_probability(references.outside)).mean(axis=0)
        fixed_columns = [
            *self._record_columns, mean_in, mean_out, std_in, std_out, mean_gap,
            self._neighbor_kernel @ mean_out,
        ]  # fmt: skip

        def compare_with_references(phi: np.ndarray) -> list[np.ndarray]:
            log_density_in = compute_normal_log_density(phi, mean_in, std_in)
            log_density_out = compute_normal_log_density(phi, mean_out, std_out)
            return [phi - mean_in, phi - mean_out, phi - midpoint, log_density_in - log_density_out]

        def compute_features(phi: np.ndarray) -> np.ndarray:
            log_p = task.compute_log_probability(phi)
            offset_in, offset_out, centered_phi, log_ratio = compare_with_references(phi)
            p_member = expit(log_ratio)
            residual = offset_out - p_member * mean_gap
            values = np.column_stack([centered_phi, residual, phi, p_member - 0.5]).astype("f4")
            neighbor_means, leaf_means = self._neighbor_kernel @ values, self._leaf_kernel @ values
            top_k_means = [kernel @ values[:, 0] for kernel in self._top_k_kernels]
            local_means = np.column_stack([*top_k_means, neighbor_means[:, :2], leaf_means[:, :2]])
            sample = slice(MAX_SAMPLE_ROWS)
            coefficients = np.linalg.lstsq(local_means[sample], centered_phi[sample], rcond=1e-5)[0]
            local_effect = local_means @ coefficients
            columns = [
                phi, offset_in, offset_out, centered_phi, log_ratio, offset_out / std_out,
                log_p - log_mean_p, np.exp(log_p) - p_out,
                *local_means.T, phi - neighbor_means[:, 2], phi - leaf_means[:, 2],
                neighbor_means[:, 3], leaf_means[:, 3],
                local_effect, *compare_with_references(phi - local_effect), *fixed_columns,
            ]  # fmt: skip
            if self._smoother:
                trend = self._predict_trend(values[:, :2])
                detrended_phi = centered_phi - trend[:, 0]
                columns += [*trend.T, detrended_phi, detrended_phi / np.maximum(mean_gap, 0.1)]
            return np.array(columns, dtype=np.float32).T

        return compute_features

    def _predict_trend(self, values: np.ndarray) -> np.ndarray:
        """Return the leave-one-out linear prediction of `values`, signed by class."""
        assert self._smoother is not None
        return self._class_signs * self._smoother.predict(self._class_signs * values)


@reference_model_attack("shadow", paper="Shokri et al. 2017")
def score_shadow(signals: Signals) -> np.ndarray:
    """A classifier of membership, fitted on the reference models' outputs.

    The paper fits one network for each class. Here one set of boosted trees is given the class.
    """
    references = signals.trained_references
    shared_names = references.outputs.keys() & signals.outputs
    names = [name for name in ("confidence", "entropy") if name in shared_names]
    rows = slice(max(1, MAX_SHADOW_FIT_ROWS // len(references)))
    train_columns = [references.outputs[name][:, rows].ravel() for name in ("phi", *names)]
    labels = np.tile(signals.label_feature[rows], len(references))
    is_member = references.train_masks[:, rows].ravel()
    classify = fit_membership_classifier(
        np.column_stack([*train_columns, labels]), is_member, signals.seed, rounds=30
    )
    target_columns = [signals.outputs[name].astype(np.float32) for name in names]
    return classify(np.column_stack([signals.phi, *target_columns, signals.label_feature]))


@reference_model_attack(
    "learned",
    paper="leakmeter; builds on Carlini et al. 2022 and Zarifzadeh et al. 2024",
    needs=[Need.RECIPE, Need.FOUR_REFERENCES],
    assumes="how the model was trained, similar data, and its predictions on all records",
)
def score_learned(signals: Signals) -> np.ndarray:
    """Boosted trees that learn on the reference models which features reveal a member.

    LiRA is best on networks and RMIA on trees, so each reference model in turn is a shadow target,
    and the trees learn what works on this kind of model. No record's true membership is used.
    """
    return compute_learned_scores(signals, signals.trained_references)


@attack(
    "proxy",
    paper="leakmeter; builds on Salem et al. 2019",
    needs=[Need.FEATURES],
    assumes="a record, similar data, and the model's answers to both; not how it was trained",
    cost="16 small generic models",
    fallback=True,
)
def score_proxy(signals: Signals) -> np.ndarray:
    """The learned attack, trained on the generic models whose outputs best match the target's.

    An attacker who cannot retrain the model can still guess its family.
    """
    return compute_learned_scores(signals, signals.proxies)


@attack(
    "fusion",
    paper="leakmeter; builds on Nasr et al. 2019",
    needs=[Need.BOTH_SIDES],
    assumes="a record, the model's answers, and some known members and non-members",
    cost="the proxy models and 2 small classifiers",
    cross_fitted=True,
    fallback=True,
)
def score_fusion(signals: Signals) -> np.ndarray:
    """Boosted trees on all attack features, cross-fitted on known members and non-members.

    An attacker who knows some members can learn what reveals them from the audited model itself.
    """
    names = sorted(signals.outputs.keys() & {"confidence", "entropy", "correct"})
    columns = [signals.phi, signals.label_feature, *(signals.outputs[name] for name in names)]
    if signals.features is not None:
        extractor = AttackFeatureExtractor(signals, signals.proxies)
        columns.append(extractor.create_feature_function(signals.proxies)(signals.phi))
    labels = signals.known
    return cross_fit_membership(
        columns, labels.member, labels.held_out, labels.either, signals.seed, rounds=60
    )


def compute_learned_scores(signals: Signals, references: ReferenceModelOutputs) -> np.ndarray:
    """Return the log-odds of membership in the audited model, from trees fitted on `references`."""
    extractor = AttackFeatureExtractor(signals, references)
    classify = fit_membership_classifier(
        *_build_attack_training_set(extractor, references)[:2],
        signals.seed,
        LEARNED_BOOSTING_ROUNDS,
    )
    # Aligned phi is best for boosted trees and raw phi for networks. A weighted mean suits both.
    weighted_phis = [(1, signals.phi)]
    if (fraction := signals.member_fraction) is not None:
        aligned_phi = align_phi_quantiles(signals.phi, references, fraction, signals.task.strata)
        weighted_phis.append((2, aligned_phi))
    # The training features were computed without one pair of references, so these are too.
    rows_per_pair = len(weighted_phis) * len(signals)
    pair_count = int(np.clip(MAX_LEARNED_SCORED_ROWS // rows_per_pair, 1, len(references) // 2))
    scores = np.zeros(len(signals))
    for pair_index in range(pair_count):
        compute_features = extractor.create_feature_function(
            references.exclude_pair(2 * pair_index)
        )
        scores += sum(weight * classify(compute_features(phi)) for weight, phi in weighted_phis)
    return scores / (pair_count * sum(weight for weight, _ in weighted_phis))


def compute_shadow_target_scores(
    signals: Signals, references: ReferenceModelOutputs
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run the learned attack on the reference models, cross-fitted over the records.

    Returns:
        The score, the membership and the record index of each pair of shadow target and record.
    """
    extractor = AttackFeatureExtractor(signals, references)
    features, is_member, record_indices = _build_attack_training_set(extractor, references)
    is_held_out = signals.known.held_out[record_indices]
    is_labeled = np.ones(len(is_member), dtype=bool)
    scores = cross_fit_membership(
        [features], is_member, is_held_out, is_labeled, signals.seed, LEARNED_BOOSTING_ROUNDS
    )
    return scores, is_member, record_indices


def align_phi_quantiles(
    phi: np.ndarray, references: ReferenceModelOutputs, member_fraction: float, strata: np.ndarray
) -> np.ndarray:
    """Map `phi` to the scale of `references`, by matching quantiles within each large class.

    A model that was trained on more than half of the records, or with other sample weights, has
    another distribution of confidence than the reference models.

    Args:
        phi: The audited model's phi.
        references: The reference models' outputs.
        member_fraction: The weight of the member distribution in the mixture to match.
        strata: Each record's class. Classes below `MIN_ALIGNED_CLASS_ROWS` are pooled.
    """
    groups = np.where(np.bincount(strata)[strata] >= MIN_ALIGNED_CLASS_ROWS, strata, -1)
    aligned_phi = np.empty_like(phi)
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        sample = rows[:MAX_SAMPLE_ROWS]
        values = np.append(references.inside[:, sample], references.outside[:, sample])
        weights = np.repeat([member_fraction, 1 - member_fraction], len(values) // 2)
        order = np.argsort(values)
        cdf = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
        aligned_phi[rows] = np.interp((rankdata(phi[rows]) - 0.5) / len(rows), cdf, values[order])
    return aligned_phi


def _build_attack_training_set(
    extractor: AttackFeatureExtractor, references: ReferenceModelOutputs
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the features, membership and record index of each shadow target's records."""
    record_count = references.phi.shape[1]
    pair_count = int(np.clip(MAX_LEARNED_FIT_ROWS // (2 * record_count), 1, len(references) // 2))
    row_count = min(record_count, MAX_LEARNED_FIT_ROWS // 2)
    blocks = []
    for model_index in range(0, 2 * pair_count, 2):
        compute_features = extractor.create_feature_function(references.exclude_pair(model_index))
        pair_phi = references.phi[model_index : model_index + 2]
        blocks += [compute_features(phi)[:row_count].copy() for phi in pair_phi]
    is_member = references.train_masks[: 2 * pair_count, :row_count].ravel()
    return np.concatenate(blocks), is_member, np.tile(np.arange(row_count), 2 * pair_count)
