"""The sentences of an audit in which no check failed: what it proved, could not prove, lacks and found.

Only what is missing makes an audit incomplete. `unproved` also has the limits of every audit, and `findings` has what
one dishonest member can cause alone, such as a dissent, so neither changes the status.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from fedloom.audit.channel_replay import ChannelReplay
from fedloom.audit.influence import InfluenceTracker
from fedloom.audit.job_history import JobHistory
from fedloom.audit.result import Audit, RoundList
from fedloom.common.formatting import format_count, format_list
from fedloom.protocol.job_spec import JobSpec
from fedloom.protocol.job_warnings import find_dominant_organisations

_MIN_INDEPENDENT_ORGANISATIONS = 3
"""With fewer, the quorum is every organisation, so none can be outvoted."""
_TERMINATION_STATEMENTS = {
    "rounds": "A quorum signed the job's last round.",
    "target": "A quorum signed that the job had reached its target accuracy.",
    "cancelled": "A quorum of admins signed the job's cancellation.",
    "abandoned": "So many admins signed their withdrawal that no quorum remained.",
}
_UNPROVED_START_STATEMENTS = {
    "seed": (
        "That the seed gives the starting model. The audit builds no model, so this rests on the quorum's signatures, "
        "and holds if one of the signers is honest."
    ),
    "uploaded": (
        "What the starting model holds. The proposer uploaded it as a checkpoint, which nobody can rebuild and which "
        "could contain a backdoor."
    ),
    None: (
        "What the starting model holds. The job does not say whether it came from the seed or was uploaded, so nobody "
        "rebuilt it, and it could contain a backdoor."
    ),
}


@dataclass
class Observations:
    """What the checks collect for the statements, beyond the fields of `Audit`."""

    channels: list[ChannelReplay] = field(default_factory=list)
    """The main channel first."""
    head_block: int | None = None
    """The number of the block whose hash the auditor supplied."""
    anchor_source: str = ""
    last_anchored_block: int = -1
    anchored_round_count: int = 0
    is_fully_anchored: bool = False
    """Whether the anchors cover the job's termination and its last attested round."""
    rounds_not_recomputed: RoundList = field(default_factory=RoundList)
    """Rounds whose updates were deleted under `federation.keep_rounds`."""
    rounds_discarded_early: RoundList = field(default_factory=RoundList)
    rounds_with_substitutes: RoundList = field(default_factory=RoundList)
    """Rounds with a selected client that the job's seed does not select."""
    substituted_clients: set[int] = field(default_factory=set)
    unpurged_clients: list[int] = field(default_factory=list)


def add_statements(
    audit: Audit, observations: Observations, influence: InfluenceTracker, history: JobHistory, job_spec: JobSpec
) -> None:
    """Set `missing`, `proved`, `unproved` and `findings` of `audit`, after every check has passed."""
    audit.missing = [
        *_describe_missing_majority(influence, history),
        *_describe_missing_evidence(audit, observations, job_spec),
    ]
    audit.proved = list(_describe_proved(audit, observations, history, job_spec))
    audit.unproved = list(_describe_unproved(audit, observations, job_spec))
    audit.findings = [*_describe_findings(audit, observations, job_spec), *_describe_influence(audit, influence)]


def _describe_missing_majority(influence: InfluenceTracker, history: JobHistory) -> Iterator[str]:
    if len(history.invited) < _MIN_INDEPENDENT_ORGANISATIONS:
        effect = "which decided alone" if len(history.invited) == 1 else "so either could veto any update"
        yield (
            f"An independent majority. The job invited only {' and '.join(history.invited)}, {effect}. Only a new job "
            "with three or more organisations can be verified."
        )
    elif influence.rounds_without_majority:
        yield (
            f"An independent majority in {influence.rounds_without_majority}. Without "
            f"{format_list(sorted(influence.absent_organisations))}, only {history.quorum} of the "
            f"{len(history.invited)} organisations had a vote, so each could veto any update. Only a new job can be "
            "verified."
        )
    for name, rounds in sorted(influence.veto_rounds.items()):
        yield f"A majority for the exclusions of {rounds}. The refusal of {name} alone removed an update."
    if len({node.organisation for node in history.participants}) > 1:  # Otherwise nobody's updates were left out.
        for name, rounds in sorted(influence.sole_permitted_rounds.items()):
            yield f"A second organisation's updates in {rounds}. All that were permitted came from {name}."


def _describe_missing_evidence(audit: Audit, observations: Observations, job_spec: JobSpec) -> Iterator[str]:
    if not audit.roots_given:
        yield (
            "The members' root certificates, without which anyone could have made this ledger. Pass them with --roots: "
            "your `roots.pem`, or for your own `run` OUT/network or its --network. A gateway needs `home` in its "
            "configuration."
        )
    if observations.rounds_not_recomputed:
        yield (
            f"The updates of {observations.rounds_not_recomputed}, which were deleted and could not be recomputed. "
            "Audit a bundle that was exported before, or one from a member that still has them. A job without "
            "federation.keep_rounds keeps them all."
        )
    if job_spec.privacy.secret_shared and audit.rounds:
        yield (
            "The members' updates, which are secret-shared. The rounds were recomputed from revealed values, which one "
            "organisation could have biased. No audit of a secret-shared job can rule that out."
        )
    if observations.rounds_with_substitutes:
        yield (
            f"The sampled clients of {observations.rounds_with_substitutes}, some of which the quorum replaced. Only a "
            "new job that follows its sampling can be verified."
        )
    if not audit.ending:
        yield "The job's end. Export and audit the job again once it has ended."
    elif not audit.rounds:
        yield "A trained model. The job ended before its first round."


def _describe_proved(audit: Audit, observations: Observations, history: JobHistory, job_spec: JobSpec) -> Iterator[str]:
    channels = observations.channels
    if audit.roots_given:
        yield "The ledger was founded on the root certificates that the auditor supplied."
    blocks = format_count(sum(channel.head.block + 1 for channel in channels), "block")
    transaction_count = sum(channel.transaction_count for channel in channels)
    valid_count = transaction_count - sum(channel.invalid_transaction_count for channel in channels)
    yield f"All {blocks} are chained by hash, and an orderer signed each but a channel's first."
    yield (
        f"The signatures, endorsements and read conflicts of {format_count(transaction_count, 'transaction')} were "
        f"checked again. Only the valid ones, {valid_count:,}, were counted."
    )
    if audit.changes:
        yield "Each change of the consortium or its contract was signed by the admins who may make it."
    if history.members:
        yield f"The admins of {format_list(history.members)} signed their approval before the job started."
    invited_count = len(history.invited)
    quorum = f"at least {history.quorum} of the {invited_count} organisations" if invited_count > 1 else "its proposer"
    if audit.model and job_spec.start == "seed":
        yield f"The starting model was signed by {quorum}. An honest one signs only after rebuilding it from the seed."
    if audit.pool:
        yield f"The pool's contributions were given as offered and accepted by {quorum}, and as many signed its digest."
    if audit.rounds:
        yield f"Every round was closed by the rules, and its permits and result were signed by {quorum}."
    if audit.recomputed and job_spec.privacy.secret_shared:
        yield (
            f"Computing {audit.recomputed:,} of {format_count(audit.rounds, 'round')} again from what the three "
            "organisations revealed gave the signed models and aggregation reports, bit for bit. Each revealed "
            "one sum, over a set that was fixed before, and both holders of each share confirmed its projections and "
            "its sum."
        )
    elif audit.recomputed:
        yield (
            f"Computing {audit.recomputed:,} of {format_count(audit.rounds, 'round')} again from the members' "
            "updates gave the signed models and aggregation reports, bit for bit."
        )
    if audit.ending:
        yield _TERMINATION_STATEMENTS[audit.ending]
    if observations.head_block is not None:
        yield (
            "The chain holds the head that the auditor supplied, so nothing up to block "
            f"{observations.head_block} is left out."
        )
    if observations.anchor_source:
        anchored_rounds = format_count(observations.anchored_round_count, "round")
        coverage = "the whole job" if observations.is_fully_anchored else anchored_rounds
        yield (
            f"Blocks up to {observations.last_anchored_block}, which hold {coverage}, are as anchored by "
            f"{observations.anchor_source}."
        )


def _describe_unproved(audit: Audit, observations: Observations, job_spec: JobSpec) -> Iterator[str]:
    if not audit.roots_given:
        yield (
            "Whose ledger this is. No root certificates were supplied, so the bundle's own were trusted, with the "
            f"fingerprint {audit.fingerprint}."
        )
    if audit.ledger == "embedded":
        yield "That the organisations were independent. This is an embedded ledger: one operator held every key."
    yield (
        "That validation results were right. Permits, deadlines, accuracies and reaching a target are votes: the "
        "audit counts them, and cannot repeat them without the members' data."
    )
    yield _UNPROVED_START_STATEMENTS[job_spec.start]
    if job_spec.privacy.secret_shared:
        yield (
            "That what was revealed follows from the members' updates, which are secret-shared, so that no auditor can "
            "read them. One organisation could have biased the filter through its part of the Gram matrices, or "
            "excluded a node by a false complaint; two could have falsified the sum, or read every update."
        )
    if job_spec.privacy.budget:
        yield "That nodes trained with differential privacy. Each keeps its own budget and account."
    yield "That an update came from honest training, or that a declared number of samples is true."
    if audit.pool:
        yield "What the pool held. Its samples and keys are in no bundle, so its digest rests on the quorum's word."
    if observations.rounds_not_recomputed:
        yield (
            f"The computation of {observations.rounds_not_recomputed}. The updates were deleted as the job's "
            "settings allow, with receipts on the ledger, so those results rest on the quorum's word."
        )
    if not audit.ending:
        yield "How the job ends. It was still running at the bundle's last block."
    yield f"That nothing was added after block {observations.channels[0].head.block}, such as a late dissent."
    if not observations.is_fully_anchored:
        qualifier = f" after block {observations.last_anchored_block}" if observations.anchor_source else ""
        yield f"That all members together did not rewrite the ledger{qualifier}. Only an outside anchor shows that."


def _describe_findings(audit: Audit, observations: Observations, job_spec: JobSpec) -> Iterator[str]:
    for name, organisation in audit.organisations.items():
        if organisation.dissented:
            yield f"{name} signed another result than the quorum in {organisation.dissented}."
        if organisation.untested and job_spec.federation.min_accuracy:
            yield f"{name} skipped the job's accuracy test in {format_count(organisation.untested, 'round')}."
    if observations.rounds_with_substitutes:
        yield (
            f"In {observations.rounds_with_substitutes} the quorum departed from the job's client sampling, in "
            f"favour of clients {format_list(sorted(observations.substituted_clients))}. An experiment does "
            "so for its attackers; no other job may."
        )
    if observations.rounds_discarded_early:
        yield (
            f"A member deleted its copy of the updates of {observations.rounds_discarded_early}, which the job's "
            "settings say to keep."
        )
    if observations.unpurged_clients:
        clients = format_list(observations.unpurged_clients)
        yield f"The job has ended, but the bundle shows no purge of the pool contributions of clients {clients}."


def _describe_influence(audit: Audit, influence: InfluenceTracker) -> Iterator[str]:
    for name, organisation in audit.organisations.items():
        if organisation.one_sided_exclusions:
            exclusions = organisation.one_sided_exclusions.items()
            clients = format_list([f"client {index} in {rounds}" for index, rounds in exclusions], 4)
            yield f"Updates that {name} refused were excluded, though no quorum refused them: {clients}."
    if influence.unchanged_rounds:
        yield f"The model was left unchanged in {influence.unchanged_rounds}. The report says why no update was used."
    if len(audit.organisations) == 1:
        return
    node_counts = Counter(node.organisation for node in audit.contributors.values())
    for name in find_dominant_organisations(node_counts):
        fraction = f"{node_counts[name]:,} of the {node_counts.total():,} nodes: half or more"
        yield f"{name} entered {fraction if len(node_counts) > 1 else 'every node'}."
    for name, rounds in sorted(influence.sole_accepted_rounds.items()):
        yield f"In {rounds} the model moved on the updates of {name} alone."
    for name, rounds in sorted(influence.majority_rounds.items()):
        yield f"In {rounds} the model moved mostly on the updates of {name}."
