"""Runs the `fedloom` command of the environment under test."""

import subprocess
import sys
from pathlib import Path


def run_fedloom(*arguments: object) -> str:
    """Run the command, require exit code 0, and return its standard output."""
    command = [Path(sys.executable).with_name("fedloom"), *map(str, arguments)]
    completed = subprocess.run(command, capture_output=True, text=True, check=False)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout
