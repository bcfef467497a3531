"""Federated Layer Detection (arXiv 2303.00302): reject an update if at least half of its layers are outliers."""

import numpy as np

from fedloom.common.reasons import Reason, ReasonCode
from fedloom.defences.cof import compute_cof_scores
from fedloom.defences.interface import Candidates, Ruling
from fedloom.defences.pyod_detectors import compute_pyod_scores
from fedloom.defences.tensor_groups import compute_group_grams
from fedloom.tensors.exact_math import compute_distances, compute_median
from fedloom.tensors.weights import Array


def filter_updates(candidates: Candidates) -> Ruling:
    """Score each parameter, each tensor group or the flattened model, and reject by the number of outlier scores."""
    settings = candidates.job.defence
    grams, score_indices = candidates.layer_grams, np.arange(len(candidates.layout.parameters))
    if settings.flatten:
        grams = candidates.model_gram[None]
    elif candidates.job.privacy.merges_tensors:
        grams, group_indices = compute_group_grams(candidates)
        score_indices = group_indices[score_indices]
        grams = grams[: score_indices[-1] + 1]
    scores = (
        compute_cof_scores(compute_distances(grams))
        if settings.detector == "cof"
        else compute_pyod_scores(settings.detector, grams)
    )
    flags = flag_outliers(scores, settings.threshold)
    rejected = {
        position: Reason(ReasonCode.OUTLIER_MODEL)
        if settings.flatten
        else Reason(ReasonCode.OUTLIER_LAYERS, count, len(flags))
        for position, count in enumerate(flags.sum(axis=0).tolist())
        if 2 * count >= len(flags)
    }
    return Ruling(rejected, flags=None if settings.flatten else flags[score_indices])


def flag_outliers(scores: Array, threshold: float) -> Array:
    """Return, for each layer and client, whether the score is more than `threshold` MADs from the layer's median.

    The test is two-sided, because colluders score low. It is strict, so an unchanged layer flags no client.
    """
    deviations = np.abs(scores - compute_median(scores))
    flags: Array = deviations > threshold * compute_median(deviations)
    return flags
