"""The release's result directories, privacy accounts, exported model and token database still work."""

import json
from pathlib import Path
from typing import Any

import pytest

import fedloom
from tests.release import adapter, golden
from tests.release.command import run_fedloom
from tests.release.scenarios import SIMULATED_JOBS


@pytest.fixture
def results_directory(tmp_path: Path) -> Path:
    return golden.extract_fixture("results", tmp_path)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def test_a_finished_result_is_recognised_and_read_without_loss(results_directory: Path) -> None:
    stored = read_json(results_directory / "finished/result.json")

    result = fedloom.simulate(SIMULATED_JOBS["finished"], results_directory / "finished", workers=1)

    assert json.loads(result.model_dump_json(exclude_unset=True)) == stored
    assert result.rules_version == 1


def test_a_report_is_written_from_a_stored_result(results_directory: Path) -> None:
    (report_path := results_directory / "finished/report.html").unlink()

    adapter.rewrite_report(results_directory / "finished")

    assert read_json(results_directory / "finished/result.json")["model_sha256"] in report_path.read_text()


def test_a_simulated_pool_has_the_recorded_digest(results_directory: Path) -> None:
    result = fedloom.simulate(SIMULATED_JOBS["finished"] | {"rounds": 1}, results_directory / "new", workers=1)

    assert result.model_dump()["pool"] == read_json(results_directory / "finished/result.json")["pool"]


def test_an_unfinished_result_resumes_with_its_defence_state(results_directory: Path) -> None:
    stored_rounds, new_rounds = read_json(results_directory / "unfinished/result.json")["rounds"], []

    result = fedloom.simulate(
        SIMULATED_JOBS["unfinished"], results_directory / "unfinished", workers=1, on_round=new_rounds.append
    )

    assert (result.ending, [record.round for record in new_rounds]) == ("rounds", [3, 4])
    saved_rounds = read_json(results_directory / "unfinished/result.json")["rounds"]
    assert [{key: saved[key] for key in stored_rounds[0]} for saved in saved_rounds[:2]] == stored_rounds
    # Only the stored defence state says that client 0 was rejected in round 2, which lowers its limit in round 3.
    limit_before, limit_after = (float(record.rejected["0"].split()[-1]) for record in result.rounds[1:3])
    assert limit_after < limit_before


def test_a_stored_privacy_account_counts_against_the_budget(results_directory: Path) -> None:
    expected = golden.load_expected("budget")

    result = fedloom.simulate(SIMULATED_JOBS["budget"], results_directory / "budget", workers=1)

    # The budget is ε = 3, and the accounts hold round 1. The PRV accountant gives ε = 2.825 after round 2 and 3.361
    # after round 3, so only round 2 is trained. The release's Rényi bound was above 3 for round 2, which it withheld.
    assert [record.rejected for record in result.rounds] == [{}, {}, *expected["rejected"][2:]]
    assert result.epsilon == pytest.approx({"0": 2.825, "1": 2.825}, abs=1e-3)
    for name, account in expected["accounts"].items():
        ((noise, sampling_rate, step_count),) = account["steps"]
        step_counts = adapter.count_account_steps(results_directory / "budget/privacy" / name)
        assert step_counts == {(noise, sampling_rate): 2 * step_count}


def test_an_exported_model_gives_the_recorded_predictions(tmp_path: Path) -> None:
    golden.extract_fixture("exported", tmp_path)

    rows = fedloom.predict(tmp_path / "exported.safetensors", tmp_path / "rows.csv")

    assert rows == [pytest.approx(row, abs=1e-3) for row in golden.load_expected("predictions")]


def test_stored_tokens_keep_their_roles_and_states_and_can_be_revoked(tmp_path: Path) -> None:
    golden.extract_fixture("tokens", tmp_path)
    expected = golden.load_expected("tokens")
    (config_path := tmp_path / "gateway.toml").write_text('identity = "admin"\nfolder = "."\nstore = "127.0.0.1:1"\n')

    assert {secret: adapter.find_token(tmp_path, secret) for secret in expected} == expected
    run_fedloom("tokens", "revoke", config_path, "Ada")
    assert adapter.find_token(tmp_path, next(iter(expected))) == ["Ada", "admin", "revoked"]
