"""A secret-shared round with all its parties in one process, and no ledger."""

from dataclasses import replace

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedloom.aggregation import LATEST_RULES_VERSION, Participation, ServerState, compute_round
from fedloom.aggregation.secure import keys
from fedloom.aggregation.secure.backend import simulate_secure_updates
from fedloom.aggregation.secure.grouping import TensorGrouping, align_exponents
from fedloom.aggregation.secure.secret_sharing import decode_shared_update, encode_shared_update
from fedloom.aggregation.secure.share_holder import ShareHolder
from fedloom.aggregation.secure.sum_weights import MixingPolicy
from fedloom.aggregation.secure.transcript import RevealedRound
from fedloom.job.loader import load_job
from fedloom.tensors.update import QuantisedTensor, make_label, make_update
from fedloom.tensors.weights import Layout

ORGANISATIONS = ("A", "B", "C")
PRIVATE_KEYS = [X25519PrivateKey.generate() for _ in ORGANISATIONS]
PUBLIC_KEYS = [keys.get_public_key(key) for key in PRIVATE_KEYS]
LAYOUT = Layout(
    parameters=("a.weight", "a.bias", "b.weight", "b.bias"),
    buffers=("n.running_mean", "n.running_var"),
    integer_buffers=("n.num_batches_tracked", "seen"),
)
SHAPES = dict(zip(LAYOUT.averaged, [(70, 70), (70,), (30, 10), (1,), (150,), (150,)], strict=True))
INITIAL_MODEL = {name: np.ones(shape, np.float32) for name, shape in SHAPES.items()} | {
    name: np.zeros((), np.int64) for name in LAYOUT.integer_buffers
}
GROUPING = TensorGrouping(LAYOUT, INITIAL_MODEL)
INITIAL_STATE = ServerState(LAYOUT, INITIAL_MODEL, LATEST_RULES_VERSION)


def make_secure_job(client_count=9, defence="none", **tables):
    """Return a secret-shared job with `tables` as further settings."""
    privacy = {"mode": "secret-shared", **tables.pop("privacy", {})}
    return load_job({"data": {"clients": client_count}, "defence": {"name": defence}, "privacy": privacy, **tables})


def make_random_updates(job, scales, seed=0, sample_counts=None):
    """Return one update for each of `scales`, by client index."""
    rng, updates = np.random.default_rng(seed), {}
    for client_index, scale in enumerate(scales):
        trained = {name: (1 + rng.normal(0, scale / 100, shape)).astype(np.float32) for name, shape in SHAPES.items()}
        trained |= {name: np.array(5 + client_index) for name in LAYOUT.integer_buffers}
        update = make_update(LAYOUT, INITIAL_MODEL, trained, sample_counts[client_index] if sample_counts else 10)
        updates[client_index] = align_exponents(LAYOUT, update, job.privacy)
    return updates


def add_to_values(update, name, addends):
    """Return `update` with 64-bit `addends` added to the first values of a tensor, as a malicious node can share it."""
    values = update.changes[name].values.astype(np.int64)
    values[: len(addends)] += np.array(addends, np.int64)
    return replace(update, changes=update.changes | {name: QuantisedTensor(values, update.changes[name].exponent)})


def share_update(update, client_index=0):
    """Return the parsed file of a new sharing of `update`."""
    label = make_label("job", 1, client_index)
    content = encode_shared_update(GROUPING, update, label, PUBLIC_KEYS)
    return decode_shared_update(GROUPING, INITIAL_MODEL, content, label, update.sample_count)


def simulate_round(job, updates, state=INITIAL_STATE):
    """Return the model and the report that a simulation computes, without shares."""
    policy = MixingPolicy(job.privacy.min_mix, {client_index: client_index % 3 for client_index in updates})
    next_state, report = compute_round(job, state, simulate_secure_updates(GROUPING, policy, updates))
    return next_state.model, report


class InProcessRound:
    """All three organisations' sides of a round. Client i belongs to organisation i mod 3."""

    def __init__(self, job, updates, round_number=1, state=INITIAL_STATE):
        self._job, self._state = job, state
        files = {client_index: share_update(update, client_index) for client_index, update in updates.items()}
        self.shares = [
            {client_index: file.decrypt_shares(index, key) for client_index, file in files.items()}
            for index, key in enumerate(PRIVATE_KEYS)
        ]
        self.holders = [
            ShareHolder(index, key, PUBLIC_KEYS, round_number, GROUPING) for index, key in enumerate(PRIVATE_KEYS)
        ]
        self.corruptions = {}
        """By step and organisation, a function that modifies what it reveals."""
        metadata = {client_index: file.metadata for client_index, file in files.items()}
        owners = {client_index: ORGANISATIONS[client_index % 3] for client_index in updates}
        participation = Participation(owners, frozenset(updates))
        self.revealed = RevealedRound(
            job, state, GROUPING, ORGANISATIONS, participation, metadata, (), self.read_reveal
        )

    def compute_result(self):
        """Return the next model and the report."""
        next_state, report = compute_round(self._job, self._state, self.revealed.read_updates())
        return next_state.model, report

    def read_reveal(self, step, organisation):
        """Return what `organisation` reveals in `step`."""
        index, revealed = ORGANISATIONS.index(organisation), self.revealed
        holder, shares = self.holders[index], self.shares[index]
        if step == "coins":
            content = holder.derive_random_seeds()
        elif step == "projections":
            content = holder.compute_projections([shares[i] for i in revealed.client_indices], revealed.projection_seed)
        elif step == "grams":
            content = holder.compute_grams([shares[i] for i in revealed.bounded_indices])
        else:
            content = holder.compute_weighted_sum([shares[i] for i in revealed.bounded_indices], revealed.sum_weights)
        return self.corruptions.get((step, organisation), bytes)(content)


def make_corruption(position, amount):
    """Return a function that adds `amount` to one ring element of a file."""

    def corrupt_file(content):
        elements = np.frombuffer(content, np.int64).copy()
        elements[position : position + 1 or None] += amount
        return elements.tobytes()

    return corrupt_file
