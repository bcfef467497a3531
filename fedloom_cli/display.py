"""Shows a job's progress in the terminal: one line per round, above a progress bar with the remaining time."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rich import progress as rich
from rich.console import Console

from fedloom.common.formatting import format_list, replace_unprintable
from fedloom.experiments.progress import ProgressListener, RoundCallback
from fedloom.job import Job
from fedloom.metrics.rejection_tracker import RejectionTracker
from fedloom.metrics.results import Result, RoundResult

_MAX_LISTED_CLIENTS = 4
_MAX_METRICS = 6
_LEDGER_DESCRIPTIONS = {
    "none": "with no ledger",
    "embedded": "on the embedded ledger",
    "fabric": "on Hyperledger Fabric",
}


class TerminalProgress(ProgressListener):
    """A `ProgressListener` that prints above `bar`, and forwards each round's result to `round_callback`."""

    def __init__(
        self, job: Job, output_directory: Path, bar: rich.Progress, round_callback: RoundCallback | None
    ) -> None:
        self._job, self._output_directory = job, output_directory
        self._bar, self._round_callback = bar, round_callback
        self._task = bar.add_task("starting", total=job.rounds)
        self._has_started, self._rejection_tracker = False, RejectionTracker()

    def on_start(self, result: Result) -> None:
        """Print the job's model, dataset, ledger and pool, and the round after which it resumes."""
        job, self._has_started = self._job, True
        self._rejection_tracker = RejectionTracker.from_rounds(result.rounds)
        platform = f"{_LEDGER_DESCRIPTIONS[result.ledger]} ({result.device})"
        self.on_message(f"Training {job.model.name} on {job.data.dataset} with {job.data.clients} clients, {platform}.")
        if result.pool:
            withheld = f"; not in it: {_format_reasons(result.pool.withheld)}" if result.pool.withheld else ""
            self.on_message(f"The pool holds {result.pool.samples:,} samples{withheld}.")
        if result.rounds:
            self.on_message(f"Resuming after round {len(result.rounds)}.")
        self._bar.reset(self._task, description="training", completed=len(result.rounds))

    def on_round(self, record: RoundResult) -> None:
        """Print the round's metrics, rejections and newly flagged clients."""
        if self._job.attack and self._job.attack.clients and record.round == self._job.attack.start_round:
            self.on_message(f"The attack starts. Attacking clients: {', '.join(map(str, self._job.attack.clients))}.")
        parts = [
            f"round {record.round:>{len(str(self._job.rounds))}}/{self._job.rounds}",
            _format_metrics(record),
            f"{record.seconds:.2f} s",
        ]
        if record.rejected:
            parts.append(f"rejected {_format_reasons(record.rejected)}")
        if record.missing:
            parts.append(f"missing {format_list(record.missing)}")
        if record.dissenters:
            parts.append(f"dissent by {', '.join(record.dissenters)}")
        self.on_message("  ".join(parts))
        newly_flagged = self._rejection_tracker.record_round(record.round, record.accepted, record.rejected)
        self._print_flagged_clients(newly_flagged, self._rejection_tracker.flagged)
        self._bar.advance(self._task)
        if self._round_callback:
            self._round_callback(record)

    def on_message(self, text: str) -> None:
        """Print `text`, with unprintable characters replaced."""
        self._bar.console.print(replace_unprintable(text))
        self._bar.refresh()

    def print_summary(self, result: Result) -> None:
        """Print the final metrics, the flagged clients, and the paths of the model and the report."""
        if not self._has_started:
            self.on_message(f"{self._output_directory} already holds this job's results.")
        target_note = ", having reached its target" if result.ending == "target" else ""
        self.on_message(
            f"Finished after {len(result.rounds)} rounds{target_note}: {_format_metrics(result.rounds[-1])}"
        )
        self._print_flagged_clients(list(result.flagged), result.flagged)
        self.on_message(f"Model   {self._output_directory / 'model.safetensors'} (SHA-256 {result.model_sha256})")
        self.on_message(f"Report  {self._output_directory / 'report.html'}")

    def _print_flagged_clients(self, clients: list[str], flagged: Mapping[str, str]) -> None:
        for client in clients[:_MAX_LISTED_CLIENTS]:
            self.on_message(f"Look into client {client}: {flagged[client]}.")
        if len(clients) > _MAX_LISTED_CLIENTS:
            self.on_message(f"So were {len(clients) - _MAX_LISTED_CLIENTS} more clients; result.json lists them.")


@contextmanager
def show_progress(job: Job, output_directory: Path, tensorboard: bool = False) -> Iterator[TerminalProgress]:
    """Yield a progress display for `job`. With `tensorboard`, it also logs to `output_directory/tensorboard`."""
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    columns = (
        rich.TextColumn("{task.description}"),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TimeRemainingColumn(),
    )
    # auto_refresh would start a thread, which is unsafe because training forks this process.
    bar = rich.Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)
    with ExitStack() as stack:
        round_callback = None
        if tensorboard:
            from fedloom.tensorboard import TensorBoard

            round_callback = stack.enter_context(TensorBoard(output_directory / "tensorboard"))
        try:
            yield TerminalProgress(job, output_directory, stack.enter_context(bar), round_callback)
        except KeyboardInterrupt:
            console.print("Interrupted. The same command resumes the job.")
            raise


def _format_metrics(record: RoundResult) -> str:
    fractions = {"accuracy": record.accuracy, "backdoor": record.backdoor_accuracy}
    parts = [f"{name} {fraction:6.1%}" for name, fraction in fractions.items() if fraction is not None]
    return "  ".join(parts + [f"{name} {value:#.3g}" for name, value in list(record.metrics.items())[:_MAX_METRICS]])


def _format_reasons(reasons: Mapping[str, str]) -> str:
    return format_list([f"{client} ({reason})" for client, reason in reasons.items()], _MAX_LISTED_CLIENTS)
