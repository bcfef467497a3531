"""Resuming a sweep, and its summary files. The trials come from `simulate`, so none of these tests starts Ray."""

import csv
import shutil
import socket

import pytest

from fedloom import JobError, UserError, simulate
from fedloom.experiments.sweeps import sweep
from fedloom.experiments.sweeps.grid import plan_trials
from fedloom.experiments.sweeps.tables import write_tables
from fedloom.report.sweep import write_sweep_report
from tests.report.factories import make_result, make_round_result
from tests.report.html_page import HTML_INJECTION, HtmlPage

pytest.importorskip("ray")

JOB, OVER = {"rounds": 2}, {"pool.alpha": [0, 0.1]}


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    for trial in plan_trials(JOB, directory, OVER, {}):
        simulate(trial.job, trial.directory, workers=1)
    sweep(JOB, directory, OVER)
    return directory


@pytest.fixture
def output_directory(finished_sweep, tmp_path):
    return shutil.copytree(finished_sweep, tmp_path / "output")


def test_trials_are_kept_when_a_key_joins_the_grid(output_directory):
    trials = sweep(JOB, output_directory, OVER | {"seed": [1]}, on_cell=pytest.fail)
    assert [trial.name for trial in trials] == ["pool.alpha=0", "pool.alpha=0.1"]
    assert [(row["seed"], float(row["accuracy"])) for row in read_csv_rows(output_directory / "results.csv")] == [
        ("1", trial.result.rounds[-1].accuracy) for trial in trials
    ]
    assert [row["round"] for row in read_csv_rows(output_directory / "rounds.csv")] == ["1", "2", "1", "2"]


@pytest.mark.parametrize(
    ("job", "over", "difference"),
    [
        ({"rounds": 3}, OVER, "rounds is 2 there and 3 here"),
        (JOB | {"train": {"epochs": 2}}, {"pool.alpha": [0.5]}, "train.epochs is 1 there and 2 here"),
        (JOB, {"seed": [1, 2]}, "pool.alpha is 0.1 there and 0.0 here"),
    ],
)
def test_another_jobs_trials_are_neither_reused_nor_overwritten(output_directory, job, over, difference):
    files_before = read_files(output_directory)
    with pytest.raises(UserError, match=difference):
        sweep(job, output_directory, over)
    assert read_files(output_directory) == files_before


def test_a_directory_that_is_not_a_sweeps_is_refused(output_directory, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    for directory in (tmp_path, output_directory / "pool.alpha=0"):
        with pytest.raises(UserError, match="not a sweep's"):
            sweep(JOB, directory, OVER)
    assert (tmp_path / "results.csv").read_text() == "mine"


@pytest.mark.parametrize("address_format", ["127.0.0.1:{}", "ray://127.0.0.1:{}", "127.0.0.1"])
def test_an_address_with_no_cluster_gets_one_message(tmp_path, address_format):
    with socket.socket() as unused_port, pytest.raises(UserError, match="Cannot join a Ray cluster"):
        unused_port.bind(("127.0.0.1", 0))
        sweep(JOB, tmp_path, OVER, address=address_format.format(unused_port.getsockname()[1]))


def test_user_text_is_escaped_in_the_tables_and_the_report(tmp_path):
    texts = ["=1+1", " @SUM(A1)", '-2,"x"\n+3', HTML_INJECTION]
    trials = plan_trials({}, tmp_path, {"purpose": texts, "seed": [1, 2]}, {})
    for trial in trials[:-2]:
        trial.result = make_result([make_round_result(1, accuracy=0.4 * trial.job.seed)])
    trials[-1].error = JobError("=" + HTML_INJECTION)
    write_tables(trials, tmp_path)
    write_sweep_report(trials, tmp_path / "report.html")

    table = read_csv_rows(tmp_path / "results.csv")
    assert [row["purpose"] for row in table[::2]] == ["'" + text for text in texts[:3]] + [HTML_INJECTION]
    assert [(row["status"], row["error"]) for row in table[-2:]] == [
        ("unfinished", ""),
        ("failed", "'=" + HTML_INJECTION),
    ]
    assert read_csv_rows(tmp_path / "rounds.csv")[0]["purpose"] == "'=1+1"
    page = HtmlPage(tmp_path / "report.html")
    assert page.is_inert() and "=" + HTML_INJECTION in page.texts
    assert "=1+1 60.0% ± 28.3% 1 2" in page.text
