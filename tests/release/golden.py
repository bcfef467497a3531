"""Computes the golden values through an adapter module, and reads the stored fixtures."""

import hashlib
import json
import tarfile
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.numpy

from tests.release import scenarios

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")


def load_expected(name: str) -> Any:
    """Return the recorded values in `fixtures/NAME.json`."""
    return json.loads((FIXTURE_DIRECTORY / f"{name}.json").read_bytes())


def extract_fixture(name: str, directory: Path) -> Path:
    """Extract `fixtures/NAME.tar.xz` into `directory`, and return `directory`."""
    with tarfile.open(FIXTURE_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def compute_scenario(adapter: ModuleType, name: str) -> list[dict[str, Any]]:
    """Return, for each round of a scenario, the rejection reasons and the digests of its updates, model and report."""
    settings, model, report, rounds = scenarios.ROUND_SETTINGS[name], scenarios.build_initial_model(), None, []
    for round_number in range(1, scenarios.ROUND_COUNT + 1):
        files = {
            index: adapter.encode_update(
                settings, model, scenarios.build_trained_model(model, round_number, index), round_number, index
            )
            for index in scenarios.list_clients(round_number)
        }
        model_file, report = adapter.compute_round_files(settings, model, report, round_number, files)
        model = safetensors.numpy.load(model_file)
        contents = {"updates": b"".join(files.values()), "model": model_file, "report": report}
        digests = {key: hashlib.sha256(content).hexdigest() for key, content in contents.items()}
        rounds.append({"rejected": json.loads(report)["rejected"]} | digests)
    return rounds


def compute_ballot_reasons(adapter: ModuleType) -> dict[str, str | None]:
    """Return the reason that a ballot gives for each invalid update and pool contribution."""
    model = scenarios.build_initial_model()
    valid_file = adapter.encode_update({}, model, scenarios.build_trained_model(model, 1, 0), 1, 0)
    return {
        f"update: {case}": adapter.find_update_rejection_reason(model, content, sample_count)
        for case, (content, sample_count) in scenarios.build_invalid_updates(valid_file).items()
    } | {
        f"contribution: {case}": adapter.find_contribution_rejection_reason(content)
        for case, content in scenarios.build_invalid_contributions().items()
    }
