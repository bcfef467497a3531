"""Heatmaps with one row per client.

Above `MAX_COLUMNS`, adjacent columns are merged. Above `MAX_ROWS`, the clients excluded least often share one row.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from fedloom.common.formatting import format_count, format_percent, truncate_text
from fedloom.metrics.results import Result, RoundResult

MAX_ROWS, MAX_COLUMNS = 30, 70


@dataclass(frozen=True)
class Heatmap:
    """The column labels of a heatmap, and its cells by row label."""

    columns: list[str]
    bin_size: int
    """The number of layers or rounds in one column."""
    rows: dict[str, list[dict[str, Any] | None]]
    """A cell is None where the client did not participate."""


class ClientRows:
    """The assignment of clients to heatmap rows.

    With more than `MAX_ROWS` clients, only attackers and the clients most often rejected or missing get their own row.
    """

    def __init__(self, result: Result, attackers: Collection[str]) -> None:
        rounds = result.rounds
        exclusion_counts = Counter(
            client for round_result in rounds for client in (*round_result.rejected, *round_result.missing)
        )
        clients = sorted(
            {
                *exclusion_counts,
                *(client for round_result in rounds for client in (*round_result.accepted, *round_result.flags)),
            },
            key=_get_sort_key,
        )
        ranked = sorted(clients, key=lambda client: (client not in attackers, -exclusion_counts[client]))
        shown = sorted(ranked[: MAX_ROWS - 1], key=_get_sort_key) if len(clients) > MAX_ROWS else clients
        self.merged_count = len(clients) - len(shown)
        self._label_by_client = {client: f"Client {truncate_text(client, 24)}" for client in shown}
        self._merged_label = f"{self.merged_count:,} others"
        self.labels = [*self._label_by_client.values(), *([self._merged_label] if self.merged_count else [])]
        self.attacker_labels = {self._label_by_client[client] for client in shown if client in attackers}

    def get_label(self, client: str) -> str:
        """Return the label of the row that shows `client`."""
        return self._label_by_client.get(client, self._merged_label)


def build_flag_heatmap(rows: ClientRows, layers: Sequence[str], rounds: Sequence[RoundResult]) -> Heatmap | None:
    """Build a heatmap of the fraction of its scored `rounds` in which each client's layer was flagged.

    Return None if no client was scored.
    """
    scored_counts: Counter[str] = Counter()
    flag_counts: dict[str, Counter[int]] = defaultdict(Counter)
    for round_result in rounds:
        for client, layer_indices in round_result.flags.items():
            scored_counts[row := rows.get_label(client)] += 1
            flag_counts[row].update(layer_indices)
    if not scored_counts or not layers:
        return None
    bins = _split_into_bins(len(layers))

    def build_cell(row: str, layer_bin: range) -> dict[str, Any] | None:
        if not scored_counts[row]:
            return None
        fraction = sum(flag_counts[row][layer_index] for layer_index in layer_bin) / (
            scored_counts[row] * len(layer_bin)
        )
        names = " to ".join(
            truncate_text(layers[layer_index], 48) for layer_index in sorted({layer_bin[0], layer_bin[-1]})
        )
        return {
            "fraction": fraction,
            "title": f"{names}: {format_percent(fraction)} of {format_count(scored_counts[row], 'update')}",
        }

    cells = {row: [build_cell(row, layer_bin) for layer_bin in bins] for row in rows.labels}
    return Heatmap([truncate_text(layers[layer_bin[0]], 36) for layer_bin in bins], len(bins[0]), cells)


def build_outcome_heatmap(rows: ClientRows, rounds: Sequence[RoundResult]) -> Heatmap | None:
    """Build a heatmap of each client's outcome (accepted, rejected or missing) by round; None without clients."""
    if not rows.labels:
        return None
    bins = [rounds[indices.start : indices.stop] for indices in _split_into_bins(len(rounds))]
    columns = [_build_outcome_column(rows, round_bin) for round_bin in bins]
    cells = {row: [column.get(row) for column in columns] for row in rows.labels}
    return Heatmap([str(round_bin[0].round) for round_bin in bins], len(bins[0]), cells)


def _build_outcome_column(rows: ClientRows, rounds: Sequence[RoundResult]) -> dict[str, dict[str, Any]]:
    outcome_counts: dict[str, Counter[str]] = defaultdict(Counter)
    reasons: dict[str, str] = {}
    for round_result in rounds:
        for outcome in ("accepted", "rejected", "missing"):
            for client in getattr(round_result, outcome):
                outcome_counts[rows.get_label(client)][outcome] += 1
        reasons |= {rows.get_label(client): reason for client, reason in round_result.rejected.items()}
    period = f"Round {rounds[0].round}" if len(rounds) == 1 else f"Rounds {rounds[0].round} to {rounds[-1].round}"
    cells = {}
    for row, counts in outcome_counts.items():
        outcomes = ", ".join(
            f"{count} {outcome}" if counts.total() > 1 else outcome for outcome, count in counts.items()
        )
        reason_suffix = f" ({truncate_text(reasons[row], 120)})" if row in reasons else ""
        fractions = {outcome: counts[outcome] / counts.total() for outcome in ("rejected", "missing")}
        cells[row] = {"title": f"{period}: {outcomes}{reason_suffix}", **fractions}
    return cells


def _split_into_bins(count: int) -> list[range]:
    """Split `range(count)` into at most `MAX_COLUMNS` consecutive ranges."""
    bin_size = math.ceil(count / MAX_COLUMNS)
    return [range(count)[start : start + bin_size] for start in range(0, count, bin_size)]


def _get_sort_key(client: str) -> tuple[int, str]:
    """Order client names numerically, without parsing them."""
    return len(client), client
