"""Limits on how far a minority of organisations can move a pooled figure with false counts."""

from collections.abc import Iterable, Mapping, Sequence

from fedloom.metrics.pooling import Figures

ABSOLUTE_TOLERANCE = 0.04
"""How far a pooled proportion, AUROC or R² may lie outside the range of the median organisations."""
RELATIVE_TOLERANCE = 0.1
"""The same for a figure without a fixed scale, as a fraction of its magnitude."""

_BINARY_METRICS = ("auroc", "sensitivity", "specificity")
_MIN_CONFIRMING_ORGANISATIONS = 3


class FigureBounds:
    """Clamps pooled figures to a band around the median of `claims`, which has one entry per reporting organisation.

    Fewer than half of the `organisation_count` organisations are dishonest. Dropping that many claims from each end
    leaves a range within the honest organisations' range, whatever sample counts the others claim.
    """

    def __init__(self, claims: Sequence[Figures], organisation_count: int) -> None:
        self._claims = [claim for claim in claims if claim.accuracy is not None or claim.metrics]
        self._max_dishonest_count = max(organisation_count - 1, 0) // 2
        self.adjusted: list[str] = []
        """The names of the figures that were clamped."""
        self.unconfirmed: list[str] = []
        """The names of the figures with too few claims for the band to hold."""

    def limit_accuracy(self, pooled: float | None) -> float | None:
        """Return the overall accuracy."""
        values = [claim.accuracy for claim in self._claims]
        return self._limit_figure("accuracy", pooled, values) if self._is_widely_claimed(values) else None

    def limit_backdoor_accuracy(self, pooled: float | None) -> float | None:
        """Return the overall backdoor accuracy."""
        values = [claim.backdoor_accuracy for claim in self._claims]
        return self._limit_figure("backdoor_accuracy", pooled, values) if self._is_widely_claimed(values) else None

    def limit_class_accuracies(self, pooled: Sequence[float | None]) -> list[float | None]:
        """Return the overall accuracy of each class. A class may be present at a single organisation."""
        rows = [claim.accuracy_by_class for claim in self._claims if len(claim.accuracy_by_class) == len(pooled)]
        return [
            self._limit_figure(f"accuracy_by_class[{label}]", value, (row[label] for row in rows))
            for label, value in enumerate(pooled)
        ]

    def limit_metrics(self, pooled: Mapping[str, float]) -> dict[str, float]:
        """Return the task's overall metrics. A minority can neither add a metric nor make one undefined."""
        metrics = {}
        for name in dict.fromkeys([*pooled, *(name for claim in self._claims for name in claim.metrics)]):
            values = [claim.metrics.get(name) for claim in self._claims]
            is_binary_metric = name in _BINARY_METRICS and name in pooled and self._is_binary_task()
            if is_binary_metric or self._is_widely_claimed(values):
                has_fixed_scale = name in (*_BINARY_METRICS, "r2")
                metrics[name] = self._limit_figure(name, pooled.get(name), values, has_fixed_scale)
        return {name: value for name, value in metrics.items() if value is not None}

    def _is_binary_task(self) -> bool:
        return 2 * sum(len(claim.accuracy_by_class) == 2 for claim in self._claims) >= len(self._claims)

    def _is_widely_claimed(self, values: Sequence[float | None]) -> bool:
        return 2 * values.count(None) <= len(values)

    def _limit_figure(
        self, name: str, pooled: float | None, claimed_values: Iterable[float | None], has_fixed_scale: bool = True
    ) -> float | None:
        values = sorted(value for value in claimed_values if value is not None)
        if not values and pooled is None:
            return None
        if len(values) < max(2 * self._max_dishonest_count + 1, _MIN_CONFIRMING_ORGANISATIONS):
            self.unconfirmed.append(name)
        if not values or not self._max_dishonest_count:
            return pooled
        trim_count = min(self._max_dishonest_count, (len(values) - 1) // 2)
        low, high = values[trim_count], values[-1 - trim_count]
        low -= ABSOLUTE_TOLERANCE if has_fixed_scale else RELATIVE_TOLERANCE * abs(low)
        high += ABSOLUTE_TOLERANCE if has_fixed_scale else RELATIVE_TOLERANCE * abs(high)
        limited = values[len(values) // 2] if pooled is None else min(max(pooled, low), high)
        if limited != pooled:
            self.adjusted.append(name)
        return limited
