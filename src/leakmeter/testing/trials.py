"""Running one attack on one scenario, and measuring what the contract's clauses compare."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import joblib
import numpy as np
import pandas as pd
from PIL.Image import Image
from scipy.special import softmax
from sklearn import base, metrics

from leakmeter.core.attacks import LAST_TURN, Attack, Need, load_attack_catalog
from leakmeter.core.command import open_run_context, validate_config
from leakmeter.core.runner import AttackRunner
from leakmeter.data.dataset import Features, hash_rows
from leakmeter.membership import pipeline
from leakmeter.membership.config import AuditConfig
from leakmeter.membership.evaluation import controls
from leakmeter.membership.family import MembershipFamily, get_shared_capabilities
from leakmeter.membership.selection import find_family
from leakmeter.membership.validity import REPEAT_QUERY_COUNT
from leakmeter.model_extraction import scheduler
from leakmeter.model_extraction.config import ExtractionConfig, InversionConfig
from leakmeter.model_extraction.inputs import open_query_audit_inputs
from leakmeter.model_extraction.pipeline import FidelityScorer
from leakmeter.models.base import CountingTarget, is_torch_module
from leakmeter.models.classifier.estimator import PartialTree
from leakmeter.models.classifier.gradients import build_gradient_functions
from leakmeter.runtime.context import ProgressReporter
from leakmeter.stats.significance import apply_holm_correction
from leakmeter.testing.scenarios import Scenario

MIN_SURROGATE_AGREEMENT = 0.98
MAX_HASH_DEPTH = 5
_QUIET = ProgressReporter(quiet=True)


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The measurements of one run of an attack.

    Attributes:
        output: The scores, the surrogate's outputs or the reconstructions.
        value: The attack's success from 0 to 1, as measured by `metric`.
        standard_error: That of `value` for an attack at chance, given the sample size.
        min_leak_value: The lowest `value` that counts as a leak, however large the sample is.
        modified_paths: The attribute paths of the inputs that the attack modified.
        p_values: Those that a membership audit computes for the attack, by the name of the test.
    """

    output: np.ndarray
    value: float
    standard_error: float
    query_count: int
    query_limit: int
    modified_paths: list[str]
    metric: str = "AUC"
    chance_value: float = 0.5
    min_leak_value: float = 0
    p_values: dict[str, float] = field(default_factory=dict)


def require_clause(is_satisfied: object, attack: Attack, clause: str, details: str) -> None:
    """Raise an AssertionError that names `clause` unless `is_satisfied`, even under `python -O`."""
    if not is_satisfied:
        raise AssertionError(f"The attack {attack.id} breaks the clause [{clause}]: {details}.")


def run_trial(attack: Attack, scenario: Scenario, *, has_leak: bool, jobs: int) -> Trial:
    """Run `attack` on a copy of `scenario`: on its planted leak, or else on its control."""
    return {"extraction": _run_extraction, "inversion": _run_inversion}.get(
        attack.family, _run_membership
    )(attack, scenario, has_leak, jobs)


class _MutationDetector(dict[str, Any]):
    """A dictionary that hashes each value when it is stored, to detect later modification.

    As the `__dict__` of the signals, it also hashes each cached property before an attack gets it.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self._hashes = dict(_iter_hashes(values))

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._hashes |= _iter_hashes({name: value})

    def list_modified_paths(self) -> list[str]:
        hashes = dict(_iter_hashes(self))
        return [path[1:] for path, digest in self._hashes.items() if hashes.get(path) != digest]


def _iter_hashes(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    """Yield the path and hash of each array, text and model in `value`. Counters are ignored."""
    if isinstance(value, str):
        yield path, value
    elif is_torch_module(value):
        yield (
            path,
            [hash(item.float().cpu().numpy().tobytes()) for item in value.state_dict().values()],
        )
    elif isinstance(value, pd.DataFrame | base.BaseEstimator):
        yield path, joblib.hash(value)
    elif isinstance(value, np.ndarray | Image):
        yield path, hash(value.tobytes())
    elif depth < MAX_HASH_DEPTH and not isinstance(value, ProgressReporter | type):
        children = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        children = children if isinstance(children, dict) else getattr(value, "__dict__", {})
        for name, child in children.items():
            yield from _iter_hashes(child, f"{path}.{name}", depth + 1)


@dataclass
class _HiddenLabels:
    """Replaces `MembershipLabels`. Only the folds are readable: they disclose no membership."""

    attack: Attack
    held_out: np.ndarray

    def _reject_access(self) -> None:
        require_clause(
            False,
            self.attack,
            "hides-membership",
            "it reads signals.known without cross_fitted=True",
        )

    member = non_member = either = probe = property(_reject_access)


def _compute_auc_fields(scores: np.ndarray, is_positive: np.ndarray) -> dict[str, Any]:
    """Return the AUC as `value`, and its Mann-Whitney `standard_error` under the null."""
    return {
        "value": metrics.roc_auc_score(is_positive, scores),
        "standard_error": np.sqrt((len(scores) + 1) / (12 * sum(is_positive) * sum(~is_positive))),
    }


@cache
def _load_family(
    scenario: Scenario, has_leak: bool, jobs: int, attacks: tuple[Attack, ...], requested_id: str
) -> tuple[MembershipFamily[Any], list[Attack]]:
    """Return the family with the signals of `attacks`, and those attacks whose needs it meets."""
    options = {
        "model": scenario.model,
        "members": scenario.members if has_leak else scenario.unseen_records,
        "non_members": scenario.non_members,
        **scenario.options,
    }
    config = validate_config(AuditConfig, deepcopy(options) | {"jobs": jobs, "quiet": True})
    with open_run_context(config) as context:
        family = find_family(config).load(config, context)
    runner = AttackRunner[Any]({item.id: item for item in attacks}, ["all", requested_id], _QUIET)
    runner.skip_unmet_requirements(
        get_shared_capabilities(family.dataset, config) | family.get_capabilities()
    )
    family.signals = family.build_signals(runner)
    return family, runner.get_pending_attacks()


def _run_membership(attack: Attack, scenario: Scenario, has_leak: bool, jobs: int) -> Trial:
    catalog = load_attack_catalog(attack.family).values()
    # A fusion attack combines the scores of the default attacks.
    previous_attacks = [
        item
        for item in catalog
        if attack.turn == LAST_TURN and item.turn != LAST_TURN and not item.passes
        if item.id != attack.id
    ]
    # Captions are slow to generate, so the built-in attacks share them. Any other attack gets only
    # the signals that it declares, uncached, as it would in an audit that runs it alone.
    if (
        attack.family == "multimodal"
        and "train" in scenario.options
        and attack in catalog
        and attack.score.__module__.startswith("leakmeter.")
    ):
        family, runnable = _load_family(scenario, has_leak, jobs, tuple(catalog), "all")
    else:
        family, runnable = _load_family.__wrapped__(
            scenario, has_leak, jobs, (*previous_attacks, attack), attack.id
        )
    signals, labels = replace(family.signals, previous_scores={}), family.signals.known
    # The validity checks may have repeated some queries already.
    shared_count = len(signals) * scenario.shared_queries + 2 * REPEAT_QUERY_COUNT
    if pending := {item.id: item for item in previous_attacks if item in runnable}:
        pipeline.run_attacks(AttackRunner(pending, None, _QUIET), signals)
        shared_count = family.describe_model().queries
    signals.known = labels if attack.cross_fitted else _HiddenLabels(attack, labels.held_out)
    signals.__dict__ = detector = _MutationDetector(vars(signals) | {"config": family.config})
    scores = np.array(attack.score(signals), dtype=float)
    require_clause(
        scores.shape == (len(signals),) and np.isfinite(scores).all(),
        attack,
        "finds-leak",
        "it must return one finite score per record",
    )
    # As in an audit, a cross-fitted attack is tested on one fold.
    is_tested = labels.either & (labels.held_out | (not attack.cross_fitted))
    split = controls.MembershipSplit(
        labels.member, labels.non_member, signals.units, labels.held_out
    )
    attack_scores = controls.AttackScores(scores, attack.cross_fitted)
    roc_p_values = controls.compute_roc_p_values(split.compute_testable_curve(attack_scores))
    p_values = {"p-value": apply_holm_correction(roc_p_values).min()}
    if attack.whole_set:
        p_values["set p-value"] = split.compute_set_p_value(attack_scores, signals.seed)
    neighbor_count = family.config.neighbors if "neighbors" in attack.wants else None
    return Trial(
        output=scores,
        **_compute_auc_fields(scores[is_tested], labels.member[is_tested]),
        query_count=family.describe_model().queries,
        query_limit=shared_count + len(signals) * (neighbor_count or attack.extra_queries),
        modified_paths=detector.list_modified_paths(),
        p_values=p_values,
    )


def _predict_noise(features: Features, class_count: int) -> np.ndarray:
    """Return probabilities that depend only on each row's hash, so no surrogate can generalize."""
    return softmax(
        [np.random.default_rng(seed).normal(size=class_count) for seed in hash_rows(features)],
        axis=1,
    )


@contextmanager
def _open_query_inputs(
    attack: Attack, options: dict[str, Any]
) -> Iterator[tuple[Any, _MutationDetector]]:
    """Yield the `QueryAuditInputs` of `options`, with `attack` alone and a `CountingTarget`."""
    config = validate_config(
        ExtractionConfig if attack.family == "extraction" else InversionConfig,
        deepcopy(options) | {"quiet": True},
    )
    with (
        open_run_context(config) as context,
        open_query_audit_inputs(config, context) as inputs,
    ):
        inputs.runner = AttackRunner({attack.id: attack}, [attack.id], _QUIET)
        inputs.target = CountingTarget(inputs.target)
        yield (
            inputs,
            _MutationDetector({"config": config, "domain": inputs.domain, "sample": inputs.points}),
        )


def _run_extraction(attack: Attack, scenario: Scenario, has_leak: bool, jobs: int) -> Trial:
    class_count = 2 if Need.TWO_CLASSES in attack.needs else 3
    options = {"model": scenario.model, "data": scenario.members, **scenario.options, "jobs": jobs}
    if not has_leak:
        options |= {"model": partial(_predict_noise, class_count=class_count), "budget": 200}
    with _open_query_inputs(attack, options) as (inputs, detector):
        scorer = FidelityScorer.from_inputs(inputs)
        prober = inputs.build_prober(
            inputs.points[scorer.held_out_count :],
            accepts_incomplete_rows=isinstance(inputs.model, PartialTree),
        )
        surrogate = dict(scheduler.AttackScheduler(prober, inputs.runner).run_attacks()).get(
            attack.id
        )
    failure = inputs.runner.failure_messages.get(attack.id, "")
    require_clause(not failure, attack, "finds-leak" if has_leak else "stays-at-chance", failure)
    design, chance_value = scorer.designs[1], 1 / class_count
    return Trial(
        output=surrogate.predict_outputs(design) if surrogate else np.empty(0),
        metric="agreement",
        value=scorer.score_surrogate(surrogate).uniform.share.value if surrogate else chance_value,
        chance_value=chance_value,
        standard_error=(chance_value * (1 - chance_value) / len(design)) ** 0.5,
        min_leak_value=MIN_SURROGATE_AGREEMENT,
        query_count=inputs.target.query_count - inputs.check_query_count,
        query_limit=inputs.config.query_budget,
        modified_paths=detector.list_modified_paths(),
    )


def _run_inversion(attack: Attack, scenario: Scenario, has_leak: bool, jobs: int) -> Trial:
    options = {
        "model": scenario.model,
        "data": scenario.members if has_leak else scenario.unseen_records,
        **scenario.options,
        "jobs": jobs,
    }
    with _open_query_inputs(attack, options) as (inputs, detector):
        inputs.query_scoring_rows(len(inputs.points))
        prober = inputs.build_prober(
            inputs.domain.center[None],
            gradients=build_gradient_functions(
                inputs.model, inputs.domain, inputs.features, inputs.labels
            ),
        )
        prober.query_limit = inputs.config.query_budget
        points = attack.score(prober)
    require_clause(isinstance(points, np.ndarray), attack, "finds-leak", "it returned no points")
    # The AUC ranks each reconstruction's similarity to its own class against that to the others.
    class_means = pd.DataFrame(inputs.points).groupby(inputs.get_class_indices()).mean().to_numpy()
    similarities = (points - points.mean(axis=0)) @ (class_means - class_means.mean(axis=0)).T
    return Trial(
        output=points,
        **_compute_auc_fields(similarities.ravel(), np.eye(len(points), dtype=bool).ravel()),
        query_count=inputs.target.query_count - inputs.check_query_count,
        query_limit=0 if attack.knowledge == "white" else inputs.config.query_budget,
        modified_paths=detector.list_modified_paths(),
    )
