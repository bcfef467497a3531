import csv
import io
import re
import secrets
import sys
from pathlib import Path

import pytest

import fedloom
from fedloom import UserError
from fedloom.common.config import read_toml
from fedloom.experiments.hosting.service_configs import build_hosted_job_spec
from fedloom.experiments.setup import set_up_experiment
from fedloom.ledger.client import Client
from fedloom.ledger.contract import Contract
from fedloom.ledger.profile import Profile
from fedloom.protocol.proposal_builder import build_job_spec
from fedloom.tensors import weights
from tests.learning.factories import make_tiny_job, write_file, write_price_table

MODELS = {"my-model": "model:build"}


def replace_in_file(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def test_a_new_project_passes_check_simulate_and_predict_unchanged(cli):
    assert cli("init").code == 0
    checked = cli("check", "node.toml", "job.toml")
    assert checked.code == 0 and "480 samples to train on" in checked.out and "cholesterol is missing in" in checked.out
    assert cli("simulate", "job.toml", "--out", "out", "--workers", 1).code == 0
    assert fedloom.Result.load(Path("out")).rounds[-1].metrics["auroc"] > 0.9
    assert all(name in Path("out/report.html").read_text() for name in ("AUROC", "Sensitivity", "Specificity"))

    predict_command = ("predict", "out/exported.safetensors", "patients.csv")
    assert "--model module:function" in cli(*predict_command).err
    predictions = list(csv.DictReader(io.StringIO(cli(*predict_command, "--model", "model:build").out)))
    rows = list(csv.DictReader(io.StringIO(Path("patients.csv").read_text())))
    assert (
        sum(prediction["prediction"] == row["outcome"] for prediction, row in zip(predictions, rows, strict=True))
        > 0.8 * 600
    )
    assert "exists already" in cli(*predict_command, "--out", "patients.csv").err
    assert "exported.safetensors" in cli("predict", "out/model.safetensors", "patients.csv").err


def test_init_overwrites_nothing(cli):
    Path("model.py").write_text("mine")
    assert cli("init").code == 2
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [("model.py", "mine")]


def test_init_infers_rounded_ranges_and_excludes_identifiers(cli):
    rows = [
        f"{index};Name {index};{41.37 + index * 0.77:.2f};{'=yes' if index % 2 else 'no'}".replace(".", ",")
        for index in range(40)
    ]
    write_file(Path('a "ward".csv'), "\n".join(['Ward 7\nId;Name;"Mass ""kg""\nnet";Ill', *rows]))
    assert cli("init", "--table", 'a "ward".csv', "--label", "ill").code == 0
    assert fedloom.load_job("job.toml").data.table.model_dump(include={"label", "features"}) == {
        "label": {"column": "Ill", "categories": ("=yes", "no")},
        "features": {'Mass "kg"\nnet': {"range": (40, 80)}},
    }
    assert cli("check", "node.toml", "job.toml").code == 0


def test_init_warns_about_a_class_with_one_row(cli):
    write_file(Path("t.csv"), "dose,outcome\n" + "1,ill\n2,well\n" * 10 + "2,ill.\n")
    warning = "'outcome' has 'ill.' in only one row"
    assert (
        warning in cli("init", "--table", "t.csv", "--label", "outcome").out and warning in Path("job.toml").read_text()
    )


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("patients.csv", ",never,", ",nope,", r"patients\.csv, row \d+, column 'smoker'"),
        ("node.toml", "datasets.my-table", "datasets.other", "has no dataset 'my-table'"),
        ("node.toml", '"model:build"', '"other:build"', "not among this machine's `models`"),
        ("job.toml", "learning_rate = 0.05", "learning_rate = 1e9\nweight_decay = 1e9", "would be refused"),
    ],
)
def test_check_finds_what_would_fail_later(name, old, new, message, cli):
    cli("init")
    replace_in_file(name, old, new)
    completed = cli("check", "node.toml", "job.toml")
    assert completed.code == 2 and re.search(message, completed.err)


def test_check_reads_a_proposed_job_from_the_ledger(cli, embedded_network):
    cli("init")
    name = secrets.token_hex(4)
    (job_spec, initial_model) = build_job_spec(read_toml(Path("job.toml")) | {"pool": {"alpha": 0.1}}, MODELS)
    proposal = job_spec.to_proposal(
        name, "", weights.compute_digest(initial_model), dict.fromkeys(embedded_network.organisations, 1)
    )
    with Client(Profile.load(embedded_network.identity("Org1", "admin", "admin"))) as client:
        Contract(client, name).propose_job(proposal)
    replace_in_file("node.toml", '"identity"', f'"{embedded_network.identity("Org1", "node", "checker")}"')
    assert "above this node's max_alpha" in cli("check", "node.toml", name).out
    assert "nor a job on the ledger" in cli("check", "node.toml", "no-such-job").err
    replace_in_file("node.toml", '"model:build"', '"wider:build"')
    Path("wider.py").write_text(Path("model.py").read_text().replace("32", "64"))
    assert "has other tensors" in cli("check", "node.toml", name).err


@pytest.mark.parametrize("own_table", [False, True])
def test_a_job_spec_built_without_data_equals_the_one_built_with_data(own_table, tmp_path):
    job = (
        make_tiny_job(data=write_price_table(tmp_path / "t.csv"), model__loss="huber") if own_table else make_tiny_job()
    )
    experiment = set_up_experiment(job)
    (tmp_path / "t.csv").unlink(missing_ok=True)
    job_spec, initial_model = build_job_spec(job.model_dump(mode="json"), {})
    assert (job_spec, initial_model) == (
        build_hosted_job_spec(experiment),
        weights.to_bytes(experiment.initial_weights),
    )
    assert str(tmp_path) not in job_spec.model_dump_json()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"name": "untrusted:load"}}, "not among this machine's"),
        ({"data": {"dataset": "untrusted:load"}}, r"Set data\.shape"),
        ({"defence": {"name": "untrusted:load"}}, "cannot run on a ledger"),
        ({"model": {"start": "untrusted.py"}}, "none came with the job"),
        (
            {"data": {"dataset": "images", "shape": [1, 2, 2], "classes": [f"{index:040}" for index in range(999)]}},
            "allows",
        ),
    ],
)
def test_building_a_job_spec_imports_and_opens_nothing_that_its_settings_name(settings, message, working_directory):
    Path("untrusted.py").write_text("def load(): pass")
    with pytest.raises(UserError, match=message):
        build_job_spec(settings, {})
    assert "untrusted" not in sys.modules


def test_own_table_and_model_on_a_ledger_give_the_simulations_result(embedded_network, tmp_path, working_directory):
    job = make_tiny_job(
        data=write_price_table(tmp_path / "t.csv"),
        model__name="tests.learning.zoo:build_frozen_regression",
        model__loss="mae",
    )
    hosted = fedloom.run(job, tmp_path / "run", network=embedded_network.directory)
    simulated = fedloom.simulate(job, tmp_path / "simulated", workers=1)
    assert hosted.model_sha256 == simulated.model_sha256
    assert hosted.rounds[-1].metrics == pytest.approx(simulated.rounds[-1].metrics, rel=1e-4)
