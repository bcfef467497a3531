"""The default defence. It reads only norms and inner products, and returns rejections, weights and clip factors.

An update is rejected if its norm, its column outlier score or its similarity to another update rises suddenly above the
client's own history. Accepted updates are clipped. `docs/defence.md` gives the reasons.
"""

import numpy as np

from fedloom.common.reasons import Reason, ReasonCode
from fedloom.defences.client_history import ClientHistory
from fedloom.defences.column_outliers import compute_column_scores
from fedloom.defences.interface import Candidates, Ruling
from fedloom.defences.tensor_groups import compute_group_grams
from fedloom.defences.update_statistics import CLIP_RATIO, UpdateStatistics, compute_update_statistics
from fedloom.tensors.exact_math import compute_median, sum_in_order
from fedloom.tensors.weights import Array

MIN_NORM_THRESHOLD = 1.35
DEVIATION_MULTIPLIER = 4.5
"""The norm threshold is `MIN_NORM_THRESHOLD` plus this times the clients' mean relative deviation between rounds."""
SUSPECT_MARGIN_FRACTION = 0.6
"""For a client that was a suspect in its last round, a threshold's excess over 1 is multiplied by this."""
MAX_FIRST_ROUND_NORM_RATIO = 2.5
"""In round 1, a client's expected norm ratio grows with the square root of its sample count, up to this value."""
SINGLE_GROUP_MULTIPLIER = 2.5
"""The threshold for a single group of parameters is this times the threshold for the whole update."""
OPPOSITION_COSINE = -0.3
"""An update whose cosine with the others' sum is below this is treated as a lasting disagreement, not an attack."""
MAX_THRESHOLD_MULTIPLIER = 5.0
"""The factor on the thresholds of such an update, and on the threshold for buffers."""
MAX_OPPOSITION_CLIP_MULTIPLIER = 2.0
"""A client that usually opposes the others is clipped at up to this times `CLIP_RATIO`."""

MIN_COLUMN_SCORE_THRESHOLD = 1.5
"""The column score threshold is this divided by (1 − the score's relative deviation between rounds)³."""

COLLUSION_SIMILARITY, SUSPECT_COLLUSION_SIMILARITY = 0.65, 0.5
MIN_SIMILARITY_INCREASE = 0.3
MIN_COLLUSION_NORM_RATIO = 1.05
"""Two clients collude if both norm ratios exceed this and their similarity exceeds `COLLUSION_SIMILARITY`, or if both
are suspects and it exceeds `SUSPECT_COLLUSION_SIMILARITY`. It must also be `MIN_SIMILARITY_INCREASE` above both
clients' history: two honest clients with similar data have a high cosine from round 1, so only a rise counts."""

REJECTIONS_BEFORE_READMISSION = 8
"""After this many consecutive rejections, and each time that the count doubles, one update is readmitted. The updates
readmitted in one round are clipped to a total of one median norm."""
MAX_WEIGHT_RATIO = 2.0
"""With `federation.weighting = "samples"`, no weight exceeds this times the median."""


def filter_updates(candidates: Candidates) -> Ruling:
    """Reject the suspects that are not due for readmission, clip all other updates, and update the history."""
    grams, group_indices = compute_group_grams(candidates)
    parameter_groups = group_indices[: len(candidates.layout.parameters)]
    statistics = compute_update_statistics(grams, parameter_group_count=parameter_groups[-1] + 1)
    history = ClientHistory.from_state(candidates.defence_state, candidates.client_indices)

    column_scores, column_thresholds = (
        compute_column_scores(candidates),
        _compute_column_thresholds(statistics, history),
    )
    reasons = _find_column_outliers(column_scores, column_thresholds, candidates)
    reasons |= _find_colluders(statistics, history, candidates)
    reasons |= _find_large_updates(statistics, history, candidates)
    is_suspect = np.isin(np.arange(len(candidates)), list(reasons))
    periods = (history.consecutive_suspect_rounds.astype(np.int64) + 1) / REJECTIONS_BEFORE_READMISSION
    is_readmitted = is_suspect & (periods >= 1) & (np.frexp(periods)[0] == 0.5)  # a power of two
    clip_ratios = np.where(
        is_readmitted,
        1 / max(is_readmitted.sum(), 1),
        CLIP_RATIO * history.compute_opposition_factor(MAX_OPPOSITION_CLIP_MULTIPLIER),
    )
    weights_by_samples = candidates.job.federation.weighting == "samples"
    next_history = history.record_round(statistics, column_scores.max(axis=0, initial=1), is_suspect)
    return Ruling(
        {position: reason for position, reason in reasons.items() if not is_readmitted[position]},
        flags=(statistics.norm_ratios > CLIP_RATIO)[parameter_groups] | (column_scores > column_thresholds),
        weights=candidates.cap_sample_counts(MAX_WEIGHT_RATIO) if weights_by_samples else None,
        clips=(clip_ratios / np.maximum(statistics.norm_ratios, clip_ratios))[group_indices],
        defence_state=next_history.to_state(candidates.client_indices),
    )


def _compute_thresholds(
    expected: Array, tolerance: Array, statistics: UpdateStatistics, history: ClientHistory
) -> Array:
    """Return `tolerance` times each client's `expected` value, with a smaller margin for a suspect.

    The threshold is higher for a client that opposes the others, in this round or usually. Once rejected, the model
    would forget what only that client's data contains, and its updates would become ever more anomalous.
    """
    margin_fractions = np.where(history.consecutive_suspect_rounds > 0, SUSPECT_MARGIN_FRACTION, 1)
    thresholds: Array = expected * (1 + (tolerance - 1) * margin_fractions)
    opposition_factors = history.compute_opposition_factor(MAX_THRESHOLD_MULTIPLIER)
    return thresholds * np.where(
        statistics.consensus_cosine < OPPOSITION_COSINE, MAX_THRESHOLD_MULTIPLIER, opposition_factors
    )


def _find_large_updates(statistics: UpdateStatistics, history: ClientHistory, candidates: Candidates) -> dict[int, str]:
    expected = history.compute_expected_norm_ratio(statistics)
    if candidates.round_number == 1:  # step counts are equal only from round 2
        sample_ratios = candidates.sample_counts / compute_median(candidates.sample_counts)
        expected = np.clip(np.sqrt(sample_ratios), expected, MAX_FIRST_ROUND_NORM_RATIO)
    deviation_term = DEVIATION_MULTIPLIER * sum_in_order(history.norm_deviation, axis=0) / len(candidates)
    thresholds = _compute_thresholds(expected, MIN_NORM_THRESHOLD + deviation_term, statistics, history)
    checks = {
        ReasonCode.LARGE_BUFFER_CHANGE: (statistics.max_buffer_ratio, MAX_THRESHOLD_MULTIPLIER * thresholds),
        ReasonCode.LARGE_LAYER_CHANGE: (statistics.max_parameter_ratio, SINGLE_GROUP_MULTIPLIER * thresholds),
        ReasonCode.LARGE_CHANGE: (statistics.mean_norm_ratio, thresholds),
    }
    return {
        position: Reason(code, ratios[position], limits[position])
        for code, (ratios, limits) in checks.items()
        for position in np.flatnonzero(ratios > limits).tolist()
    }


def _compute_column_thresholds(statistics: UpdateStatistics, history: ClientHistory) -> Array:
    """Return thresholds relative to each client's own history, and so none for its first update.

    A client whose data has inputs that no other has scores high in every round, and must not be rejected for that.
    """
    stability = 1 - np.clip(history.column_score_deviation, compute_median(history.column_score_deviation), 0.9)
    tolerance = MIN_COLUMN_SCORE_THRESHOLD / (stability * stability * stability)
    return np.where(history.is_known, _compute_thresholds(history.column_score, tolerance, statistics, history), np.inf)


def _find_column_outliers(scores: Array, thresholds: Array, candidates: Candidates) -> dict[int, str]:
    max_scores, names = scores.max(axis=0), candidates.layout.parameters
    return {
        position: Reason(
            ReasonCode.COLUMN_OUTLIER, names[scores[:, position].argmax()], max_scores[position], thresholds[position]
        )
        for position in np.flatnonzero(max_scores > thresholds).tolist()
    }


def _find_colluders(statistics: UpdateStatistics, history: ClientHistory, candidates: Candidates) -> dict[int, str]:
    increase = statistics.similarity - history.max_similarity[:, None]
    was_suspect, is_large = (
        history.consecutive_suspect_rounds > 0,
        statistics.mean_norm_ratio > MIN_COLLUSION_NORM_RATIO,
    )
    new_pairs = (statistics.similarity > COLLUSION_SIMILARITY) & is_large & is_large[:, None]
    suspect_pairs = (statistics.similarity > SUSPECT_COLLUSION_SIMILARITY) & was_suspect & was_suspect[:, None]
    pairs = (new_pairs | suspect_pairs) & (np.minimum(increase, increase.T) > MIN_SIMILARITY_INCREASE)
    return {
        position: Reason(ReasonCode.COLLUSION, candidates.client_indices[pairs[position].argmax()])
        for position in np.flatnonzero(pairs.any(axis=1)).tolist()
    }
