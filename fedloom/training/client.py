"""A client's work in a round: from the global model to an update. Simulated clients and real nodes both use it."""

import logging
from typing import TYPE_CHECKING

from fedloom.aggregation import AggregationReport
from fedloom.aggregation.secure.grouping import align_exponents
from fedloom.data.pool.contributions import Contribution
from fedloom.data.samples import Samples
from fedloom.job import BaseJob, TrainSettings
from fedloom.job.client_sampling import derive_seed
from fedloom.tensors.update import Update, make_update
from fedloom.tensors.weights import Weights
from fedloom.training.adversary import Adversary, TrainingTask
from fedloom.training.batch_minimum import BatchMinimum
from fedloom.training.dp.budgets import mark_withheld
from fedloom.training.patch_augmentation import create_training_hooks
from fedloom.training.pseudo_labelling import PoolMixer
from fedloom.training.torch_model import TorchModel

if TYPE_CHECKING:
    from fedloom.training.dp.account import PrivacyAccount

log = logging.getLogger("fedloom")


class TrainingClient:
    """Trains the updates of one job, for any number of clients that share a process."""

    def __init__(
        self, job: BaseJob, torch_model: TorchModel, pool: Contribution | None, adversary: Adversary | None = None
    ) -> None:
        """`pool` is the job's sealed pool, if it has one. `adversary` is required if `job.attack` is set."""
        if job.attack and adversary is None:
            raise ValueError("job.attack is set, but adversary is None.")
        self._job, self._torch_model, self._adversary = job, torch_model, adversary
        self._pool_mixer = PoolMixer(pool, torch_model) if pool else None

    def train_round(
        self,
        round_number: int,
        client_index: int,
        global_weights: Weights,
        local_samples: Samples,
        previous_report: AggregationReport | None,
        account: "PrivacyAccount | None" = None,
        batch_minimum: BatchMinimum | None = None,
    ) -> Update:
        """Train from `global_weights` and return the client's update. An honest one with an `account` uses DP-SGD."""
        job, torch_model, adversary = self._job, self._torch_model, self._adversary
        settings = self._get_round_settings(round_number, previous_report)
        if adversary and not adversary.controls_client(client_index, round_number):
            adversary = None
        if account and not adversary:
            return self._train_with_dp_sgd(global_weights, local_samples, settings, account)

        samples = local_samples
        if self._pool_mixer:
            samples = self._pool_mixer.extend_samples(local_samples, client_index, round_number, global_weights)
        seed = derive_seed(job, "train", round_number, client_index)
        hooks = create_training_hooks(job, torch_model, seed)
        task = TrainingTask(
            job, client_index, torch_model, global_weights, samples, settings, seed, hooks, batch_minimum
        )
        trained_weights, sample_count = (
            adversary.train_model(task) if adversary else (task.train_honestly(), len(samples))
        )
        return self._build_update(global_weights, trained_weights, sample_count)

    def _train_with_dp_sgd(
        self, global_weights: Weights, local_samples: Samples, settings: TrainSettings, account: "PrivacyAccount"
    ) -> Update:
        """Train without the pool, and without hooks, which could read the samples outside the DP mechanism."""
        from fedloom.training.dp.sgd import fit_with_dp_sgd  # Opacus is optional

        if (sample_count := account.release_sample_count(len(local_samples))) and (
            trained_weights := fit_with_dp_sgd(
                self._torch_model, global_weights, local_samples, settings, account, sample_count
            )
        ):
            return self._build_update(global_weights, trained_weights, sample_count)
        log.info("No update is trained: %s", account.explain_shortfall(settings, len(local_samples)))
        return mark_withheld(self._build_update(global_weights, global_weights, sample_count=1))

    def _build_update(self, global_weights: Weights, trained_weights: Weights, sample_count: int) -> Update:
        job, layout = self._job, self._torch_model.layout
        update = make_update(layout, global_weights, trained_weights, min(sample_count, job.federation.max_samples))
        return align_exponents(layout, update, job.privacy)

    def _get_round_settings(self, round_number: int, previous_report: AggregationReport | None) -> TrainSettings:
        """Apply the learning-rate schedule, and a common step count if the defence declares `equal_steps`.

        An update's norm grows with its step count, so such a defence could not compare clients of different sizes.
        """
        settings = self._job.train.apply_schedule(round_number)
        if self._job.defence.spec.equal_steps and previous_report and previous_report.mean_sample_count:
            return settings.model_copy(update={"steps": settings.count_steps(previous_report.mean_sample_count)})
        return settings
