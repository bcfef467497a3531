"""Parsing a sweep's axes, and planning its trials."""

import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom import UserError, load_job
from fedloom.experiments.sweeps import sweep
from fedloom.experiments.sweeps.grid import parse_axes, plan_trials


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0, 0.05,1", [0, 0.05, 1]),
        ("mnist,fashion-mnist,my.code:load", ["mnist", "fashion-mnist", "my.code:load"]),
        ("[],[0],[0,1]", [[], [0], [0, 1]]),
        ("true,false", [True, False]),
        ("\"a,b\",'c]',a=b", ["a,b", "c]", "a=b"]),
        ("{clients=[0,1], scale=2},{}", [{"clients": [0, 1], "scale": 2}, {}]),
    ],
)
def test_values_are_toml_or_bare_text(text, values):
    assert parse_axes([f"key={text}"]) == {"key": values}


@pytest.mark.parametrize("assignments", [["seed"], ["seed="], ["=1"], ["seed=1,,2"], ["a=[0,1"], ["seed=1", "seed=2"]])
def test_a_malformed_axis_is_refused(assignments):
    with pytest.raises(UserError):
        parse_axes(assignments)


@pytest.mark.parametrize(
    ("over", "options", "message"),
    [
        ({"pool.alpha": [0, 2]}, {}, "pool.alpha is 2"),
        ({"pool.alfa": [0]}, {}, "Did you mean pool.alpha"),
        ({"pool.alpha": [0, 0.0]}, {}, "twice"),
        ({"seed": range(10**12)}, {}, "at most 2,000 trials"),
        ({"seed": range(50), "rounds": range(1, 50)}, {}, "at most 2,000 trials"),
        ({"seed": []}, {}, "no values"),
        ({"data.dataset": "mnist"}, {}, "no values"),
        ({}, {}, "nothing to sweep"),
        ({"device": ["cuda:1"]}, {}, "CUDA_VISIBLE_DEVICES"),
        ({"seed": [1]}, {"changes": {"seed": 2}}, "both set and swept"),
        ({"seed": [1]}, {"workers": 0}, "at least 1"),
    ],
)
def test_every_trial_is_validated_before_anything_is_written(tmp_path, over, options, message):
    with pytest.raises(UserError, match=message):
        sweep({}, tmp_path / "out", over, **options)
    assert not (tmp_path / "out").exists()


def test_names_are_readable_and_do_not_depend_on_spelling_or_order(tmp_path):
    trials = plan_trials(
        {}, tmp_path, {"pool.alpha": [0], "attack.clients": [[], [0, 1]], "data.dataset": ["MNIST"]}, {}
    )
    respelled_trials = plan_trials(
        {}, tmp_path, {"data.dataset": ["mnist"], "attack.clients": [(), (0, 1)], "pool.alpha": np.zeros(1)}, {}
    )
    names = [f"attack.clients={clients},data.dataset=mnist,pool.alpha=0" for clients in ("none", "0+1")]
    assert [trial.name for trial in trials] == [trial.name for trial in respelled_trials] == names


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.sets(st.text(max_size=300) | st.sampled_from(["../..", "a/b", "a_b", "A_B", "x" * 300]), min_size=1))
def test_any_text_gets_a_safe_and_unique_directory_name(tmp_path_factory, texts):
    output_directory = tmp_path_factory.getbasetemp()
    trials = plan_trials({}, output_directory, {"purpose": sorted(texts)}, {})
    assert len({trial.name.lower() for trial in trials}) == len(texts)
    assert all(
        trial.directory.parent == output_directory and trial.name.isascii() and len(trial.name) < 140
        for trial in trials
    )


def test_without_ray_the_message_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UserError, match=r"\.\[sweep\]"):
        sweep({}, tmp_path, {"seed": [1]})


def test_trials_that_may_use_a_gpu_get_a_fraction_that_fits():
    scheduler = pytest.importorskip("fedloom.experiments.sweeps.scheduler")
    gpu_resources, auto_job = {"CPU": 16, "GPU": 1}, load_job({})
    assert all(
        0.99 < count * scheduler.compute_gpu_fraction(auto_job, gpu_resources, count) <= 1 for count in range(1, 101)
    )
    assert (
        scheduler.compute_gpu_fraction(auto_job, {"CPU": 16}, 4)
        == scheduler.compute_gpu_fraction(load_job({"device": "cpu"}), gpu_resources, 4)
        == 0
    )
