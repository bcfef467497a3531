import json
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w
from filelock import FileLock
from safetensors import safe_open

import fedloom
from fedloom import JobError, UserError
from fedloom.tensors import weights
from tests.learning.factories import TINY_JOB, make_tiny_job, simulate_tiny_job, write_price_table

SIX_ROUND_JOB = {"rounds": 6, "defence__name": "default", "pool__alpha": 0.1}


@pytest.fixture(scope="module")
def uninterrupted_digests(tmp_path_factory):
    return [
        round_result.model_sha256
        for round_result in simulate_tiny_job(tmp_path_factory.mktemp("whole"), **SIX_ROUND_JOB).rounds
    ]


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file() and file.name != ".lock"}


def simulate_until_interrupt(output_directory, last_round):
    def raise_interrupt(round_result):
        if round_result.round == last_round:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fedloom.simulate(make_tiny_job(**SIX_ROUND_JOB), output_directory, workers=1, on_round=raise_interrupt)


def test_an_interrupted_job_resumes_after_its_last_round(uninterrupted_digests, tmp_path):
    simulate_until_interrupt(tmp_path, last_round=4)
    result = fedloom.simulate(
        make_tiny_job(**SIX_ROUND_JOB), tmp_path, workers=1, on_round=(reported_rounds := []).append
    )
    assert [round_result.round for round_result in reported_rounds] == [5, 6]
    assert [round_result.model_sha256 for round_result in result.rounds] == uninterrupted_digests


def test_a_killed_job_ends_on_the_same_model(uninterrupted_digests, working_directory):
    kill = "lambda record: record.round == 4 and os.kill(os.getpid(), 9)"
    job_settings = make_tiny_job(**SIX_ROUND_JOB).model_dump()
    code = f"import fedloom, os; fedloom.simulate({job_settings}, 'out', workers=1, on_round={kill})"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    assert 1 <= len(fedloom.Result.load(Path("out")).rounds) <= 4
    assert [
        round_result.model_sha256 for round_result in simulate_tiny_job("out", **SIX_ROUND_JOB).rounds
    ] == uninterrupted_digests
    assert not Path("out/.unfinished").exists()


def test_a_damaged_checkpoint_is_not_trained_on(tmp_path):
    simulate_until_interrupt(tmp_path, last_round=1)
    next(tmp_path.rglob("model.safetensors")).write_bytes(b"corrupt")
    with pytest.raises(JobError, match="is damaged"):
        simulate_tiny_job(tmp_path, **SIX_ROUND_JOB)


def test_another_jobs_results_are_never_overwritten(tmp_path):
    data, output_directory = write_price_table(tmp_path / "t.csv"), tmp_path / "out"
    first = simulate_tiny_job(output_directory, data=data)
    before = read_files(output_directory)
    assert simulate_tiny_job(output_directory, data=data) == first
    with pytest.raises(UserError, match=r"train\.epochs is 1 there and 2 here"):
        simulate_tiny_job(output_directory, data=data, train__epochs=2)
    with pytest.raises(UserError, match="its data or its starting model differs"):
        simulate_tiny_job(output_directory, data=write_price_table(tmp_path / "t.csv", seed=1))
    assert read_files(output_directory) == before


@pytest.mark.parametrize("name", ["model.safetensors", "exported.safetensors", "report.html", "result.json"])
def test_an_unrelated_file_is_never_overwritten(name, tmp_path):
    (tmp_path / name).write_text("unrelated")
    with pytest.raises(UserError, match="Choose another"):
        simulate_tiny_job(tmp_path)
    assert read_files(tmp_path) == {tmp_path / name: b"unrelated"}


def test_two_commands_never_share_an_output_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("fedloom.experiments.output_ownership._LOCK_TIMEOUT_SECONDS", 0)
    with FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="Another command is writing"):
        simulate_tiny_job(tmp_path)


def test_the_exported_file_is_the_model_with_a_description(tmp_path):
    result = simulate_tiny_job(tmp_path)
    assert weights.compute_digest((tmp_path / "model.safetensors").read_bytes()) == result.model_sha256
    with safe_open(tmp_path / "model.safetensors", "numpy") as plain:
        assert plain.metadata() is None
    with safe_open(tmp_path / "exported.safetensors", "numpy") as exported:
        assert json.loads(exported.metadata()["fedloom"])["samples"]["shape"] == [1, 8, 8]
        assert weights.compute_digest(weights.to_bytes(exported.get_tensors())) == result.model_sha256


def test_consecutive_rejections_appear_in_the_terminal_result_and_report(cli):
    Path("job.toml").write_text(tomli_w.dumps(TINY_JOB | {"rounds": 6, "federation": {"min_accuracy": 1.0}}))
    completed = cli("simulate", "job.toml", "--out", "out", "--workers", 1)
    assert "Look into client 1: rejected 5 times in a row, in rounds 1 to 5: its accuracy" in completed.out
    assert fedloom.Result.load(Path("out")).flagged.keys() == {"0", "1", "2"}
    assert "rejected 6 times in a row" in Path("out/report.html").read_text()
