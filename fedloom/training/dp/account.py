"""One client's access to its privacy account in one job. Every release is recorded before it is computed."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedloom.job import TrainSettings
from fedloom.job.privacy import BudgetSettings
from fedloom.training.dp import accounting
from fedloom.training.dp.account_file import (
    AccountContent,
    JobSpending,
    StepCounts,
    lock_account,
    read_account,
    write_account,
)
from fedloom.training.dp.secure_random import sample_normal

_COUNT_NOISE_TIMES_EPSILON = 30
"""The deviation of a noisy sample count is this divided by ε. The count then costs about 1% of a spent budget."""
_MIN_COUNT_NOISE, _MAX_COUNT_NOISE = 2, 10_000
_MIN_JOB_CLIP = 1e-6
"""A job cannot lower the clip below this. A far smaller one would underflow in float32."""


@dataclass(frozen=True)
class JobScope:
    """The job on a ledger that a node's spending is recorded under."""

    job_name: str
    node_name: str
    budget: BudgetSettings | None
    inherits_unattributed_steps: bool = False
    """Whether the job may have trained before the account recorded jobs. Those steps then count as its own."""


class PrivacyAccount:
    """Enforces `budget` over the whole account at `path`, and the job's budget over the steps of `job`.

    Several processes may share the file. `declared_sample_count` is a count that the data's owner has made public.
    """

    def __init__(
        self, budget: BudgetSettings, path: Path, declared_sample_count: int | None = None, job: JobScope | None = None
    ) -> None:
        self.budget, self._path, self._job = budget, path, job
        self.declared_sample_count = declared_sample_count
        self.job_budget = job.budget if job else None

    @cached_property
    def noise(self) -> float:
        """The noise multiplier: the larger of the node's and the job's."""
        return max(self.budget.noise, (self.job_budget or self.budget).noise)

    @cached_property
    def clip(self) -> float:
        """The maximum norm of a sample's gradient: the smaller of the node's and the job's."""
        return min(self.budget.clip, max((self.job_budget or self.budget).clip, _MIN_JOB_CLIP))

    def compute_epsilon(self) -> float:
        """Return the ε spent in all jobs, at the δ of `budget`."""
        return accounting.compute_epsilon(read_account(self._path).count_steps(), self.budget.delta)

    def describe_spending(self) -> str:
        """Return the ε spent against each budget, as a phrase."""
        content = read_account(self._path)
        return ", and ".join(
            f"ε = {accounting.compute_epsilon(spent_counts, budget.delta):.3f} of {owner} {budget.epsilon:g}"
            for owner, budget, spent_counts in reversed(self._list_limits(content))
        )

    def try_spend(self, sampling_rate: float, step_count: int) -> bool:
        """Record `step_count` steps at `sampling_rate` and return True, unless they would exceed either budget."""
        with lock_account(self._path):
            content = read_account(self._path)
            if is_charged := self._try_charge(content, Counter({(self.noise, sampling_rate): step_count})):
                write_account(self._path, content)
        return is_charged

    def release_sample_count(self, exact_count: int) -> int | None:
        """Return the sample count that the client may publish and derive its sampling rate and step count from.

        That is the declared count, or else `exact_count` plus Gaussian noise, which is drawn and charged once for each
        job. Return None if a budget cannot pay for it.
        """
        if self.declared_sample_count:
            return self.declared_sample_count
        assert self._job, "an account outside a job needs declared_sample_count"
        with lock_account(self._path):
            content = read_account(self._path)
            if sample_count := self._get_stored_sample_count(content):
                return sample_count
            if not self._try_charge(content, Counter({(self._count_noise, 1.0): 1})):
                return None
            # A count that is far too low would make every step expensive, whereas a high one only shrinks the batches.
            sample_count = max(round(exact_count + self._count_noise * sample_normal(1).item()), self._count_noise)
            content.jobs[self._job.job_name].sample_counts[self._job.node_name] = sample_count
            write_account(self._path, content)
        return sample_count

    def explain_shortfall(self, settings: TrainSettings, exact_count: int) -> str | None:
        """Return why the next round would exceed a budget, or None if it would not. Nothing is charged.

        The text may depend on `exact_count`, so it is for the data's owner only.
        """
        content = read_account(self._path)
        public_count = self.declared_sample_count or self._get_stored_sample_count(content)
        sampling_rate, step_count = plan_round(settings, public_count or exact_count)
        added_counts = Counter({(self.noise, sampling_rate): step_count})
        if not public_count:
            added_counts[self._count_noise, 1.0] += 1
        for owner, budget, spent_counts in self._list_limits(content):
            if not accounting.is_within_budget(spent_counts + added_counts, budget.epsilon, budget.delta):
                epsilon = accounting.compute_epsilon(spent_counts + added_counts, budget.delta)
                return (
                    f"a round of {step_count:,} steps at a sampling rate of {sampling_rate:.3g} and noise = "
                    f"{self.noise:g} would bring ε to {epsilon:.3g}, above {owner} epsilon = {budget.epsilon:g}"
                )
        return None

    @cached_property
    def _count_noise(self) -> int:
        epsilon = min(self.budget.epsilon, (self.job_budget or self.budget).epsilon)
        return max(math.ceil(min(_COUNT_NOISE_TIMES_EPSILON / epsilon, _MAX_COUNT_NOISE)), _MIN_COUNT_NOISE)

    def _try_charge(self, content: AccountContent, added_counts: StepCounts) -> bool:
        """Add `added_counts` to `content` and return True, unless they would exceed either budget."""
        for _, budget, spent_counts in self._list_limits(content):
            if not accounting.is_within_budget(spent_counts + added_counts, budget.epsilon, budget.delta):
                return False
        content.add_steps(added_counts)
        if self._job:
            content.jobs.setdefault(self._job.job_name, JobSpending(steps=[])).add_steps(added_counts)
        return True

    def _list_limits(self, content: AccountContent) -> list[tuple[str, BudgetSettings, StepCounts]]:
        """Return each budget that applies, with its owner for messages and the steps that count against it."""
        limits = [("the job's", self.job_budget, self._count_job_steps(content))] if self.job_budget else []
        return [*limits, ("the node's" if self._job else "the job's", self.budget, content.count_steps())]

    def _count_job_steps(self, content: AccountContent) -> StepCounts:
        assert self._job
        step_counts = content.count_unattributed_steps() if self._job.inherits_unattributed_steps else Counter()
        return step_counts + content.jobs.get(self._job.job_name, JobSpending(steps=[])).count_steps()

    def _get_stored_sample_count(self, content: AccountContent) -> int | None:
        if not self._job or self._job.job_name not in content.jobs:
            return None
        return content.jobs[self._job.job_name].sample_counts.get(self._job.node_name)


def plan_round(settings: TrainSettings, sample_count: int) -> tuple[float, int]:
    """Return the sampling rate and the step count of a round of DP-SGD on `sample_count` samples."""
    return min(settings.batch_size / sample_count, 1.0), settings.count_steps(sample_count)
