"""A job reads only the columns that a table's owner allows."""

import re
import tomllib
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import pytest
import tomli_w

from fedloom import UserError
from fedloom_aggregator import service as aggregator_service
from fedloom_node import service as node_service
from tests.learning.conftest import cli, working_directory  # noqa: F401
from tests.trust.patients import ALLOWED_COLUMNS, BINARY, COLUMNS, FEATURES, build_job, format_config, write_table

SOURCE = {"path": "ward.csv", "allowed_columns": ALLOWED_COLUMNS}
SERVICES = ["node", "held_out", "target"]


@pytest.fixture
def run_check(cli):  # noqa: F811
    """A function that runs `fedloom check` for a source and a job, in a directory with `ward.csv`."""
    write_table(Path("ward.csv"))

    def check_source(source, job, service="node"):
        Path("service.toml").write_text(format_config(service, source))
        Path("job.toml").write_text(tomli_w.dumps(job))
        return cli("check", "service.toml", "job.toml")

    return check_source


def parse_suggested_line(message):
    return tomllib.loads(re.search(r"use it: (.*)", message)[1])


@pytest.mark.parametrize("service", SERVICES)
def test_a_table_needs_allowed_columns_and_the_printed_line_works(service, run_check):
    completed = run_check({"path": "ward.csv", "hold_out": 0.2}, build_job(), service)

    line = parse_suggested_line(completed.err)
    source = line["datasets"]["ward"] if service == "node" else line[service]
    assert (completed.code, source["allowed_columns"], source["hold_out"]) == (2, ALLOWED_COLUMNS, 0.2)
    assert run_check(source, build_job(), service).code == 0


def test_the_printed_line_omits_an_identifier_that_the_job_names(run_check):
    completed = run_check("ward.csv", build_job({"mrn": {"range": [7e6, 8e6]}, **FEATURES}))

    assert parse_suggested_line(completed.err)["datasets"]["ward"]["allowed_columns"] == ALLOWED_COLUMNS
    assert "identifiers: 'mrn'" in completed.err


@pytest.mark.parametrize(
    ("program", "service"), [(node_service, "node"), (aggregator_service, "held_out")], ids=["node", "aggregator"]
)
def test_a_service_does_not_start_without_allowed_columns(program, service, tmp_path):
    write_table(tmp_path / "ward.csv")
    (tmp_path / "service.toml").write_text(format_config(service, "ward.csv"))

    with pytest.raises(UserError, match=re.escape('allowed_columns = ["hiv", "age", "chol", "outcome"]')):
        program.run_service(tmp_path / "service.toml")


def test_the_line_from_a_header_omits_an_identifier_in_any_position_but_no_measurement(tmp_path):
    rows = "".join(f"{index},5;{index % 2};A-{index}\n" for index in range(20))
    (tmp_path / "ward.csv").write_text("mass;outcome;mrn\n" + rows)
    (tmp_path / "node.toml").write_text(format_config("node", "ward.csv"))

    with pytest.raises(
        UserError, match=re.escape('allowed_columns = ["mass", "outcome"], label_columns = ["outcome"]')
    ):
        node_service.run_service(tmp_path / "node.toml")


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize(
    "job",
    [build_job({"hiv": BINARY, **FEATURES}), build_job({" ＨIV_": BINARY}), build_job(label="hiv")],
    ids=["feature", "other spelling", "label"],
)
def test_a_job_that_names_another_column_is_refused(job, service, run_check):
    completed = run_check(SOURCE, job, service)

    assert completed.code == 2 and "not in the allowed_columns" in completed.err and "mrn" not in completed.err


def test_a_parquet_table_is_limited_too_and_names_match_in_any_spelling(run_check):
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("ward.csv"), "ward.parquet")
    source = {"path": "ward.parquet", "allowed_columns": ["AGE", " Chol", "outcome", "not in this file"]}

    assert run_check("ward.parquet", build_job()).code == run_check(source, build_job(label="hiv")).code == 2
    assert run_check(source, build_job()).code == 0


def test_a_job_cannot_rename_the_columns_of_a_file_without_a_header(run_check):
    write_table(Path("ward.csv"), header=None)
    renaming_job = build_job(columns=["mrn", "outcome", "age", "chol", "other"])
    honest_classes = "By class: 0: 75, 1: 75."

    completed = run_check(SOURCE, renaming_job)
    assert completed.code == 2 and "add it beside allowed_columns: columns = [" in completed.err
    assert honest_classes in run_check(SOURCE | {"columns": COLUMNS}, renaming_job).out
    assert honest_classes in run_check(SOURCE | {"allowed_columns": COLUMNS}, build_job(columns=COLUMNS)).out
    assert run_check(SOURCE | {"allowed_columns": COLUMNS}, renaming_job).code == 2


@pytest.mark.parametrize("header", [COLUMNS, None])
def test_init_writes_the_limits_and_warns_about_an_identifier(header, cli):  # noqa: F811
    write_table(Path("ward.csv"), header=header)
    options = [] if header else ["--columns", ",".join(COLUMNS)]

    assert "'mrn' differs in every row" in cli("init", "--table", "ward.csv", "--label", "hiv", *options).out

    source = tomllib.loads(Path("node.toml").read_text())["nodes"][0]["datasets"]["my-table"]
    assert (set(source["allowed_columns"]), source["label_columns"]) == (set(COLUMNS), ["hiv"])
    assert cli("check", "node.toml", "job.toml").code == 0
