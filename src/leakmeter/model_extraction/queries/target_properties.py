"""Deciding which attacks suit the target, from its output format and from a few queries."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from leakmeter.core.attacks import Need
from leakmeter.model_extraction.queries.boundary import (
    bisect_pairs,
    make_midpoint_function,
    perturb_points,
    sample_opposite_label_pairs,
    swap_half_of_differing_columns,
)
from leakmeter.model_extraction.queries.prober import Prober
from leakmeter.stats.least_squares import MAX_LEAST_SQUARES_PARAMETERS

FLATNESS_PROBE_STEP_FRACTION = 2e-5
MAX_FLATNESS_PROBES = 4
DISCONTINUITY_STEP_RATIO = 10
"""A step along a line is a discontinuity if it is this many times the median step."""


def get_prober_capabilities(prober: Prober) -> dict[Need, bool]:
    """Return which needs are met, of those that the domain and the output format determine."""
    spec, domain = prober.output_spec, prober.domain
    # A label-only target may have classes that have not been observed yet.
    output_count = max(len(spec.classes), 10 if spec.is_label_only else 0)
    parameter_count = (len(domain.source_column_indices) + 1) * output_count
    return {
        Need.CLASSES: spec.output_kind != "values",
        Need.SCORES: not spec.is_label_only,
        Need.LABELS: spec.is_label_only,
        Need.PROBABILITIES: spec.output_kind == "probabilities" and spec.link == "softmax",
        Need.TWO_CLASSES: len(spec.classes) <= 2,
        Need.MANY_CLASSES: len(spec.classes) > 2,
        Need.CONTINUOUS: domain.is_continuous,
        Need.NUMBERS: not domain.one_hot_blocks and domain.coding.container != "text",
        Need.FEW_UNKNOWNS: parameter_count <= MAX_LEAST_SQUARES_PARAMETERS,
        Need.GRADIENTS: prober.gradients is not None,
    }


class TargetProperties:
    """Properties of the target. Each is probed on first access, and attacks reuse its queries."""

    def __init__(self, prober: Prober) -> None:
        self._prober, self._oracle, self._spec = prober, prober.oracle, prober.output_spec

    def find_unmet_need(self, needs: Collection[Need]) -> Need | None:
        """Return the first of `needs` that a probe refutes. Other needs are assumed to be met."""
        probes = {
            Need.INCOMPLETE: lambda: self._prober.accepts_incomplete_rows,
            Need.ADDITIVE: lambda: self.is_additive,
            Need.COARSE: lambda: self.has_low_precision,
            Need.STEPWISE: lambda: self.is_piecewise_constant,
            Need.SMOOTH: lambda: self.is_smooth,
        }
        return next((need for need, probe in probes.items() if need in needs and not probe()), None)

    @cached_property
    def is_additive(self) -> bool:
        """Whether the logits may be a sum of one term per column.

        If so, swapping some values between two points preserves the sum of their logits.
        """
        prober, spec = self._prober, self._spec
        if (
            spec.probability_resolution
            or spec.is_label_only
            or (base := prober.unsaturated_point) is None
        ):
            return False
        # A long step may saturate the output, and a short one may not change it.
        for fraction in (0.5, 0.05, 1, 0.005, 1):
            other = perturb_points(prober.domain, base[None], fraction, prober.rng)[0]
            changed_columns = prober.rng.permutation(np.flatnonzero(other != base))
            is_swapped = np.isin(np.arange(len(base)), changed_columns[::2])
            mixtures = np.where([is_swapped, ~is_swapped], base, other)
            outputs = self._oracle.ask(np.vstack([base, other, mixtures]))
            if spec.get_precise_mask(outputs).all():
                logits = spec.compute_logits(outputs)
                residual = np.abs(logits[0] + logits[1] - logits[2] - logits[3]).max()
                rounding_error = spec.compute_logit_error_bounds(outputs).max()
                # A model may compute in single precision and return double precision.
                if residual > 1e-5 * (spec.scale + np.abs(logits).max()) + rounding_error:
                    return False
                if len(np.unique(logits, axis=0)) == len(logits):  # The test was not trivially met.
                    break
        return True

    @property
    def has_low_precision(self) -> bool:
        """Whether the probabilities are rounded, or some are 0."""
        self._prober.query_until(history_size=4)
        if self._spec.probability_resolution:
            return self._spec.rounding_step > 0
        return not self._spec.get_precise_mask(self._oracle.get_history().outputs).all()

    @property
    def is_smooth(self) -> bool:
        """Whether every small step changes the output, and many outputs have precise logits."""
        return not (
            self.is_piecewise_constant
            or self._spec.get_precise_mask(self._oracle.get_history().outputs).mean() <= 1 / 4
            or self._is_locally_flat
        )

    @cached_property
    def is_differentiable(self) -> bool:
        """Whether the target is smooth and has no discontinuity, such as from an SVM's votes."""
        prober, domain = self._prober, self._prober.domain
        if self._spec.is_label_only or not self.is_smooth:
            return False
        fractions = np.linspace(0, 1, 48)[:, None]
        direction = np.where(domain.is_categorical, 0, prober.draw(1)[0] - domain.center)
        line = domain.project_points(domain.center + fractions * direction)
        logits = self._spec.compute_logits(self._oracle.ask(line))
        steps = np.abs(np.diff(logits, axis=0)).max(axis=1)
        return bool(0 < steps.max() < DISCONTINUITY_STEP_RATIO * np.median(steps))

    @cached_property
    def _is_locally_flat(self) -> bool:
        """Whether a tiny step changes nothing where a long one does, as in a tree ensemble."""
        domain, query_ids = self._prober.domain, self._oracle.query_output_ids
        points, outputs, _ = self._oracle.get_history()
        flat_count = 0
        for start in points[self._spec.get_precise_mask(outputs)][:MAX_FLATNESS_PROBES, None]:
            direction = np.where(domain.whole | domain.is_categorical, 0, domain.center - start)
            near, far = (
                domain.project_points(start + fraction * direction)
                for fraction in (FLATNESS_PROBE_STEP_FRACTION, 0.9)
            )
            if (near == start).all():
                continue
            if query_ids(near) != query_ids(start):
                break
            flat_count += int(query_ids(far)[0] != query_ids(start)[0])
            if flat_count == 2:
                return True
        return False

    @cached_property
    def is_piecewise_constant(self) -> bool:
        """Whether a small step usually leaves the output unchanged, as in a single tree."""
        if self._spec.is_label_only:
            # Each pair takes about 20 queries, and a tree from labels many hundreds.
            pair_count = min(5, self._prober.spendable // 150)
            return (
                pair_count > 1
                and self._prober.query_until_two_labels()
                and self._has_axis_parallel_boundaries(pair_count)
            )
        return self._is_mostly_unchanged_by_small_steps() and not self._has_vote_fractions()

    def _is_mostly_unchanged_by_small_steps(self) -> bool:
        """Test up to 15 pairs of nearby points, three at a time, until the majority is clear."""
        prober, is_unchanged = self._prober, list[bool]()
        while len(is_unchanged) < 15:
            starts = prober.draw(3)
            neighbors = perturb_points(prober.domain, starts, 1 / 50, prober.rng)
            output_ids = self._oracle.query_output_ids(np.vstack([starts, neighbors]))
            is_unchanged.extend(output_ids[:3] == output_ids[3:])
            if sum(is_unchanged) > 15 / 2 or (
                not any(is_unchanged)
                and self._spec.get_precise_mask(self._oracle.ask(starts)).all()
            ):
                break
        return bool(np.mean(is_unchanged) >= 0.5)

    def _has_vote_fractions(self) -> bool:
        """Return whether rounded-looking outputs change one step at a time, like forest votes."""
        prober, resolution = self._prober, self._spec.probability_resolution
        points, _, output_ids = self._oracle.get_history()
        if not 0 < resolution < 0.2 or len(np.unique(output_ids)) < 2:
            return False
        inside, outside = bisect_pairs(
            self._oracle.query_output_ids,
            make_midpoint_function(prober.domain),
            *sample_opposite_label_pairs(points, output_ids, count=7, rng=prober.rng),
            max_steps=9,
        )
        jumps = np.abs(self._oracle.ask(inside) - self._oracle.ask(outside)).max(axis=1)
        # At least five of the seven boundaries must be jumps of one or two votes.
        return bool(np.sum(jumps < 2.5 * resolution) >= 5)

    def _has_axis_parallel_boundaries(self, max_pair_count: int) -> bool:
        """Return whether neighbors with different labels keep them when other columns change.

        Each pair is perturbed three times, and must keep its labels in half of those on average.
        """
        domain, rng = self._prober.domain, self._prober.rng
        query_ids, preserved_count = self._oracle.query_output_ids, 0
        compute_midpoints = make_midpoint_function(
            domain, tolerance_steps=np.where(domain.whole, 1, 2**8)
        )
        for pair_count in range(1, max_pair_count + 1):
            points, _, output_ids = self._oracle.get_history()
            endpoints = sample_opposite_label_pairs(points, output_ids, count=1, rng=rng)
            endpoints = bisect_pairs(query_ids, swap_half_of_differing_columns, *endpoints)
            pair = np.vstack(bisect_pairs(query_ids, compute_midpoints, *endpoints))
            for _ in range(3):
                perturbed = np.where(
                    pair[0] == pair[1], perturb_points(domain, pair[:1], 1 / 20, rng), pair
                )
                if all(query_ids(perturbed[[end]]) == query_ids(pair[[end]]) for end in (0, 1)):
                    preserved_count += 1
            if preserved_count < pair_count:
                return False
        return preserved_count > 1.5 * max_pair_count
