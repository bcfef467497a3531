"""A few of the drills' faults, and the planning of a drill."""

import pytest

from scripts.drills.faults import FAULTS, STEPS
from scripts.drills.runner import PlannedFault, can_mount, plan_faults, run_drill


def assert_job_survives(network, directory, *faults):
    """Inject `faults`, each a kind and a step. `run_drill` raises on a violated invariant or a failed audit."""
    plan, passed_faults = [PlannedFault(kind, step, seed) for seed, (kind, step) in enumerate(faults, 1)], []
    assert run_drill(network, plan, directory, lambda fault, *_: passed_faults.append(fault)) > len(plan)
    assert passed_faults == plan


@pytest.mark.timeout(900)
def test_job_survives_kills_corrupt_files_and_a_dishonest_organisation(network, tmp_path):
    assert_job_survives(
        network,
        tmp_path,
        ("kill aggregator", "Permit"),
        ("kill node", "Submit"),
        ("kill peer" if network.kind == "fabric" else "kill embedded ledger", "Attest"),
        ("corrupt files", "Measure"),
        ("withhold updates", "Submit"),
        ("attest twice", "Permit"),
    )


def test_job_survives_a_full_disk(embedded_network, tmp_path):
    if not can_mount():
        pytest.skip("mounting a small disk needs root on Linux")
    assert_job_survives(embedded_network, tmp_path, ("fill disk", "Submit"))


def test_seed_determines_a_plan_with_every_kind_and_every_kill_at_every_step():
    plan = plan_faults(FAULTS, 200, seed=1)

    assert plan == plan_faults(FAULTS, 200, seed=1) != plan_faults(FAULTS, 200, seed=2)
    assert len(plan) == 200
    assert {fault.kind for fault in plan} == FAULTS.keys()
    for kind in (kind for kind in FAULTS if kind.startswith("kill")):
        assert {fault.step for fault in plan if fault.kind == kind} == set(STEPS)
