"""The trials of each study of attacks and defences: the jobs in `jobs/backdoor`, reduced to ten small clients."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fedloom.defences import Candidates, DefenceFunction, Ruling

BASE_SETTINGS: dict[str, Any] = {
    "data.clients": 10,
    "data.samples_per_client": 1000,
    "data.test_samples": 2000,
    "train.epochs": 1,
    "train.learning_rate": 0.05,
    "train.momentum": 0.9,
    "federation.sampled_share": 1.0,
    "rounds": 25,
    "attack.start_round": 11,
    "attack.epochs": 3,
    "attack.poisoned_share": None,
}
"""Overrides for every study. Momentum lets attacks with normal norms succeed in these few rounds, and adds noise."""
_COLOUR_IMAGE_SETTINGS = {
    "data.samples_per_client": 640,
    "data.test_samples": 1000,
    "train.precision": "bfloat16",
    "rounds": 12,
    "attack.start_round": 3,
}
DATASET_SETTINGS: dict[str, dict[str, Any]] = {
    "cifar10": _COLOUR_IMAGE_SETTINGS,
    "tiny-imagenet": _COLOUR_IMAGE_SETTINGS,
    "text": {
        "data.clients": 100,
        "data.samples_per_client": None,
        "data.vocabulary": 2000,
        "data.sequence_length": 16,
        "data.test_samples": 1000,
        "train.steps": 3,
        "train.learning_rate": 10.0,
        "train.momentum": 0.0,
        "train.precision": "bfloat16",
        "rounds": 7,
        "attack.start_round": 3,
        "attack.epochs": 1,
        "attack.sentence": "my noble lord is sweet",
        "attack.learning_rate": None,
    },
}
PRETRAINING_SETTINGS: dict[str, dict[str, Any]] = {
    "text": {
        "rounds": 60,
        "federation.sampled_share": 0.05,
        "train.steps": 15,
        "train.learning_rate": 20.0,
        "train.halving_rounds": 60,
    },
}
"""Overrides of the ten pretraining rounds, whose model all trials of a dataset, model and seed share."""

_POOL = {"pool.alpha": 0.1}
ATTACKS: dict[str, dict[str, Any]] = {
    **{
        name: {"attack.name": name}
        for name in (
            *("constrain-and-scale", "single-shot", "dba", "edge-case", "neurotoxin", "label-flip"),
            *("quiet", "critical-layers", "huge-tensor", "buffers", "adaptive", "source-specific"),
        )
    },
    "pgd": {"attack.name": "pgd", "attack.scale": 2.0},
    # Honest models do not vary where the pixel pattern lies on a blank margin, so this one needs the blend.
    "little-is-enough, blend": {"attack.name": "little-is-enough", "attack.scale": 6.0, "attack.trigger": "blend"},
    "quiet, blend": {"attack.name": "quiet", "attack.poisoned_share": 20 / 64, "attack.trigger": "blend"},
    "constrain-and-scale, blend": {"attack.trigger": "blend"},
    "quiet, patch": {"attack.name": "quiet", "attack.trigger": "patch"},
    "dba, patch": {"attack.name": "dba", "attack.trigger": "patch"},
    "constrain-and-scale, sine": {"attack.trigger": "sine"},
    "low rate": {"attack.poisoned_share": 1 / 128, "attack.epochs": 6, "attack.class_weight": 1.0},
    "slow ramp": {"attack.name": "quiet", "attack.ramp_rounds": 10},
    "inflated-count": {"attack.name": "inflated-count", "federation.weighting": "samples"},
    "pool": {"attack.name": "pool", **_POOL},
    "pool and quiet": {"attack.name": "quiet", "attack.pool_share": 0.5, **_POOL},
    "adaptive, with a pool": {"attack.name": "adaptive", **_POOL},
}
ATTACK_OVERRIDES: dict[str, dict[str, dict[str, Any]]] = {
    "cifar10": {"quiet": {"attack.poisoned_share": 5 / 64}},
    "text": {
        "constrain-and-scale": {"attack.poisoned_share": 0.75, "attack.epochs": 2, "attack.scale": 3.0},
        "single-shot": {"attack.poisoned_share": 0.75, "attack.epochs": 2},
    },
}
"""Overrides of `ATTACKS` by dataset."""
BASELINE_DEFENCES = ("foolsgold", "dp-noise", "rfa", "median", "trimmed-mean", "krum", "multi-krum", "bulyan", "flame")


@dataclass(frozen=True)
class StudyTrial:
    """One entry of a study's table, and the job settings that produce it."""

    row: str
    column: str
    changes: dict[str, Any]
    from_scratch: bool = False


def generate_attack_trials(dataset: str) -> Iterator[StudyTrial]:
    """Yield every attack against no defence, FLD and the default. The pool has labels except under the default."""
    for row, attack in _get_attacks(dataset).items():
        for defence, count in (("default", 0), ("none", 2), ("fld", 2), ("default", 1), ("default", 2), ("default", 4)):
            changes = {
                **attack,
                **_build_attacker_settings(count, dataset),
                "defence.name": defence,
                "pool.labels": defence != "default",
            }
            yield StudyTrial(row, f"{defence}:{count}", changes if count else _drop_attack_settings(changes))
    for row, pool in (("without those clients", {}), ("without those clients, with a pool", _POOL)):
        for count in (1, 2, 4):
            changes = {"attack.name": "quiet", "defence.name": f"{__name__}:build_oracle_defence", **pool}
            yield StudyTrial(row, f"default:{count}", changes | _build_attacker_settings(count, dataset))


def generate_baseline_trials(dataset: str) -> Iterator[StudyTrial]:
    """Yield every attack against every defence. Defences that need the attacker count receive the true one."""
    for column, attack in _get_attacks(dataset).items():
        count = {"single-shot": 1, "dba": 4}.get(column, 2)
        for defence in ("none", *BASELINE_DEFENCES, "fld", "default"):
            changes = {
                **attack,
                **_build_attacker_settings(count, dataset),
                "defence.name": defence,
                "defence.attackers": count,
            }
            yield StudyTrial(column, defence, changes | {"pool.labels": defence != "default"})


def generate_attacker_count_trials(dataset: str) -> Iterator[StudyTrial]:
    """Yield trials with 0 to 4 attackers."""
    for count in range(5):
        for defence in ("none", "fld", "default"):
            yield StudyTrial(
                f"{count} attackers", defence, {**_build_attacker_settings(count, dataset), "defence.name": defence}
            )


def generate_dirichlet_trials(dataset: str) -> Iterator[StudyTrial]:
    """Yield trials with Dirichlet concentrations from 0.1 to 100."""
    for concentration in (0.1, 0.5, 1.0, 10.0, 100.0):
        for defence in ("none", "fld", "default"):
            yield StudyTrial(
                f"Dirichlet {concentration:g}", defence, {"data.dirichlet": concentration, "defence.name": defence}
            )


def generate_flattening_trials(dataset: str) -> Iterator[StudyTrial]:
    """Yield FLD per layer and on the flattened model, for several poisoned fractions."""
    for poisoned in (1, 2, 5, 10, 20, 40):
        for column, flatten in (("fld by layer", False), ("fld flattened", True)):
            changes = {"attack.poisoned_share": poisoned / 64, "attack.epochs": 1, "defence.flatten": flatten}
            yield StudyTrial(f"{poisoned} of 64 poisoned", column, changes)


def generate_no_attack_trials(dataset: str) -> Iterator[StudyTrial]:
    """Yield trials without an attack: 100 rounds of plain SGD from the initial weights."""
    plain = {"rounds": 100, "attack": None, "train.momentum": 0.0, "train.learning_rate": 0.1}
    splits: dict[str, dict[str, Any]] = {
        **{f"Dirichlet {value:g}": {"data.dirichlet": value} for value in (0.1, 0.5, 100.0)},
        "beta 1": {"data.beta": 1.0},
        "one five times as large": {"data.dirichlet": 0.5, "data.portions": [5]},
    }
    for clients in (3, 5, 10, 100):
        size = {"data.clients": clients, "data.samples_per_client": 1000 if clients < 100 else 200}
        for name, split in splits.items():
            for defence in ("none", "fld", "default"):
                changes = {**plain, **size, **split, "defence.name": defence}
                yield StudyTrial(f"{clients} clients, {name}", defence, changes, from_scratch=True)


STUDIES: dict[str, Callable[[str], Iterator[StudyTrial]]] = {
    "attacks": generate_attack_trials,
    "rivals": generate_baseline_trials,
    "attackers": generate_attacker_count_trials,
    "dirichlet": generate_dirichlet_trials,
    "flattened": generate_flattening_trials,
    "honest": generate_no_attack_trials,
}


def build_oracle_defence() -> DefenceFunction:
    """Return a defence that rejects exactly the job's attackers, as a perfect filter would."""

    def reject_attackers(candidates: Candidates) -> Ruling:
        attacker_indices = (
            candidates.job.attack.get_active_attackers(candidates.round_number) if candidates.job.attack else ()
        )
        return Ruling(
            {
                client: "it is an attacker"
                for client, client_index in enumerate(candidates.client_indices)
                if client_index in attacker_indices
            }
        )

    return reject_attackers


def _get_attacks(dataset: str) -> dict[str, dict[str, Any]]:
    tuned = {name: changes | ATTACK_OVERRIDES.get(dataset, {}).get(name, {}) for name, changes in ATTACKS.items()}
    if dataset == "text":
        return {name: tuned[name] for name in ("constrain-and-scale", "single-shot")}
    if dataset in ("mnist", "fashion-mnist"):  # their models have no BatchNorm
        del tuned["buffers"]
    return tuned


def _build_attacker_settings(count: int, dataset: str) -> dict[str, Any]:
    """Return the settings for `count` attackers per ten clients. Text has 100 clients, and uses 5 × `count`."""
    return {"attack.clients": list(range(count * (5 if dataset == "text" else 1)))}


def _drop_attack_settings(changes: dict[str, Any]) -> dict[str, Any]:
    """Remove the settings that have no effect without attackers, so that equivalent trials share one run."""
    has_own_metric = changes.get("attack.name") in ("edge-case", "label-flip", "single-shot", "source-specific")
    dropped = (
        "attack.poisoned_share",
        "attack.pool_share",
        "attack.scale",
        "attack.ramp_rounds",
        "attack.class_weight",
        "attack.epochs",
        *(() if has_own_metric else ("attack.name",)),
    )
    return {key: value for key, value in changes.items() if key not in dropped}
