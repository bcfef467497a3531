"""Run a gateway: `python -m fedloom_gateway CONFIG`."""

import sys
from pathlib import Path

from fedloom.service.entry_point import run_program
from fedloom_gateway.service import run_gateway

run_program(run_gateway, Path(sys.argv[1]))
