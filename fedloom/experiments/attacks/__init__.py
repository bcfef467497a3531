"""Poisoning attacks, for experiments. A job on the ledger never carries one.

Each entry of `fedloom.job.attack.ATTACK_REGISTRY` has a module of the same name here, whose `ATTACK` is an
`AttackImplementation`. Training, the pool and evaluation reach it only through `fedloom.training.adversary.Adversary`.
"""

from typing import TYPE_CHECKING

from fedloom.job import AttackSettings

if TYPE_CHECKING:
    from fedloom.experiments.attacks.adversary import RegisteredAdversary


def create_adversary(attack: AttackSettings) -> "RegisteredAdversary":
    """Return the adversary that carries out `attack`. Attack code and torch are imported only by this call."""
    from fedloom.experiments.attacks.adversary import RegisteredAdversary

    return RegisteredAdversary(attack)
