"""The invariants that must hold after every fault: final rounds never change on any peer, and the job recovers."""

from functools import partial

from fedloom.ledger.records import FinalRound, Outcome, RoundRecord
from scripts.drills.cluster import JobCluster

_RECENT_ROUND_COUNT = 5
_PAGE_SIZE = 100


class InvariantError(Exception):
    """A fault broke a guarantee of `docs/faults.md`, or did not take effect."""


class InvariantChecker:
    """Records each final round when it is first read, and checks every later reading against that record.

    An `observer` is the organisation whose peers are queried.
    """

    def __init__(self, cluster: JobCluster) -> None:
        self._cluster = cluster
        self.contracts = {name: cluster.connect_contract(name, "admin", isolated=True) for name in cluster.admins}
        """Each organisation's own view of the job, which stays readable during a partition."""
        self.final_results: dict[int, Outcome] = {}
        self.dishonest_rounds: dict[str, list[range]] = {name: [] for name in cluster.admins}
        """The rounds in which each organisation was patched to attest wrong models."""
        self._compared_round_count = 0

    def get_open_round(self, observer: str) -> int:
        """Record the observer's new final rounds, and return the first round that is not recorded as final."""
        self._cluster.wait_until(lambda: self._read_final_rounds(observer, len(self.final_results)))
        return len(self.final_results)

    def wait_for_new_round(self, observer: str) -> FinalRound:
        """Wait until a round that has not opened yet is final, and return it."""
        round_number = self.get_open_round(observer) + 1
        self._cluster.wait_until(lambda: self.get_open_round(observer) > round_number, interval_seconds=0.2)
        return self._cluster.call_with_retry(self.contracts[observer].get_final_round, round_number)

    def wait_until_healthy(self) -> None:
        """Wait for a new round in which every node's update is permitted, and every organisation agrees."""
        observer = self._cluster.ledger.organisation
        first_new_round = self.get_open_round(observer) + 1
        expected_counts = self._cluster.experiment.job.data.clients, len(self.contracts)

        def has_healthy_round() -> bool:
            first_round = max(first_new_round, self.get_open_round(observer) - _RECENT_ROUND_COUNT)
            records = self.contracts[observer].list_rounds(first_round, _RECENT_ROUND_COUNT)
            return any((len(record.permitted), len(record.agreed)) == expected_counts for record in records)

        self._cluster.wait_until(has_healthy_round, interval_seconds=0.2)

    def compare_peers(self, all_rounds: bool = False) -> None:
        """Check every organisation's peers against the recorded rounds: the recent ones, or `all_rounds`."""
        first_round = 0 if all_rounds else max(0, self._compared_round_count - _RECENT_ROUND_COUNT)
        recorded_round_count = len(self.final_results)

        def has_caught_up(observer: str) -> bool:
            return self._read_final_rounds(observer, first_round) >= recorded_round_count

        for observer in self.contracts:
            self._cluster.wait_until(partial(has_caught_up, observer))
        self._compared_round_count = recorded_round_count

    def _read_final_rounds(self, observer: str, first_round: int) -> int:
        """Check the observer's final rounds from `first_round` on, and return its open round's number."""
        contract = self.contracts[observer]
        open_round_number = contract.get_status().job.round_number
        for page_start in range(first_round, open_round_number, _PAGE_SIZE):
            for round_record in contract.list_rounds(page_start, min(_PAGE_SIZE, open_round_number - page_start)):
                self._check_round(observer, round_record)
        return open_round_number

    def _check_round(self, observer: str, round_record: RoundRecord) -> None:
        round_number, result = round_record.round_number, round_record.result
        if not result:
            return
        if self.final_results.setdefault(round_number, result) != result:
            raise InvariantError(f"The result of round {round_number} at {observer}'s peers is not the recorded one.")
        if round_number and round_record.previous_model_digest != self.final_results[round_number - 1].model_digest:
            raise InvariantError(f"Round {round_number} does not start from the model of round {round_number - 1}.")
        for organisation in round_record.dissenters:
            if not any(round_number in rounds for rounds in self.dishonest_rounds[organisation]):
                raise InvariantError(f"{organisation} is honest, but attested another result in round {round_number}.")
