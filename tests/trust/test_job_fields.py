"""Every field of a job is shown to its approvers, has a row in `docs/trust.md`, and is bounded."""

import json
import re
from typing import get_args

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from fedloom.common.errors import UserError
from fedloom.ledger.records import JobProposal, JobRecord
from fedloom.protocol.job_description import describe_job
from fedloom.protocol.job_spec import JobSpec
from fedloom.protocol.proposal_builder import build_job_spec
from fedloom.protocol.spec_model import build_spec_model
from tests.doc_scripts import ROOT

NODE_COUNTS = {"Org1": 2, "Org2": 2, "Org3": 2}
TABLE = {"label": {"column": "outcome", "categories": [0, 1]}, "features": {"age": {"range": [0, 120]}}}
OTHER_VALUES = {
    "optimiser": "adam", "precision": "bfloat16", "weighting": "samples", "name": "fld", "mode": "secret-shared",
    "range": (1.0, 2.0), "target_accuracy": 0.5, "delta": 1e-7, "min_mix": 3, "min_updates": 5, "clients": 7,
    "sampled_share": 0.9, "alpha": 0.1, "difficulty": 3,
}  # fmt: skip
"""A value other than the default, by key, where the one that `_get_other_value` derives would be invalid."""


def list_fields(model_type, path=()):
    """Yield the path of attribute names, and the key in JSON, of every serialised field that is not a nested table."""
    for name, field in model_type.model_fields.items():
        types = [field.annotation, *get_args(field.annotation)]
        if nested := [each for each in types if isinstance(each, type) and issubclass(each, BaseModel)]:
            yield from list_fields(nested[0], (*path, name))
        elif not field.exclude:
            yield (*path, name), field.alias or name


def replace_field(value, path, key):
    """Return a copy of `value`, without validation, in which the field at `path` has another value."""
    if isinstance(value, dict) and path:
        return {name: replace_field(column, path, key) for name, column in value.items()}
    if path:
        return value.model_copy(update={path[0]: replace_field(getattr(value, path[0]), path[1:], key)})
    return OTHER_VALUES[key] if key in OTHER_VALUES else _get_other_value(value)


def _get_other_value(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, str | tuple):
        return value + ("x" if isinstance(value, str) else (7,))
    return value + 0.25 if isinstance(value, float) else (value or 0) + 1


def build_spec(**settings):
    return build_job_spec({"data": {"clients": 6}, "model": {"name": "linear"}} | settings, {})[0]


def describe_text(job_spec, node_counts=None, **record_fields):
    record = None
    if node_counts:
        proposal = job_spec.to_proposal("job", "", "1" * 64, node_counts)
        fields = {"approvals": {}, "declined": {}, "departed": {}, "members": []} | record_fields
        record = JobRecord.model_construct(proposal=proposal, **fields)
    return " ".join(" ".join(describe_job(job_spec, record).format_lines()).split())


@pytest.fixture(scope="module")
def table_spec():
    return build_spec(data={"dataset": "table", "clients": 6, "table": TABLE})


SPEC_FIELDS = [(path, key) for path, key in list_fields(JobSpec) if key != "format"]  # It has only one value.


@pytest.mark.parametrize(("path", "key"), SPEC_FIELDS, ids=[".".join(path) for path, _ in SPEC_FIELDS])
def test_changing_any_field_of_the_spec_changes_its_description(table_spec, path, key):
    job_spec = build_spec(privacy={"budget": {"epsilon": 1.0}}) if "budget" in path else table_spec
    if path[-2:] == ("features", "categories"):  # A column has either a range or categories.
        job_spec = build_spec(data={"dataset": "table", "table": TABLE | {"features": {"sex": {"categories": [0]}}}})
    changed = (
        job_spec.model_copy(update={"start": "uploaded"}) if key == "start" else replace_field(job_spec, path, key)
    )
    assert describe_text(changed) != describe_text(job_spec)


def test_every_field_has_a_row_in_the_trust_model():
    """A row's first cell has groups of keys, separated by semicolons, each after its tables and a colon."""
    table = (ROOT / "docs/trust.md").read_text().partition("## The fields of a job")[2].partition("\n## ")[0]
    rows = set()
    for group in ";".join(re.findall(r"(?m)^\| (.*?) \|", table)).split(";"):
        tables, _, keys = group.rpartition(":")
        rows |= {(name, key) for name in re.findall(r"`(\w+)`", tables) or [""] for key in re.findall(r"`(\w+)`", keys)}
    table_keys = {"sample_schema": "samples"}
    fields = [*list_fields(JobSpec, ("",)), *list_fields(JobProposal, ("proposal",))]
    assert {(table_keys.get(path[-2], path[-2]), key) for path, key in fields} == rows


@pytest.mark.parametrize(
    ("settings", "node_counts", "record_fields", "warning"),
    [
        ({}, {"Org1": 3, "Org2": 2, "Org3": 1}, {}, "Org1 is invited to enter half of the nodes or more (3 of 6)"),
        ({}, NODE_COUNTS, {"approvals": {"Org1": ["a", "b"], "Org2": []}}, "Org1 enters half of the nodes or more"),
        ({}, {"Org1": 6}, {}, "no independent majority: it invites only 1 organisation,"),
        ({}, {"Org1": 3, "Org2": 3}, {}, "no independent majority: it invites only 2 organisations"),
        (
            {},
            NODE_COUNTS,
            {"members": [*NODE_COUNTS], "departed": {"Org3": ""}},
            "it has 2 of its 3 organisations left",
        ),
        (
            {"federation": {"weighting": "samples"}},
            NODE_COUNTS,
            {},
            "Org1 or Org2 or Org3 would hold half of the weight",
        ),
        (
            {"defence": {"name": "multi-krum", "attackers": 1}},
            NODE_COUNTS,
            {},
            "1 attacker, but Org1 alone has 2 nodes",
        ),
        ({"federation": {"min_updates": 5}}, NODE_COUNTS, {}, "Org1 alone can stall the job"),
        (
            {"defence": {"marked_share": 0.0}, "privacy": {"merge": True}},
            None,
            {},
            "defence.marked_share, privacy.merge",
        ),
        ({"defence": {"name": "krum"}}, None, {}, "keeps a single update"),
        ({"defence": {"name": "none"}}, None, {}, "no defence against poisoned updates"),
        ({"federation": {"min_updates": 3}}, None, {}, "can close with 3 of its 6 updates"),
        ({"federation": {"sampled_share": 0.1}}, None, {}, "samples only 1 node"),
        ({"federation": {"deadline": 86400}}, None, {}, "hold up a round for 24 hours"),
        ({"federation": {"keep_rounds": 1}}, None, {}, "an audit cannot recompute"),
        ({"pool": {"alpha": 0.1, "labels": True}}, None, {}, "10% of each node's, with their labels"),
        ({"privacy": {"budget": {"epsilon": 1e6}}}, None, {}, "ε = 1e+06 protects little"),
        ({"rounds": 100_000, "data": {"clients": 1000}}, None, {}, "can fill 130 GB"),
    ],
)
def test_a_weakness_is_the_first_thing_shown(settings, node_counts, record_fields, warning):
    text = describe_text(build_spec(**settings), node_counts, **record_fields)
    assert text.startswith("Warning: ") and warning in text.partition(" - ")[0]


def test_the_description_gives_the_deadline_that_our_aggregator_keeps():
    description = describe_job(build_spec(federation={"deadline": 1}), min_deadline=30)
    assert "waits 30 s for a late node" in " ".join(" ".join(description.format_lines()).split())
    assert not describe_job(build_spec(federation={"deadline": 30}), min_deadline=30).warnings


def test_all_of_500_columns_are_listed_and_the_warnings_stay_in_view():
    features = {f"c{index}": {"range": [0, 1]} for index in range(500)}
    job_spec = build_spec(data={"dataset": "table", "table": TABLE | {"features": features}}, defence={"name": "none"})
    lines = list(describe_job(job_spec).format_lines())
    assert lines[0] == lines[-1] and lines[0].startswith("Warning: ")
    assert sum(line.startswith("  feature") for line in lines) == 500


@given(text=st.text(st.characters(codec="utf-8") | st.sampled_from(" \n\x1b\u202e"), max_size=300))
def test_a_proposers_text_cannot_control_the_terminal_or_start_a_line(table_spec, text):
    table = table_spec.sample_schema.table
    column = table.features["age"].model_copy(update={"missing": (f"{text}Warning",)})
    schema = table_spec.sample_schema.model_copy(
        update={"class_names": (text, "Warning"), "table": table.model_copy(update={"features": {text: column}})}
    )
    for line in describe_job(table_spec.model_copy(update={"sample_schema": schema})).format_lines():
        assert line.isprintable() and len(line) <= 100 and not line.startswith("Warning")


def forge_proposal(job_spec, changes, rules_version):
    proposal = job_spec.to_proposal("job", "", "1" * 64, NODE_COUNTS)
    settings = json.loads(proposal.settings)
    for key, value in changes.items():
        settings[key] = settings[key] | value if isinstance(value, dict) else value
    return proposal.model_copy(update={"settings": json.dumps(settings), "rules_version": rules_version})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"start": None}, "start is missing"),
        ({"clients": 7}, "invites 6 nodes"),
        ({"federation": {"deadline": 1e9}}, "federation.deadline"),
        ({"train": {"steps": 10**9}}, "train.steps"),
        ({"defence": {"name": "fld", "threshold": 1e9}}, "defence.threshold"),
        ({"defence": {"name": "fld", "threshold": 1e-9}}, "defence.threshold"),
        ({"defence": {"name": "trimmed-mean", "attackers": 0}}, "disables trimmed-mean"),
        ({"model_bytes": 16 << 30}, "built-in model has at most"),
        ({"samples": {"table": None, "shape": [1, 4096, 4096]}}, "values a sample"),
        ({"samples": {"table": None, "shape": [1] * 5000}}, "dimensions"),
        ({"samples": {"table": None, "shape": [4096], "words": 50_000}}, "data.vocabulary"),
        ({"samples": {"shape": [3]}}, "not those that the table's columns give"),
        ({"samples": {"class_names": ["ill", "well"]}}, "not those that the table's columns give"),
    ],
)
def test_a_worst_value_is_refused_but_a_stored_job_with_it_stays_readable(table_spec, changes, message):
    with pytest.raises(UserError, match=message):
        JobSpec.from_proposal(forge_proposal(table_spec, changes, 2))
    assert describe_job(JobSpec.from_proposal(forge_proposal(table_spec, changes, 1))).warnings


def test_an_error_about_a_spec_has_no_control_characters(table_spec):
    with pytest.raises(UserError) as error:
        JobSpec.from_proposal(forge_proposal(table_spec, {"\x1b[2J": 1}, 2))
    assert str(error.value).isprintable()


def test_a_built_in_model_larger_than_declared_is_never_allocated(table_spec):
    """This model would take 67 GB."""
    changes = {"samples": {"table": None, "shape": [1 << 24], "classes": 1000}}
    with pytest.raises(UserError, match="other tensors"):
        build_spec_model(
            JobSpec.from_proposal(forge_proposal(table_spec, changes, 1)), "linear", 0, torch.device("cpu")
        )
