"""FLAME (Nguyen et al., 2022): keep the majority's cluster by cosine distance, clip to the median norm, add noise."""

import numpy as np
from sklearn.cluster import HDBSCAN

from fedloom.common.reasons import Reason, ReasonCode
from fedloom.defences.dp_noise import compute_median_norm, compute_noisy_mean
from fedloom.defences.interface import Candidates, Ruling


def filter_updates(candidates: Candidates) -> Ruling:
    """Reject the updates outside HDBSCAN's majority cluster, and return the noisy clipped mean of the others."""
    client_count, gram, noise = len(candidates), candidates.model_gram, candidates.job.defence.noise
    in_cluster = np.ones(client_count, bool)
    if client_count > 2:
        norms = np.sqrt(np.diagonal(gram)).clip(1e-30)
        cosine_distances = (1 - gram / np.outer(norms, norms)).clip(0) * (1 - np.eye(client_count))
        clusterer = HDBSCAN(
            client_count // 2 + 1, min_samples=1, metric="precomputed", allow_single_cluster=True, copy=True
        )
        in_cluster = labels >= 0 if (labels := clusterer.fit_predict(cosine_distances)).max() >= 0 else in_cluster
    deviation = (0.001 if noise is None else noise) * compute_median_norm(candidates)
    return Ruling(
        dict.fromkeys(np.flatnonzero(~in_cluster).tolist(), Reason(ReasonCode.FLAME)),
        changes=compute_noisy_mean(candidates, np.flatnonzero(in_cluster).tolist(), deviation),
    )
