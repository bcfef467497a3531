"""Detection of updates that a minority of the organisations excluded from a round."""

from collections.abc import Collection, Iterable, Mapping


def find_one_sided_exclusions(
    submitted: Iterable[int], permitted: Collection[int], refusals: Mapping[str, Collection[int]], quorum: int
) -> dict[int, list[str]]:
    """Return the refusing organisations of each client that has no permit although fewer than `quorum` refused it.

    That happens when the other ballots are too few for a quorum, as after an organisation declines or leaves.
    `refusals` has the client indices that each organisation's ballot refuses.
    """
    refusers_by_client = {
        client_index: sorted(organisation for organisation, refused in refusals.items() if client_index in refused)
        for client_index in sorted(submitted)
        if client_index not in permitted
    }
    return {client_index: refusers for client_index, refusers in refusers_by_client.items() if len(refusers) < quorum}
