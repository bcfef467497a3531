"""Process setup and exit codes for a long-running service."""

import faulthandler
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from fedloom.common.errors import JobError, UserError

_OPEN_FILE_LIMIT = 10_000
"""Each node has its own connections, and each memory-mapped update is an open file. The usual soft limit is 1,024."""


def run_program(run_service: Callable[[Path], None], config_path: Path) -> NoReturn:
    """Call `run_service(config_path)` as this process's main program, logging to standard error, and then exit.

    SIGINT and SIGTERM exit with code 0. The process exits without joining its threads, which may still be training.
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    faulthandler.enable()  # A crash in native code would otherwise leave nothing in the log.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, _OPEN_FILE_LIMIT)), hard_limit))
    exit_code = 0
    try:
        run_service(config_path)
    except KeyboardInterrupt:
        pass
    except (UserError, JobError) as error:
        print(error, file=sys.stderr)
        exit_code = error.exit_code
    except Exception:
        logging.exception("The service failed")
        exit_code = JobError.exit_code
    sys.stderr.flush()
    os._exit(exit_code)
