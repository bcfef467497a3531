"""Run an aggregator: `python -m fedloom_aggregator CONFIG`."""

import sys
from pathlib import Path

from fedloom.service.entry_point import run_program
from fedloom_aggregator.service import run_service

run_program(run_service, Path(sys.argv[1]))
