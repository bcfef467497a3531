"""One organisation's influence on a job: the rounds in which it could veto an update, or supplied most of the model."""

from collections import Counter, defaultdict
from collections.abc import Collection

from fedloom.aggregation import AggregationReport
from fedloom.audit.channel_replay import ChannelReplay
from fedloom.audit.job_history import JobHistory
from fedloom.audit.quorums import AttestedRound
from fedloom.audit.result import RoundList
from fedloom.job import BaseJob
from fedloom.metrics.exclusions import find_one_sided_exclusions


class InfluenceTracker:
    """Collects, round by round, the evidence for and against an independent majority. Keys are organisations."""

    def __init__(self, history: JobHistory, job: BaseJob, main_channel: ChannelReplay) -> None:
        self._history, self._job, self._main_channel = history, job, main_channel
        self._leave_positions = {call.organisation: call.position for call in history.calls.get_calls(0)["Leave"]}
        self.rounds_without_majority = RoundList()
        """Rounds with no more voters than the quorum, so that each could veto any update."""
        self.absent_organisations: set[str] = set()
        """The invited organisations that had no vote in one of `rounds_without_majority`."""
        self.exclusions: dict[str, dict[int, RoundList]] = defaultdict(lambda: defaultdict(RoundList))
        """The one-sided exclusions in which an organisation refused the update, by client index."""
        self.veto_rounds: dict[str, RoundList] = defaultdict(RoundList)
        """Rounds in which its refusal was the only one against an excluded update."""
        self.sole_permitted_rounds: dict[str, RoundList] = defaultdict(RoundList)
        """Rounds that changed the model, and whose permitted updates were all its own."""
        self.sole_accepted_rounds: dict[str, RoundList] = defaultdict(RoundList)
        """Rounds that changed the model, and whose accepted updates were all its own."""
        self.majority_rounds: dict[str, RoundList] = defaultdict(RoundList)
        """Rounds that changed the model, and in which it had over half, but not all, of the accepted weight."""
        self.unchanged_rounds = RoundList()

    def record_round(self, attested: AttestedRound, report: AggregationReport) -> None:
        """Add a round, from round 1 on, that has passed its checks."""
        voters = self._list_voters(attested)
        if len(voters) <= self._history.quorum:
            self.rounds_without_majority.add_round(attested.number)
            self.absent_organisations |= set(self._history.invited) - set(voters)
        self._record_exclusions(attested)
        if attested.outcome.model_digest == attested.outcome.previous_model_digest:
            self.unchanged_rounds.add_round(attested.number)
        else:
            self._record_sources(attested, report.accepted)

    def _list_voters(self, attested: AttestedRound) -> list[str]:
        """Return the members that cast a ballot in the round, or still could when it became final."""
        final_at = attested.outcome.position
        with_ballot = {ballot.organisation for ballot in attested.calls["Permit"]}
        departed = {name for name, position in self._leave_positions.items() if position < final_at}
        eligible = self._main_channel.get_organisations(final_at.block_number) - departed
        return [name for name in self._history.members if name in with_ballot | eligible]

    def _record_exclusions(self, attested: AttestedRound) -> None:
        refusals = {ballot.organisation: ballot.refused for ballot in attested.calls["Permit"]}
        submitted, permitted = [call.client_index for call in attested.calls["Submit"]], attested.outcome.permitted
        if self._job.privacy.secret_shared:  # One refusal keeps a permitted update out of the sum.
            permitted = [index for index in permitted if not any(index in refused for refused in refusals.values())]
        exclusions = find_one_sided_exclusions(submitted, permitted, refusals, self._history.quorum)
        for client_index, organisations in exclusions.items():
            for name in organisations:
                self.exclusions[name][client_index].add_round(attested.number)
        for name in {organisations[0] for organisations in exclusions.values() if len(organisations) == 1}:
            self.veto_rounds[name].add_round(attested.number)

    def _record_sources(self, attested: AttestedRound, accepted: Collection[int]) -> None:
        submissions, weights = attested.permitted_submissions, Counter[str]()
        for call in submissions:
            if call.client_index in accepted:
                weights[call.organisation] += call.sample_count if self._job.federation.weighting == "samples" else 1
        if len({call.organisation for call in submissions}) == 1:
            self.sole_permitted_rounds[submissions[0].organisation].add_round(attested.number)
        for name, weight in weights.items():
            if 2 * weight > weights.total():
                rounds = self.sole_accepted_rounds if len(weights) == 1 else self.majority_rounds
                rounds[name].add_round(attested.number)
