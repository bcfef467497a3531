"""Digests of three rounds with rejections, under each exact defence. Run as a program, it prints them."""

import json

import numpy as np

from fedloom.job.defence import list_exact_defences
from fedloom.tensors import weights
from fedloom.tensors.update import QuantisedTensor, Update
from tests.core.synthetic_rounds import aggregate_plaintext, make_job

CLIENT_COUNT = 33
SHAPES = {"wide": (101, 103), "bias": 7, "last": 301, "norm.running_var": 19}
LAYOUT = weights.Layout(parameters=("wide", "bias", "last"), buffers=("norm.running_var",))


def make_round_updates(round_number):
    """Return updates that use all 16 bits. From round 2, clients 4 and 9 submit the same large update."""
    rng = np.random.default_rng(round_number)

    def make_random_update(exponent):
        rows = {name: rng.integers(-(2**15), 2**15, np.prod(shape), np.int16) for name, shape in SHAPES.items()}
        return Update(
            {name: QuantisedTensor(row, exponent) for name, row in rows.items()}, {}, int(rng.integers(1, 1000))
        )

    updates = {client_index: make_random_update(-22 + client_index % 2) for client_index in range(CLIENT_COUNT)}
    return updates | dict.fromkeys((4, 9), make_random_update(-17)) if round_number > 1 else updates


def compute_rounds_digest(defence, arrival_order=range(CLIENT_COUNT)):
    """Return the digest of all models and reports. The model is float64, so rounding cannot hide a difference."""
    job, report = make_job(defence, defence__attackers=5, federation__weighting="samples"), None
    model, content = {name: np.ones(shape) for name, shape in SHAPES.items()}, b""
    for round_number in (1, 2, 3):
        updates = make_round_updates(round_number)
        model, report = aggregate_plaintext(
            job, LAYOUT, model, {client_index: updates[client_index] for client_index in arrival_order}, report
        )
        content += weights.to_bytes(model) + report.to_bytes()
    return weights.compute_digest(content)


def list_instruction_sets():
    """Return the instruction sets beyond its baseline that NumPy uses in this process."""
    return np.show_config("dicts")["SIMD Extensions"].get("found", [])


if __name__ == "__main__":
    print(
        json.dumps(
            [list_instruction_sets(), {defence: compute_rounds_digest(defence) for defence in list_exact_defences()}]
        )
    )
