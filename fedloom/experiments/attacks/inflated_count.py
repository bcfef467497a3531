"""The `quiet` attack with the largest sample count that the job allows, against jobs that weight by sample count."""

from dataclasses import replace

from fedloom.experiments.attacks import quiet
from fedloom.experiments.attacks.context import AttackContext


def _claim_max_samples(context: AttackContext) -> int:
    return context.job.federation.max_samples


ATTACK = replace(quiet.ATTACK, claim_sample_count=_claim_max_samples)
