"""A job's `report.html`."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from fedloom.common.files import write_atomically
from fedloom.job import AttackSettings
from fedloom.metrics.results import Result, RoundResult
from fedloom.report.curves import BLUE, RED, Line, Panel, render_figure
from fedloom.report.heatmaps import ClientRows, build_flag_heatmap, build_outcome_heatmap
from fedloom.report.rendering import render_template

_TASK_METRIC_TITLES = {
    "auroc": "AUROC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "rmse": "Root mean squared error",
    "mae": "Mean absolute error",
    "r2": "R²",
}


def write_report(result: Result, path: Path) -> None:
    """Render `result` as an HTML report and write it to `path`."""
    attack, rounds = AttackSettings.model_validate(result.job.get("attack") or {}), result.rounds
    attackers = set(map(str, attack.clients))
    attack_start = attack.start_round if attackers else None
    attacked_rounds = [round_result for round_result in rounds if attack.get_active_attackers(round_result.round)]
    clean_rounds = (
        [round_result for round_result in rounds if round_result.round < attack.start_round]
        if attacked_rounds
        else rounds
    )
    rows = ClientRows(result, attackers)
    periods = (
        {"Under attack": attacked_rounds, "Before the attack": clean_rounds} if attacked_rounds else {"": clean_rounds}
    )
    page = render_template(
        "job.html",
        result=result,
        last_round=rounds[-1] if rounds else None,
        attack_start=attack_start,
        rows=rows,
        figures=_render_figures(rounds, attackers, attack_start),
        metrics=_render_metric_figures(rounds),
        flag_heatmaps=[
            (name, period, heatmap)
            for name, period in periods.items()
            if (heatmap := build_flag_heatmap(rows, result.layers, period))
        ],
        outcome_heatmap=build_outcome_heatmap(rows, rounds),
        rejections=_count_rejections(rounds, attack),
        reasons=_group_by_reason(pair for round_result in rounds for pair in round_result.rejected.items()),
        withheld=_group_by_reason(result.pool.withheld.items() if result.pool else ()),
        one_sided_exclusions=[
            (round_result.round, client, refusers)
            for round_result in rounds
            for client, refusers in round_result.one_sided_exclusions.items()
        ],
        attestations=_collect_attestations(result),
    )
    write_atomically(path, page)


def _render_figures(
    rounds: Sequence[RoundResult], attackers: Collection[str], attack_start: int | None
) -> dict[str, Markup | None]:
    """Render the accuracy and drift figures by name. A figure without data is None."""

    def build_line(field: str, label: str = "", colour: str = BLUE) -> Line:
        return Line(label, [(round_result.round, getattr(round_result, field)) for round_result in rounds], colour)

    def build_similarity_line(label: str, colour: str, of_attackers: bool) -> Line:
        samples = (
            (round_result.round, value)
            for round_result in rounds
            for client, value in round_result.similarity.items()
            if (client in attackers) == of_attackers
        )
        return Line(label, samples, colour)

    def render_small_figure(y_label: str, *lines: Line) -> Markup | None:
        return render_figure([[Panel(lines, attack_start=attack_start)]], y_label, as_percent=False)

    accuracy_lines = [build_line("accuracy", "Accuracy"), build_line("backdoor_accuracy", "Backdoor accuracy", RED)]
    honest_line = build_similarity_line("Honest clients" if attackers else "", BLUE, False)
    return {
        "accuracy": render_figure(
            [[Panel(accuracy_lines, attack_start=attack_start)]], "Accuracy", as_percent=True, size=(960, 330)
        ),
        "similarity": render_small_figure(
            "Model similarity", honest_line, build_similarity_line("Attackers", RED, True)
        ),
        "variance": render_small_figure("Similarity variance", build_line("similarity_variance")),
        "divergence": render_small_figure("Weight divergence", build_line("weight_divergence")),
    }


def _render_metric_figures(rounds: Sequence[RoundResult]) -> dict[str, tuple[str, Markup | None]]:
    """Return the title and figure of each metric of the last round. One with a negative value has no figure."""
    figures = {}
    for name in rounds[-1].metrics if rounds else ():
        title = _TASK_METRIC_TITLES.get(name, name)
        points = [
            (round_result.round, round_result.metrics[name]) for round_result in rounds if name in round_result.metrics
        ]
        as_percent = name in ("auroc", "sensitivity", "specificity")
        non_negative = all(value >= 0 for _, value in points)
        figures[name] = (
            title,
            render_figure([[Panel([Line("", points)])]], title, as_percent=as_percent) if non_negative else None,
        )
    return figures


def _count_rejections(rounds: Sequence[RoundResult], attack: AttackSettings) -> dict[str, Any]:
    """Return the rejected and submitted counts for poisoned updates and for the others."""
    submitted: Counter[bool] = Counter()
    rejected: Counter[bool] = Counter()
    for round_result in rounds:
        attackers = set(map(str, attack.get_active_attackers(round_result.round)))
        submitted.update(client in attackers for client in (*round_result.accepted, *round_result.rejected))
        rejected.update(client in attackers for client in round_result.rejected)
    categories = {"Poisoned": True, "Honest" if attack.clients else "Updates": False}
    return {
        name: (rejected[is_poisoned], submitted[is_poisoned])
        for name, is_poisoned in categories.items()
        if submitted[is_poisoned]
    }


def _group_by_reason(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, Counter[str]]]:
    """Group (client, reason) pairs by reason and count each client, with the most frequent reason first."""
    clients: dict[str, Counter[str]] = defaultdict(Counter)
    for client, reason in pairs:
        clients[reason][client] += 1
    return sorted(clients.items(), key=lambda item: -item[1].total())


def _collect_attestations(result: Result) -> dict[str, dict[str, list[int]]]:
    """List the rounds in which each organisation attested, dissented or was absent. Empty without a ledger."""
    voters = {name for round_result in result.rounds for name in (*round_result.attested, *round_result.dissenters)}
    table: dict[str, dict[str, list[int]]] = {}
    for name in sorted(voters.union(result.organisations)) if voters else ():
        table[name] = {"attested": [], "dissented": [], "absent": []}
        for round_result in result.rounds:
            vote = (
                "dissented"
                if name in round_result.dissenters
                else "attested"
                if name in round_result.attested
                else "absent"
            )
            table[name][vote].append(round_result.round)
    return table
