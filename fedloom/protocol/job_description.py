"""The description of a job that an approver reads: in `fedloom jobs show`, `fedloom check` and the dashboard.

It is derived from the validated spec, which the services also run. Every string from the proposer passes through
`repr`, which quotes it and escapes control characters and bidirectional overrides.
"""

from collections.abc import Iterator, Mapping

from pydantic import BaseModel

from fedloom.common.formatting import format_count
from fedloom.job.table import ColumnSchema, LabelSchema, TableSchema
from fedloom.ledger.records import JobRecord
from fedloom.protocol.description_format import ColumnDescription, DescriptionSection, JobDescription
from fedloom.protocol.job_spec import JobSpec, compute_proposal_digest
from fedloom.protocol.job_warnings import estimate_store_bytes, list_warnings

_START_NOTES = {
    "seed": "The proposer claims that the seed gives the starting model. Each aggregator rebuilds it before round 1.",
    "uploaded": "The proposer supplies the starting model.",
    None: "The job does not say where its starting model comes from.",
}


def describe_job(
    job_spec: JobSpec,
    record: JobRecord | None = None,
    min_deadline: float | None = None,
    own_node_count: int | None = None,
) -> JobDescription:
    """Describe `job_spec`. `record` is the ledger's, and None for a job file.

    `min_deadline` is our aggregator's, and `own_node_count` the number of our nodes that are invited, where known.
    """
    sections = [*_describe_data_and_model(job_spec), *_describe_rounds(job_spec, min_deadline)]
    return JobDescription(
        warnings=list_warnings(job_spec, record, min_deadline),
        summary=list(_summarise_job(job_spec, own_node_count)),
        sections=[*sections, _describe_proposal(job_spec, record)],
        columns=list(_describe_columns(table)) if (table := job_spec.sample_schema.table) else [],
    )


def _summarise_job(job_spec: JobSpec, own_node_count: int | None) -> Iterator[str]:
    """Yield five sentences, in an order that the REST API's `in_words` keeps."""
    pool, privacy = job_spec.pool, job_spec.privacy
    yield (
        f"Each of our nodes gives {100 * pool.alpha:g}% of its samples to a pool that every member can read, "
        f"{'with' if pool.labels else 'without'} their labels, unless its max_alpha is lower."
        if pool.alpha
        else "Our nodes give no samples to a pool, but they send updates that are computed from their samples."
    )
    training_nodes = {None: "Our nodes", 0: "We enter no node, and only validate. The others' nodes"}.get(
        own_node_count, f"Our nodes (at most {own_node_count})"
    )
    yield (
        f"{training_nodes} train the model {job_spec.model_name!r} on their dataset {job_spec.dataset_name!r}, "
        f"for at most {format_count(job_spec.rounds, 'round')}."
    )
    updates = "secret shares of our nodes' updates" if privacy.secret_shared else "our nodes' whole updates"
    results = "test results only from data that we declare public" if privacy.budget else "our rounded test results"
    yield f"Every member receives {updates}, their sample counts, and {results}."
    yield (
        f"The defence “{job_spec.defence.name}” filters every round's updates."
        if job_spec.defence.spec.compares_updates
        else "No defence filters the updates, so any node can poison the model."
    )
    subject = "The model" if privacy.secret_shared else "An update"
    yield (
        f"Differential privacy bounds what an update can reveal: each of our nodes spends at most "
        f"ε = {budget.epsilon:g}, δ = {budget.delta:g} on this job, and never more than its own budget."
        if (budget := privacy.budget)
        else f"{subject} can reveal the samples that it was trained on, even exact rows. Only a privacy budget bounds "
        "that, and this job sets none."
    )


def _describe_data_and_model(job_spec: JobSpec) -> Iterator[DescriptionSection]:
    schema = job_spec.sample_schema
    data = {
        "dataset": job_spec.dataset_name,
        "shape": schema.shape,
        "dtype": schema.dtype,
        "classes": schema.class_count,
    }
    optional = {"class_names": schema.class_names, "vocabulary": schema.vocabulary_size}
    if schema.table:
        optional |= {"missing": schema.table.missing, "columns": schema.table.columns}
    yield _build_section("Data", data | {key: value for key, value in optional.items() if value})
    model = {"name": job_spec.model_name, "bytes": job_spec.model_bytes, "start": job_spec.start, "seed": job_spec.seed}
    yield _build_section("Model", model, _START_NOTES[job_spec.start])
    loss = {"loss": job_spec.loss, "class_weights": job_spec.class_weights or None}
    yield _build_section("Training", dict(job_spec.train) | loss)


def _describe_rounds(job_spec: JobSpec, min_deadline: float | None) -> Iterator[DescriptionSection]:
    job = job_spec.to_job()
    waiting_time = (
        f"Our aggregator waits {max(job.federation.deadline, min_deadline):g} s for a late node."
        if min_deadline
        else "An aggregator waits for the deadline, or for its own min_deadline if that is longer."
    )
    yield _build_section(
        "Rounds",
        {"rounds": job.rounds, "target_accuracy": job.target_accuracy, "clients": job.client_count}
        | dict(job.federation)
        | {"min_updates": job.min_updates},
        f"A round samples {job.clients_per_round:,} of {format_count(job.client_count, 'node')}. {waiting_time}",
        f"Each store keeps up to about {estimate_store_bytes(job_spec) // 10**6 + 1:,} MB.",
    )
    yield _build_section("Defence", dict(job.defence))
    yield _build_section("Pool", dict(job.pool))
    yield _build_section("Privacy", dict(job.privacy))


def _describe_proposal(job_spec: JobSpec, record: JobRecord | None) -> DescriptionSection:
    settings: dict[str, object] = {"rules": job_spec.rules_version}
    if record:
        settings["nodes"] = [
            f"{invitation.name}={invitation.node_count}" for invitation in record.proposal.organisations
        ]
    section = _build_section("Proposal", settings)
    section.settings["layout"] = job_spec.layout_digest
    if record:
        section.settings |= {"model": record.proposal.model_digest, "digest": compute_proposal_digest(record.proposal)}
    return section


def _describe_columns(table: TableSchema) -> Iterator[ColumnDescription]:
    for name, column in ((table.label.column, table.label), *table.features.items()):
        yield ColumnDescription(name=repr(name), is_label=column is table.label, encoding=_describe_encoding(column))


def _describe_encoding(column: ColumnSchema) -> str:
    if isinstance(column, LabelSchema) and column.thresholds:
        encoding = f"classes split at {_format_value(column.thresholds)}"
    elif column.range:
        encoding = f"number, scaled from the range {' to '.join(map(_format_value, column.range))}"
    else:
        encoding = f"one of {_format_value(column.categories)}"
    return f"{encoding}; missing if {_format_value(column.missing)}" if column.missing else encoding


def _build_section(title: str, settings: Mapping[str, object], *notes: str) -> DescriptionSection:
    """Format `settings`, and give the fields of a nested table dotted keys."""
    formatted: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, BaseModel):
            formatted |= {f"{key}.{name}": _format_value(nested_value) for name, nested_value in value}
        else:
            formatted[key] = _format_value(value)
    return DescriptionSection(title=title, settings=formatted, notes=list(notes))


def _format_value(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "unset" if value is None else repr(value).removesuffix(".0")
