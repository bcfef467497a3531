"""Every file that Fedloom creates has mode 0600 and every directory 0700, even under a umask of 0.

The commands run through `app`, not `main`, so the umask that `main` sets does not hide a writer that relies on it.
"""

import os

import pytest
import tomli_w
from typer.testing import CliRunner

import fedloom
from fedloom_cli.main import app
from tests.file_modes import assert_private
from tests.privacy import models


@pytest.fixture(autouse=True)
def permissive_umask():
    previous_umask = os.umask(0)
    yield
    assert os.umask(previous_umask) == 0, "a library call changed the umask"


def invoke_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_a_project_its_results_and_its_predictions_are_private(tmp_path, monkeypatch):
    invoke_command("init", project := tmp_path / "new/project")
    monkeypatch.chdir(project)
    invoke_command("simulate", "job.toml", "--out", "a/results", "--set", "rounds=1", "--set", "model.name=linear")
    invoke_command("predict", "a/results/exported.safetensors", "patients.csv", "--out", "b/predictions.csv")

    assert_private(tmp_path)
    assert (project / "b/predictions.csv").stat().st_mode & 0o777 == 0o600


def test_checkpoints_accounts_and_tensorboard_logs_are_private(tmp_path):
    pytest.importorskip("opacus")
    pytest.importorskip("tensorboard")
    from fedloom.tensorboard import TensorBoard

    def log_and_check(record):
        tensorboard(record)
        assert_private(tmp_path)

    with TensorBoard(tmp_path / "logs/run") as tensorboard:
        job = models.make_job_settings(clients=3, privacy={"budget": {"epsilon": 50}})
        fedloom.simulate(job, tmp_path / "out", on_round=log_and_check, workers=1)
    assert_private(tmp_path)


def test_a_directory_that_the_user_made_keeps_its_mode(tmp_path):
    (directory := tmp_path / "shared").mkdir(0o755)
    fedloom.simulate(models.make_job_settings(clients=3, rounds=1), directory, workers=1)

    assert directory.stat().st_mode & 0o777 == 0o755
    assert_private(directory)


def test_a_run_with_its_ledger_stores_logs_and_bundle_is_private(tmp_path):
    job = models.make_job_settings(clients=3, rounds=1, pool={"alpha": 0.2, "difficulty": 1})
    fedloom.run(job, tmp_path / "out", on_round=lambda record: assert_private(tmp_path / "out/.unfinished"))
    invoke_command("audit", tmp_path / "out/audit", "--report", tmp_path / "reports/audit.html")
    assert_private(tmp_path)


def test_an_organisations_directory_and_a_certificate_request_are_private(tmp_path):
    members = [{"name": name, "host": f"{name.lower()}.example"} for name in ("North", "South", "West")]
    (consortium_file := tmp_path / "consortium.toml").write_text(tomli_w.dumps({"organisation": members}))
    (directory := tmp_path / "out").mkdir()

    invoke_command("org", "init", directory / "new/home", consortium_file, "North")
    invoke_command("cert", "request", directory / "new/node", "ward")

    assert_private(directory)


def test_the_files_that_fabrics_servers_write_are_private(fabric_network):
    for server in ("peer0", "orderer0"):
        assert_private(fabric_network.directory / "Org1" / server)
