"""FoolsGold (Fung et al., 2020): down-weight clients whose summed output-layer changes have a high cosine."""

import numpy as np

from fedloom.common.reasons import Reason, ReasonCode
from fedloom.defences.interface import Candidates, Ruling

_MAX_FEATURES = 20_000


def filter_updates(candidates: Candidates) -> Ruling:
    """Weight each client by the logit of its dissimilarity to the others, and reject those with weight 0."""
    sizes = {name: candidates.updates[0].changes[name].values.size for name in candidates.layout.parameters[-2:]}
    history = candidates.get_changes(max(sizes, key=sizes.__getitem__))
    history = history[:, :: 1 + history.shape[1] // _MAX_FEATURES]
    for row, client_index in zip(history, candidates.client_indices, strict=True):
        row += candidates.defence_state.get(client_index, 0)

    directions = history / np.linalg.norm(history, axis=1, keepdims=True).clip(1e-30)
    cosines = directions @ directions.T
    np.fill_diagonal(cosines, 0)
    max_cosines = cosines.max(axis=1).clip(1e-30)
    cosines *= np.minimum(max_cosines[:, None] / max_cosines, 1)  # the paper's pardoning step
    trust = (1 - cosines.max(axis=1)).clip(0, 1)
    trust = (trust / max(trust.max(), 1e-30)).clip(1e-30, 0.99)
    weights = (np.log(trust / (1 - trust)) + 0.5).clip(0, 1)
    return Ruling(
        dict.fromkeys(np.flatnonzero(weights == 0).tolist(), Reason(ReasonCode.FOOLSGOLD)),
        weights=weights,
        defence_state={
            client_index: tuple(row.tolist())
            for client_index, row in zip(candidates.client_indices, history, strict=True)
        },
    )
