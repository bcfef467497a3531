"""The Makefile's checks of its prerequisites, and its install command."""

import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="There is no make on PATH")


@pytest.fixture
def make_runner(pytestconfig, tmp_path):
    """A function that runs make in a fresh checkout, with an empty PATH."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(pytestconfig.rootpath / name, tmp_path)

    def run_make(*arguments):
        command = [shutil.which("make"), f"PYTHON={sys.executable}", *arguments]
        return subprocess.run(command, cwd=tmp_path, env={"PATH": str(tmp_path)}, capture_output=True, text=True)

    return run_make


@pytest.mark.parametrize("target", ["demo", "test"])
def test_missing_go_is_reported_once_before_anything_is_installed(make_runner, target, tmp_path):
    result = make_runner(target)
    assert result.returncode == 2 and result.stderr.count("Go, which is not on PATH") == 1
    assert not (tmp_path / ".venv").exists()


def test_missing_python_is_reported_with_the_required_version(make_runner):
    assert "needs Python 3.11 or newer, which python0 is not" in make_runner(".venv/installed", "PYTHON=python0").stderr


def test_demo_installs_no_extra_and_can_use_cpu_only_torch(make_runner):
    commands = make_runner("--dry-run", "demo", "TORCH=cpu").stdout
    assert "--constraints constraints.txt --torch-backend cpu --editable .\n" in commands and "[dev]" not in commands
