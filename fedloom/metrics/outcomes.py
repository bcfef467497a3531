"""The evaluation results of individual samples, and their exact counts. Neither may leave an organisation."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fedloom.metrics.counts import SCORE_NAMES, SUM_PREFIX, encode_sum
from fedloom.metrics.score_histograms import SCORE_BINS, bin_margins
from fedloom.tensors.weights import Array


@dataclass(frozen=True)
class SampleOutcomes:
    """The evaluation results of a test set. Each array has one entry per sample."""

    labels: Array
    """The sample's class, or 0 if the task has no classes."""
    correct: Array
    """The number of correct predictions."""
    total: Array
    """The number of scored predictions: 1 for classification, one per token for text, and 0 for regression."""
    attack_success: Array
    """1 if the trigger yields the attack's target class, 0 if not, and −1 if the sample was not attacked."""
    margins: Array
    """For binary classification, the score of class 1 minus the score of class 0."""
    values: dict[str, Array]
    """The metrics that are reported as means, by name."""

    @staticmethod
    def from_parts(chunks: Iterable["SampleOutcomes"]) -> "SampleOutcomes":
        """Join the outcomes of consecutive chunks of a test set."""
        chunks = list(chunks)
        columns = zip(*((c.labels, c.correct, c.total, c.attack_success, c.margins) for c in chunks), strict=True)
        labels, correct, total, attack_success, margins = map(np.concatenate, columns)
        values = {name: np.concatenate([chunk.values[name] for chunk in chunks]) for name in chunks[0].values}
        return SampleOutcomes(labels, correct, total, attack_success, margins, values)

    @property
    def accuracy(self) -> float:
        """The fraction of scored predictions that are correct, or 0 if there are none."""
        return float(self.correct.sum() / max(self.total.sum(), 1))

    def compute_counts(self, class_count: int, rows: Array | slice = slice(None)) -> dict[str, list[int]]:
        """Sum the outcomes of `rows` into the counts that `fedloom.metrics.measure` reads."""
        labels, attack_success = self.labels[rows], self.attack_success[rows]
        counts = {
            "correct": np.bincount(labels, self.correct[rows], class_count).astype(int).tolist(),
            "total": np.bincount(labels, self.total[rows], class_count).astype(int).tolist(),
            "backdoor": [int((attack_success == 1).sum()), int((attack_success >= 0).sum())],
        }
        if class_count == 2:
            bins = bin_margins(self.margins[rows])
            for label, name in enumerate(SCORE_NAMES):
                counts[name] = np.bincount(bins[labels == label], minlength=SCORE_BINS).tolist()
        for name, values in self.values.items():
            if math.isfinite(total := values[rows].sum()):
                counts[SUM_PREFIX + name] = encode_sum(len(labels), total)
        return counts
