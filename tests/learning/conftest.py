import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedloom_cli.main import main


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty working directory with special characters in its name. Its modules are unloaded afterwards."""
    (directory := tmp_path / "my $project #1").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(directory)
    yield directory
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(directory)):
            del sys.modules[name]


@pytest.fixture
def cli(working_directory, monkeypatch, capsys):
    """Run the `fedloom` command in this process. A traceback fails the test."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedloom", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(code=exit_info.value.code or 0, out=stdout, err=stderr)

    previous_handler = signal.getsignal(signal.SIGTERM)
    yield run_command
    signal.signal(signal.SIGTERM, previous_handler)


@pytest.fixture(scope="session")
def real_data():
    if not (directory := os.environ.get("FEDLOOM_TEST_DATA")):
        pytest.skip("FEDLOOM_TEST_DATA does not name a directory of datasets")
    return Path(directory)
