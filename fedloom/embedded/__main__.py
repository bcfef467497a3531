"""`python -m fedloom.embedded CONFIG.json` serves an embedded ledger."""

import argparse
import asyncio
import logging
from pathlib import Path

from pydantic import ValidationError

from fedloom.common.errors import UserError
from fedloom.embedded.config import EmbeddedConfig
from fedloom.embedded.server import serve_ledger


def main() -> None:
    """Serve the configured ledger until SIGINT or SIGTERM. Exit with status 2 on a configuration error."""
    parser = argparse.ArgumentParser(prog="python -m fedloom.embedded", description="Serve an embedded ledger.")
    parser.add_argument("config", type=Path)
    path = parser.parse_args().config
    logging.basicConfig(format="%(asctime)s %(message)s")
    try:
        asyncio.run(serve_ledger(EmbeddedConfig.model_validate_json(path.read_bytes())))
    except (OSError, ValidationError) as error:
        parser.exit(2, f"Correct {path} or the files that it names: {error}\n")
    except UserError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
