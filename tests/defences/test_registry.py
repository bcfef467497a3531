import subprocess
import sys

import numpy as np
import pytest

import fedloom
from fedloom import UserError
from fedloom.defences import Ruling
from fedloom.job.defence import DEFENCES, DefenceSpec, list_defences_for_mode, list_exact_defences
from fedloom.protocol.proposal_builder import build_job_spec
from tests.core.synthetic_rounds import SIZE, assert_close, get_slice, make_honest_rows, make_job, run_round
from tests.defences import custom_defences

SMALL_JOB = {"rounds": 3, "data__clients": 3, "data__samples_per_client": 20, "model__name": "linear"}
INEXACT_DEFENCES = [
    ({"name": "foolsgold"}, "logarithms"),
    ({"name": "dp-noise"}, "Gaussian noise"),
    ({"name": "flame"}, "clustering"),
    ({"name": "fld", "detector": "lof"}, "PyOD's detectors"),
    ({"name": "tests.defences.custom_defences:build_round_robin"}, "code of your own"),
]


def test_a_custom_defence_rejects_and_keeps_state_in_a_simulation(tmp_path):
    result = fedloom.simulate(
        make_job("tests.defences.custom_defences:build_round_robin", **SMALL_JOB), tmp_path, workers=1
    )
    assert [round_result.rejected for round_result in result.rounds] == [
        {client_index: "it is excluded in this round"} for client_index in "012"
    ]


def test_a_custom_defences_weights_clips_and_changes_are_applied(monkeypatch):
    rows, clips = make_honest_rows(3), np.array([[0.5, 1, 1]] * 4)
    ruling = Ruling({2: "no"}, weights=np.array([3.0, 1, 9]), clips=clips, changes={"last": np.ones(SIZE)})
    monkeypatch.setattr(custom_defences, "RULING", ruling)
    change, _ = run_round(make_job("tests.defences.custom_defences:build_constant"), rows)
    assert_close(change[get_slice("first")], (1.5 * rows[0] + rows[1])[get_slice("first")] / 4)
    assert_close(change[get_slice("last")], 1)


def test_a_failing_custom_defence_is_reported_with_its_line():
    with pytest.raises(
        UserError, match=r"custom_defences:build_failing failed: ValueError.*custom_defences\.py, line \d+"
    ):
        run_round(make_job("tests.defences.custom_defences:build_failing"), make_honest_rows())


@pytest.mark.parametrize(
    ("ruling", "message"),
    [
        ([0], "Return a fedloom.defences.Ruling"),
        (Ruling({3: "a client index, not a position"}), "rejected"),
        (Ruling({0: 0.5}), "rejected"),
        (Ruling([0]), "rejected"),
        (Ruling(weights=np.ones(2)), "weights"),
        (Ruling(weights=[1, 1, 1]), "weights"),
        (Ruling(weights=np.array([1, np.nan, 1])), "weights"),
        (Ruling({0: "no"}, weights=np.array([1, 0, 0])), "weights"),
        (Ruling(clips=np.ones(3)), "clips"),
        (Ruling(flags=np.ones((3, 4), bool)), "flags"),
        (Ruling(changes={"lost": np.ones(SIZE)}), "changes"),
        (Ruling(changes={"last": np.full(SIZE, np.inf)}), "changes"),
        (Ruling(defence_state={0: (np.nan,)}), "memory"),
    ],
)
def test_an_invalid_ruling_is_reported_with_the_field_at_fault(monkeypatch, ruling, message):
    monkeypatch.setattr(custom_defences, "RULING", ruling)
    with pytest.raises(UserError, match=message):
        run_round(make_job("tests.defences.custom_defences:build_constant"), make_honest_rows(3))


@pytest.mark.parametrize(("defence", "reason"), INEXACT_DEFENCES)
def test_a_ledger_refuses_an_inexact_defence(defence, reason, tmp_path):
    with pytest.raises(UserError, match=f"cannot run on a ledger: .*{reason}.* Simulate it"):
        fedloom.run(fedloom.load_job(make_job(**SMALL_JOB), {"defence": defence}), tmp_path / "out")


@pytest.mark.parametrize("defence", list_exact_defences())
def test_a_ledger_accepts_each_exact_defence(defence):
    job_spec, _ = build_job_spec({"defence": {"name": defence}, "model": {"name": "linear"}}, {})
    assert job_spec.to_job().defence.name == defence


def test_a_custom_defence_can_use_every_released_name():
    job, rows = make_job("tests.defences.custom_defences:build_with_released_names"), make_honest_rows(3)
    change, report = run_round(job, rows, run_round(job, rows)[1], sample_counts=[10, 20, 30])
    assert (report.rejected, report.defence_state[2], report.flags[0]) == ({1: "no"}, (1, 2), (0, 1, 2, 3))
    assert_close(change[get_slice("first")], (rows[0] + 3 * rows[2])[get_slice("first")] / 8)
    assert_close(change[get_slice("last")], rows[0, get_slice("last")])
    assert Ruling(memory={0: (1.0,)}).memory == Ruling(defence_state={0: (1.0,)}).defence_state == {0: (1.0,)}


def test_one_module_and_one_registry_entry_add_a_defence(monkeypatch, tmp_path):
    monkeypatch.setitem(DEFENCES, "drop-last", DefenceSpec(module=custom_defences.__name__, gram_matrices_only=True))
    result = fedloom.simulate(make_job("drop-last", **SMALL_JOB), tmp_path, workers=1)
    assert [round_result.rejected for round_result in result.rounds] == [{"2": "it is the last"}] * 3
    job_spec, _ = build_job_spec({"defence": {"name": "drop-last"}, "privacy": {"mode": "secret-shared"}}, {})
    assert job_spec.to_job().defence.name == "drop-last"
    with pytest.raises(UserError, match="cannot run the defence drop-last"):
        make_job("drop-last", privacy__mode="paillier")


def test_the_declarations_admit_the_released_defences_to_each_mode():
    assert list_defences_for_mode("secret-shared") == ["default", "fld", "none"]
    assert list_defences_for_mode("paillier") == ["fld"]
    assert DEFENCES.keys() - list_exact_defences() == {"foolsgold", "dp-noise", "flame"}


def test_validating_a_job_imports_no_defence():
    program = (
        "import sys, fedloom; fedloom.load_job({'defence': {'name': 'flame'}}).defence.inexact_reason;"
        "print(sorted({'torch', 'sklearn', 'fedloom.defences'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
