"""Poison only the pool, so that the honest clients learn the backdoor. The attacker's own updates are honest.

The pool is filled before round 1, whatever `start_round` is. Any other attack poisons it too if `pool_share` is set.
"""

from fedloom.experiments.attacks.context import AttackContext, AttackImplementation

ATTACK = AttackImplementation(AttackContext.train_honestly)
