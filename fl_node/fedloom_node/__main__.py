"""Run a node: `python -m fedloom_node CONFIG`."""

import sys
from pathlib import Path

from fedloom.service.entry_point import run_program
from fedloom_node.service import run_service

run_program(run_service, Path(sys.argv[1]))
