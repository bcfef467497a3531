"""The settings and the memberships of a job that weaken what its members can rely on."""

from collections.abc import Iterator, Mapping

from fedloom.aggregation.rules_v2 import WEIGHT_CAP_RATIO
from fedloom.common.formatting import format_count
from fedloom.defences.default import MAX_WEIGHT_RATIO
from fedloom.job.federation import DEFAULT_DEADLINE_SECONDS
from fedloom.ledger.records import JobRecord
from fedloom.protocol.job_limits import MIN_APPROVED_RULES_VERSION
from fedloom.protocol.job_spec import JobSpec

_WEAK_EPSILON = 10
_LONG_DEADLINE_SECONDS = 6 * 3600
_LARGE_STORE_BYTES = 100 * 10**9


def list_warnings(job_spec: JobSpec, record: JobRecord | None, min_deadline: float | None) -> list[str]:
    """Return the warnings, most serious first. Those about organisations need the ledger's `record`."""
    return [
        *_find_origin_warnings(job_spec),
        *(_find_membership_warnings(job_spec, record) if record else ()),
        *_find_defence_warnings(job_spec),
        *_find_round_warnings(job_spec, min_deadline),
    ]


def find_dominant_organisations(node_counts: Mapping[str, int]) -> list[str]:
    """Return the organisations that have half of the nodes in `node_counts` or more."""
    total = sum(node_counts.values())
    return [name for name, count in node_counts.items() if count and 2 * count >= total]


def estimate_store_bytes(job_spec: JobSpec) -> int:
    """Return about how much each store holds after the last round: every model, and the retained updates."""
    job = job_spec.to_job()
    update_bytes = job_spec.model_bytes * (2 if job.privacy.secret_shared else 0.5)
    retained_round_count = min(job.rounds, job.federation.keep_rounds or job.rounds)
    return int((job.rounds + 1) * job_spec.model_bytes + retained_round_count * job.clients_per_round * update_bytes)


def _find_origin_warnings(job_spec: JobSpec) -> Iterator[str]:
    if job_spec.rules_version < MIN_APPROVED_RULES_VERSION:
        yield f"The job runs under rules version {job_spec.rules_version}, which lets its proposer steer it."
    if job_spec.start != "seed":
        verb = "starts" if job_spec.start else "may start"
        yield (
            f"The job {verb} from an uploaded checkpoint, which nobody can rebuild. It could hold a backdoor, or be "
            "crafted so that updates expose single samples."
        )
    if (budget := job_spec.privacy.budget) and budget.epsilon > _WEAK_EPSILON:
        yield f"The job's ε = {budget.epsilon:g} protects little. Each node's own budget is the real limit."
    if job_spec.pool.alpha:
        labels = "with" if job_spec.pool.labels else "without"
        yield f"Raw samples go to every member: {100 * job_spec.pool.alpha:g}% of each node's, {labels} their labels."


def _find_membership_warnings(job_spec: JobSpec, record: JobRecord) -> Iterator[str]:
    invited = {invitation.name: invitation.node_count for invitation in record.proposal.organisations}
    remaining = record.active_members if record.members else [name for name in invited if name not in record.declined]
    if len(remaining) <= record.quorum:
        membership = (
            f"it invites only {format_count(len(invited), 'organisation')}"
            if len(remaining) == len(invited)
            else f"it has {len(remaining)} of its {len(invited)} organisations left"
        )
        yield (
            f"The job has no independent majority: {membership}, so any one of them can exclude any update. No audit "
            "of it is verified."
        )
    # An organisation that has not answered counts with all of its invited nodes.
    entered = {name: len(record.approvals[name]) if name in record.approvals else invited[name] for name in remaining}
    dominant = find_dominant_organisations(entered)
    for name in dominant:
        verb = "enters" if name in record.approvals else "is invited to enter"
        yield (
            f"{name} {verb} half of the nodes or more ({entered[name]} of {sum(entered.values())}). No defence "
            "stops it from steering the model."
        )
    if not dominant and job_spec.federation.weighting == "samples":
        yield from _find_weight_warnings(job_spec, entered)
    if entered:
        largest = max(entered, key=entered.__getitem__)
        node_count, defence = entered[largest], job_spec.defence
        if not dominant and (job_spec.federation.min_updates or 0) > sum(entered.values()) - node_count:
            yield f"min_updates is so high that {largest} alone can stall the job."
        if defence.spec.uses_attacker_count and defence.attackers is not None and defence.attackers < node_count:
            yield (
                f"The defence tolerates {format_count(defence.attackers, 'attacker')}, but {largest} alone has "
                f"{format_count(node_count, 'node')}."
            )


def _find_weight_warnings(job_spec: JobSpec, node_counts: Mapping[str, int]) -> Iterator[str]:
    """Name the organisations that reach half of the weight by claiming the largest count, if the others are equal."""
    max_ratio = _get_max_weight_ratio(job_spec)
    names = [
        name
        for name, count in node_counts.items()
        if name in find_dominant_organisations({**node_counts, name: int(count * max_ratio)})
    ]
    if names:
        yield (
            f"Updates are weighted by sample counts, which nobody can check. By overstating them, {' or '.join(names)} "
            "would hold half of the weight or more."
        )


def _get_max_weight_ratio(job_spec: JobSpec) -> float:
    """Return the most that a node's weight can be, as a multiple of the median weight."""
    defence_spec = job_spec.defence.spec
    if defence_spec.caps_weights:
        return MAX_WEIGHT_RATIO
    is_capped = defence_spec.compares_updates and job_spec.rules_version >= MIN_APPROVED_RULES_VERSION
    return WEIGHT_CAP_RATIO if is_capped else job_spec.federation.max_samples


def _find_defence_warnings(job_spec: JobSpec) -> Iterator[str]:
    defence_spec = job_spec.defence.spec
    if not defence_spec.compares_updates:
        yield "The job has no defence against poisoned updates."
    if defence_spec.selects_one_update:
        yield "The defence keeps a single update in each round, and that can be an attacker's."
    is_disabled_by = {
        "defence.flatten": defence_spec.uses_detector and job_spec.defence.flatten,
        "defence.marked_share": defence_spec.patch_augmentation and job_spec.defence.marked_share == 0,
        "privacy.merge": defence_spec.gram_matrices_only and defence_spec.compares_updates and job_spec.privacy.merge,
    }
    if keys := [key for key, is_disabled in is_disabled_by.items() if is_disabled]:
        yield f"Part of the defence is switched off by {', '.join(keys)}."


def _find_round_warnings(job_spec: JobSpec, min_deadline: float | None) -> Iterator[str]:
    job, federation = job_spec.to_job(), job_spec.federation
    if 2 * job.min_updates <= job.clients_per_round:
        yield (
            f"A round can close with {job.min_updates} of its {job.clients_per_round} updates, so the slower nodes can "
            "be left out."
        )
    if job.clients_per_round < min(3, job.client_count):
        yield f"A round samples only {format_count(job.clients_per_round, 'node')}, too few for any defence to compare."
    if federation.deadline < (min_deadline or DEFAULT_DEADLINE_SECONDS):
        limit = (
            f"{min_deadline:g} s" if min_deadline else f"{DEFAULT_DEADLINE_SECONDS:g} s unless its operator changes it"
        )
        yield (
            f"The job asks for a deadline of {federation.deadline:g} s, but our aggregator waits for its own "
            f"min_deadline: {limit}."
        )
    if federation.deadline > _LONG_DEADLINE_SECONDS:
        yield f"One silent node can hold up a round for {federation.deadline / 3600:,.0f} hours."
    if federation.keep_rounds and federation.keep_rounds < job.rounds:
        yield (
            f"Updates are deleted after {format_count(federation.keep_rounds, 'round')}, so an audit cannot recompute "
            "the earlier rounds, and is incomplete."
        )
    if (store_bytes := estimate_store_bytes(job_spec)) > _LARGE_STORE_BYTES:
        yield f"The job can fill {store_bytes / 10**9:,.0f} GB of our store."
