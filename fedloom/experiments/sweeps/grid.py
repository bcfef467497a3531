"""A sweep's grid: one trial for every combination of the swept values."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedloom.common.errors import JobError, UserError
from fedloom.common.formatting import format_setting
from fedloom.job import Job
from fedloom.job.loader import JobSource, load_job, parse_value
from fedloom.metrics.results import Result, get_job_value

MAX_TRIALS = 2000
_MAX_NAME_LENGTH = 120
_TOKEN_PATTERN = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|.""", re.DOTALL)


@dataclass(eq=False)
class Trial:
    """One combination of the swept values, with its validated job and its output directory."""

    settings: dict[str, Any]
    """The swept keys, with this trial's values."""
    job: Job = field(repr=False)
    directory: Path
    result: Result | None = field(default=None, repr=False)
    """Set once the trial has finished."""
    error: UserError | JobError | None = None
    """Set if it failed."""

    @property
    def name(self) -> str:
        """The name of the trial's directory, such as `pool.alpha=0.05,seed=1`."""
        return self.directory.name


def parse_axes(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Parse the `key=value,value` arguments of `--over`. A comma inside brackets or quotes belongs to its value."""
    axes = {}
    for assignment in assignments:
        key, _, text = map(str.strip, assignment.partition("="))
        if not key or not text:
            raise UserError(f"{assignment!r:.80} sweeps nothing. Write it as key=value,value, such as seed=1,2.")
        if key in axes:
            raise UserError(f"{key} is swept twice. Give all its values to one --over.")
        depth, values = 0, [""]
        for token in _TOKEN_PATTERN.findall(text):
            depth += (token in ("[", "{")) - (token in ("]", "}"))
            if token == "," and not depth:
                values.append("")
            else:
                values[-1] += token
        if depth or not all(map(str.strip, values)):
            raise UserError(f"{assignment!r:.80} has an empty value or an open bracket. Check its commas and brackets.")
        axes[key] = [parse_value(value) for value in values]
    return axes


def plan_trials(
    job: JobSource, output_directory: Path, over: Mapping[str, Iterable[Any]], changes: Mapping[str, Any]
) -> list[Trial]:
    """Return a trial for each combination of the values in `over`. Raise `UserError` if any job is invalid."""
    axes = {key: _list_axis_values(key, values) for key, values in over.items()}
    if not axes:
        raise UserError("There is nothing to sweep. Name a key and its values, such as --over seed=1,2.")
    if conflicts := sorted(axes.keys() & changes.keys()):
        raise UserError(f"{conflicts[0]} is both set and swept. Keep one of the two.")
    if math.prod(map(len, axes.values())) > MAX_TRIALS:
        raise UserError(f"A sweep has at most {MAX_TRIALS:,} trials, and this one has more. Split it into several.")
    trials: dict[str, Trial] = {}
    for values in itertools.product(*axes.values()):
        trial_job = load_job(job, {**changes, **dict(zip(axes, values, strict=True))})
        if ":" in trial_job.device:
            raise UserError('Ray gives each trial its GPU. Set device to "cuda", and choose with CUDA_VISIBLE_DEVICES.')
        dump = trial_job.model_dump(mode="json")
        settings = {key: get_job_value(dump, key) for key in axes}
        if (name := _build_trial_name(settings)) in trials:
            raise UserError(f"The trial {name} occurs twice. Give each value once.")
        trials[name] = Trial(settings, trial_job, output_directory / name)
    return list(trials.values())


def _list_axis_values(key: str, values: Iterable[Any]) -> list[Any]:
    iterable = [] if isinstance(values, str | Mapping) or not isinstance(values, Iterable) else values
    if not (items := list(itertools.islice(iterable, MAX_TRIALS + 1))):
        raise UserError(f"{key} has no values to sweep. Give it a list of them.")
    return [value.item() if hasattr(value, "item") else value for value in items]  # unwrap NumPy scalars


def _build_trial_name(settings: Mapping[str, Any]) -> str:
    """Return a directory name that is safe on any file system. A sanitised or truncated name ends in a digest."""
    texts = {
        key: ("+".join(map(str, value)) or "none") if isinstance(value, list) else format_setting(value)
        for key, value in sorted(settings.items())
    }
    full_name = ",".join(f"{key}={text}" for key, text in texts.items())
    sanitised_name = ",".join(f"{key}={re.sub(r'[^a-z0-9_.+-]+', '_', text.lower())}" for key, text in texts.items())
    if (safe_name := sanitised_name[:_MAX_NAME_LENGTH]) == full_name:
        return safe_name
    return f"{safe_name}-{hashlib.sha256(ascii(full_name).encode()).hexdigest()[:8]}"
