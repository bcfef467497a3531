"""The TensorBoard callback."""

import sys

import pytest

from fedloom import UserError, simulate
from fedloom.tensorboard import TensorBoard


def test_tensorboard_reads_back_each_round(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with TensorBoard(tmp_path / "logs") as callback:
        result = simulate({"rounds": 3}, tmp_path / "out", on_round=callback, workers=1)
    events = reader.EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("accuracy")] == [
        (round_result.round, pytest.approx(round_result.accuracy)) for round_result in result.rounds
    ]
    assert "backdoor_accuracy" not in events.Tags()["scalars"]


def test_without_tensorboard_the_message_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(UserError, match=r"\.\[tensorboard\]"):
        TensorBoard(tmp_path)
