"""The callbacks through which a running job reports its progress."""

from collections.abc import Callable

from fedloom.metrics.results import Result, RoundResult

RoundCallback = Callable[[RoundResult], object]


class ProgressListener:
    """Receives a job's progress events. This base class ignores them."""

    def on_start(self, result: Result) -> None:
        """Handle the start of training. `result` holds the pool, and any rounds from before an interruption."""

    def on_round(self, round_result: RoundResult) -> None:
        """Handle a round that has become final."""

    def on_message(self, text: str) -> None:
        """Handle a status message for the user, such as which participants the job is waiting for."""
