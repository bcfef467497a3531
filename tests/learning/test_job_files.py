from pathlib import Path

import pytest

from fedloom import load_job
from fedloom.job.loader import parse_changes

TABLE = '[data]\ndataset = "table"\npath = "x.csv"\n[data.table]\nlabel = { column = "y", categories = [0, 1] }\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[train]\nepocs = 2", "train.epocs is not a setting. Did you mean train.epochs?"),
        ("learning_rate = 0.1", "Did you mean train.learning_rate?"),
        ("[pool]\nalpha = 1.5", "pool.alpha is 1.5, but it should be less than or equal to 1."),
        ('rounds = "ten"', "rounds is 'ten'"),
        ("# lost", "sets nothing"),
        ("rounds = ", "not valid TOML"),
        ('model = "cnn"', "Put its settings under [model]"),
        ('[data]\ndataset = "minst"', "Did you mean 'mnist'?"),
        ('[data]\ndataset = "mnist"\npath = "nowhere"', "there is no directory"),
        ('[data]\ndataset = "mnist"\npath = "."', "holds neither"),
        ('[data]\ndataset = "text"', "data.path is missing"),
        ('[data]\ndataset = "table"', "needs its schema"),
        ('[data]\nfiles = ["a.csv"]', 'files goes only with dataset = "table"'),
        ('[data]\ndataset = "images"\nfiles = ["a"]\nclients = 2', "Remove clients = 2"),
        ("[data]\nbeta = 0.5\ndirichlet = 0.5", "Keep one of them"),
        ("[data]\nclients = 5000", "Lower"),
        ('[model]\nloss = "mse"', "mse does not suit"),
        ("[model]\nclass_weights = [1, 2]", "Give 10 numbers"),
        ('[model]\nstart = "absent.safetensors"', "model.start: cannot read"),
        ("[attack]\ntarget = 10", "from 0 to 9"),
        (TABLE + "features.x = { range = [2, 1] }", "data.table.features.x: a range goes from a lower"),
        (TABLE + "features.x = {}", "just one of range, categories"),
        (TABLE + "features.x = { rnage = [0, 1] }", "Did you mean data.table.features.x.range?"),
        (TABLE + "features.Y = { range = [0, 1] }", "'y' is named twice"),
        (TABLE + "features.x = { range = [0, 1] }", "Cannot read x.csv"),
    ],
)
def test_an_invalid_job_file_gives_one_message_and_exit_code_2(content, message, cli):
    Path("job.toml").write_text(content)
    completed = cli("simulate", "job.toml", "--out", "out")
    assert (completed.code, completed.err.count("\n")) == (2, 1)
    assert message in completed.err
    assert not Path("out/result.json").exists()


def test_a_file_saved_on_windows_is_the_same_job(tmp_path):
    (path := tmp_path / "job.toml").write_bytes(b'\xef\xbb\xbfrounds = 3\r\n[model]\r\nname = "CNN"\r\n')
    assert load_job(path) == load_job({"rounds": 3, "model": {"name": "cnn"}})


def test_an_override_removes_its_conflicting_key_and_an_empty_one_restores_the_default():
    changes = parse_changes(["data.beta=0.5", "model.name=cnn", "rounds="])
    job = load_job({"rounds": 3, "data": {"dirichlet": 1.0}}, changes)
    assert (job.data.beta, job.data.dirichlet, job.model.name, job.rounds) == (0.5, None, "cnn", 20)
