"""Who took part in a round, and whether the permitted updates are too one-sided to move the model."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from fedloom.common.reasons import Reason, ReasonCode
from fedloom.tensors.update import WITHHELD_DIGEST


@dataclass(frozen=True)
class Participation:
    """The facts about a round that are the same for every attester. The ballots that each has seen are not."""

    sampled: Mapping[int, str]
    """The organisation of each client that was sampled for the round."""
    submitted: frozenset[int]
    """The clients that submitted an update, except those that withheld it because their privacy budget is spent."""
    has_disputes: bool = False
    """Whether one organisation's claim that it cannot read a secret share excluded an update."""

    @classmethod
    def from_submissions(
        cls, client_organisations: Mapping[int, str], selected: Iterable[int], digests: Mapping[int, str]
    ) -> Self:
        """Describe a round on a ledger. `digests` has the digest that each client submitted, by client index."""
        return cls(
            {client_index: client_organisations[client_index] for client_index in selected},
            frozenset(client_index for client_index, digest in digests.items() if digest != WITHHELD_DIGEST),
        )

    def find_imbalance(self, permitted: Collection[int]) -> Reason | None:
        """Return why the updates of the `permitted` clients must not move the model, or None if they may."""
        submitted_counts, permitted_counts = self._count_clients(self.submitted), self._count_clients(permitted)
        if len(permitted_counts) <= 1:
            is_alone = len(permitted_counts) == 1 and len(set(self.sampled.values())) > 1
            return Reason(ReasonCode.SINGLE_ORGANISATION) if is_alone else None

        # An organisation can always get its own updates refused, which is equivalent to not submitting them. That must
        # not freeze the model while two others submit.
        if len(submitted_counts - permitted_counts) == 1 and len(submitted_counts) >= 3 and not self.has_disputes:
            return None
        if 2 * len(permitted) <= len(self.submitted):
            return Reason(ReasonCode.TOO_FEW_PERMITTED)
        if find_gained_majority(submitted_counts, permitted_counts):
            return Reason(ReasonCode.MAJORITY_BY_EXCLUSION)
        return None

    def _count_clients(self, client_indices: Iterable[int]) -> Counter[str]:
        return Counter(self.sampled[client_index] for client_index in client_indices)


def find_gained_majority(previous_counts: Counter[str], counts: Counter[str]) -> str | None:
    """Return the organisation that has more than half of `counts` but not of `previous_counts`, if there is one."""
    organisation = _find_majority(counts)
    return None if organisation == _find_majority(previous_counts) else organisation


def _find_majority(counts: Counter[str]) -> str | None:
    """Return the organisation that has more than half of `counts`, if there is one."""
    return next((organisation for organisation, count in counts.items() if 2 * count > counts.total()), None)
