"""Grouping small tensors with their neighbours under one exponent, so that only whole groups are measured."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise

import numpy as np

from fedloom.common.errors import UserError
from fedloom.common.reasons import Reason
from fedloom.defences.tensor_groups import MIN_GROUP_SIZE, assign_groups
from fedloom.job.privacy import PrivacySettings
from fedloom.tensors.exact_math import compute_squared_norm
from fedloom.tensors.update import MAX_EXPONENT, MIN_EXPONENT, QuantisedTensor, Update, find_update_error
from fedloom.tensors.weights import Array, Layout, Weights, flatten_tensor

MAX_SQUARED_NORM = 2**51
"""The limit on the squared norm of an honest update's integers, which keeps its projections within their bound."""
MAX_GRAM_BYTES = 64 << 20


class TensorGrouping:
    """A model's averaged tensors as one flat array, divided into groups. A group is named after its first tensor."""

    def __init__(self, layout: Layout, model: Weights) -> None:
        self.layout = layout
        self.sizes = {name: flatten_tensor(model[name]).size for name in layout.averaged}
        parameter_groups, buffer_groups = (
            _group_names(names, self.sizes) for names in (layout.parameters, layout.buffers)
        )
        self.members = {names[0]: names for names in parameter_groups + buffer_groups}
        step_counters = tuple(name for name in layout.integer_buffers if _is_step_counter(name, model[name]))
        self.group_layout = Layout(
            parameters=tuple(names[0] for names in parameter_groups),
            buffers=tuple(names[0] for names in buffer_groups),
            integer_buffers=step_counters,
        )
        """A layout with one tensor for each group, and the only integer buffers that leave a node."""
        ends = accumulate((sum(self.sizes[name] for name in names) for names in self.members.values()), initial=0)
        self.spans = [range(start, stop) for start, stop in pairwise(ends)]
        self.size = self.spans[-1].stop

    def check_model_size(self, client_count: int) -> None:
        """Raise UserError if a secret-shared job with `client_count` clients per round cannot protect this model."""
        if len(self.spans) * client_count**2 * 8 > MAX_GRAM_BYTES:
            raise UserError(
                f"The model has too many layers: {len(self.spans)} Gram matrices of {client_count} secret-shared "
                f"updates exceed {MAX_GRAM_BYTES:,} bytes. Lower federation.sampled_share."
            )
        for name, span in zip(self.members, self.spans, strict=True):
            if len(span) < MIN_GROUP_SIZE:
                role = "trainable tensors" if name in self.layout.parameters else "buffers"
                raise UserError(
                    f"The model's {role} hold {len(span)} values, but the revealed inner products of a secret-shared "
                    f"job would disclose fewer than {MIN_GROUP_SIZE}. Use a larger model, or privacy.budget instead."
                )

    def flatten_update(self, update: Update) -> Array:
        """Return all of the update's integers as one flat array."""
        return np.concatenate([update.changes[name].values for name in self.layout.averaged])

    def extract_metadata(self, update: Update) -> Update:
        """Return the public part of `update`: each group's exponent, the step counters and the sample count."""
        exponents = [max(update.changes[name].exponent for name in names) for names in self.members.values()]
        return self.build_metadata(exponents, update.integer_buffers, update.sample_count)

    def build_metadata(self, exponents: Sequence[int], integer_buffers: Weights, sample_count: int) -> Update:
        """Return an update in `group_layout` whose values are placeholders that take no memory."""
        changes = {
            name: QuantisedTensor(np.broadcast_to(np.int16(0), len(span)), exponent)
            for name, span, exponent in zip(self.members, self.spans, exponents, strict=True)
        }
        return Update(
            changes, {name: integer_buffers[name] for name in self.group_layout.integer_buffers}, sample_count
        )


def align_exponents(layout: Layout, update: Update, privacy: PrivacySettings) -> Update:
    """Return `update` with one exponent for each group of parameters and, if the job merges tensors, of buffers.

    An unchanged group gets `MIN_EXPONENT`, so that it never counts towards `privacy.min_mix`.
    """
    changes = dict(update.changes)
    if any(change.exponent > MAX_EXPONENT for change in changes.values()):
        return update  # validation will reject it
    sizes = {name: change.values.size for name, change in changes.items()}
    merged_buffers = layout.buffers if privacy.merges_tensors else ()
    for names in _group_names(layout.parameters, sizes) + _group_names(merged_buffers, sizes):
        exponent = max((changes[name].exponent for name in names if changes[name].values.any()), default=MIN_EXPONENT)
        changes |= {name: _rescale_tensor(changes[name], exponent, name in layout.buffers) for name in names}
    if privacy.secret_shared and sum(sizes.values()) << 30 > MAX_SQUARED_NORM:
        excess = (
            sum(compute_squared_norm(QuantisedTensor(change.values, 0)) for change in changes.values())
            / MAX_SQUARED_NORM
        )
        shift = math.ceil(math.log2(max(excess, 1)) / 2)
        for name, change in changes.items():
            if change.exponent > MIN_EXPONENT:
                changes[name] = _rescale_tensor(change, change.exponent + shift, name in layout.buffers)
    return replace(update, changes=changes)


def find_metadata_error(update: Update) -> Reason | None:
    """Return the result of `find_update_error` for the checks that need no tensor values."""
    return find_update_error(Layout(parameters=()), {}, update)


def _rescale_tensor(change: QuantisedTensor, exponent: int, truncate: bool) -> QuantisedTensor:
    if exponent <= change.exponent:  # only an all-zero tensor gets a lower exponent
        return QuantisedTensor(change.values, exponent)
    values = change.values * np.float32(2.0 ** (change.exponent - exponent))
    return QuantisedTensor((values if truncate else np.rint(values, out=values)).astype(np.int16), exponent)


def _group_names(names: Sequence[str], sizes: Mapping[str, int]) -> list[list[str]]:
    group_indices = dict(zip(names, assign_groups([sizes[name] for name in names]), strict=True))
    return [list(members) for _, members in groupby(names, group_indices.__getitem__)]


def _is_step_counter(name: str, tensor: Array) -> bool:
    """Return whether this is BatchNorm's step count, which follows from public settings.

    Any other integer buffer might depend on the data.
    """
    return name.endswith("num_batches_tracked") and tensor.size == 1
