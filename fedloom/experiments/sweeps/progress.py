"""A sweep's progress in a terminal or a log."""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from fedloom.common.formatting import format_count, format_percent, replace_unprintable
from fedloom.experiments.sweeps.grid import Trial
from fedloom.metrics.results import RoundResult


class SweepDisplay:
    """Prints a line for each trial that ends and, in a terminal, a progress bar that advances with each round."""

    def __init__(self, on_round: Callable[[RoundResult, Trial], object] | None = None) -> None:
        self._on_round = on_round
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (BarColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("Starting Ray", total=None)
        self._remaining_rounds: dict[Trial, int] = {}
        self._trial_count = self._completed_round_count = 0
        self._start_time = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def on_start(self, trials: Sequence[Trial]) -> None:
        """Print the number of trials, and start the progress bar."""
        self._trial_count = len(trials)
        self._remaining_rounds = {trial: trial.job.rounds for trial in trials if not trial.result}
        finished_count = len(trials) - len(self._remaining_rounds)
        suffix = f", {finished_count:,} finished already" if finished_count else ""
        self._console.print(format_count(len(trials), "trial") + suffix)
        self._bar.start()

    def on_round(self, round_result: RoundResult, trial: Trial) -> None:
        """Advance the progress bar, and pass the round on to the `on_round` callback."""
        self._start_time = self._start_time or time.monotonic() - round_result.seconds
        self._remaining_rounds[trial] = trial.job.rounds - round_result.round
        self._completed_round_count += 1
        self._update_bar()
        if self._on_round:
            self._on_round(round_result, trial)

    def on_trial_end(self, trial: Trial) -> None:
        """Print the trial's final accuracy or its error."""
        del self._remaining_rounds[trial]
        outcome = (
            f"accuracy {format_percent(trial.result.rounds[-1].accuracy)}" if trial.result else f"failed: {trial.error}"
        )
        line = replace_unprintable(f"{trial.name}  {outcome}  ({self._update_bar()})")
        self._console.print(line, style="red" if trial.error else None)

    def _update_bar(self) -> str:
        """Update the progress bar, and return its status text."""
        remaining_round_count = sum(self._remaining_rounds.values())
        status = f"{self._trial_count - len(self._remaining_rounds):,} of {self._trial_count:,} trials"
        if self._completed_round_count and remaining_round_count:
            seconds = (time.monotonic() - self._start_time) * remaining_round_count / self._completed_round_count
            status += f", about {timedelta(seconds=round(seconds))} left"
        total = self._completed_round_count + remaining_round_count
        self._bar.update(self._task, description=status, completed=self._completed_round_count, total=total)
        return status
