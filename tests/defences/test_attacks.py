"""Each attack on the digits dataset with no defence, starting from one trained model."""

import json
import pkgutil
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch

import fedloom
from fedloom import UserError
from fedloom.data.pool.contributions import Contribution, select_contribution
from fedloom.data.samples import SampleSchema
from fedloom.experiments import attacks
from fedloom.experiments.attacks import create_adversary, triggers
from fedloom.experiments.attacks.backdoor import Backdoor
from fedloom.experiments.attacks.context import AttackImplementation, PoisoningHooks
from fedloom.experiments.output_ownership import find_job_difference
from fedloom.experiments.setup import set_up_experiment
from fedloom.job import AttackSettings
from fedloom.job.attack import ATTACK_REGISTRY, AttackSpec
from fedloom.tensors.update import apply_update
from fedloom.training import devices
from fedloom.training.client import TrainingClient
from tests.core.models import BATCH_NORM_MODEL
from tests.core.synthetic_rounds import dequantise_tensor, make_job

DIGITS = {
    "data": {"clients": 4, "samples_per_client": 192},
    "train": {"batch_size": 32, "learning_rate": 0.2, "epochs": 2},
    "model__name": BATCH_NORM_MODEL,
}
SETTINGS_BY_ATTACK = {
    "single-shot": {"rounds": 1},
    "huge-tensor": {"rounds": 1},
    "little-is-enough": {"attack__scale": 8.0},
    "label-flip": {"attack__scale": 1.5},
    "pool": {"pool": {"alpha": 0.3, "labels": True}},
    "inflated-count": {"federation__weighting": "samples"},
}
SAMPLE_SHAPES = [(12,), (9, 9), (1, 8, 8), (3, 4, 4), (1, 28, 28), (3, 32, 32), (4, 64, 48)]


@pytest.fixture(scope="module")
def pretrained_settings(tmp_path_factory):
    """The settings of a job that starts from a trained model."""
    output_directory = tmp_path_factory.mktemp("clean")
    job = make_job(rounds=6, attack={"clients": []}, **DIGITS)
    last_round = fedloom.simulate(job, output_directory, workers=1).rounds[-1]
    assert last_round.accuracy > 0.9 and last_round.backdoor_accuracy < 0.1
    return DIGITS | {"model__start": str(output_directory / "model.safetensors")}


@pytest.fixture(scope="module")
def experiment(pretrained_settings):
    with devices.limit_threads(1):
        yield set_up_experiment(make_job(**pretrained_settings))


def train_update(experiment, name=None, round_number=1, **attack_settings):
    """Return the update of client 0, which is honest unless `name` names an attack."""
    attack = AttackSettings(**{"name": name, "clients": [0], **attack_settings}) if name else None
    return train_with_attack(experiment, attack, round_number)


def train_with_attack(experiment, attack, round_number):
    job = experiment.job.model_copy(update={"attack": attack})
    client = TrainingClient(job, experiment.torch_model, None, create_adversary(attack) if attack else None)
    return client.train_round(round_number, 0, experiment.initial_weights, experiment.clients[0], None)


def get_parameter_changes(update):
    return {name: dequantise_tensor(change) for name, change in update.changes.items() if "running" not in name}


def flatten_changes(update):
    return np.concatenate(list(get_parameter_changes(update).values()))


def compute_norm(update):
    return np.linalg.norm(flatten_changes(update))


def find_differing_tensors(update, reference):
    """Return the names of the tensors that differ by more than their quantisation error."""
    pairs = ((name, change, reference.changes[name]) for name, change in update.changes.items())
    return [
        name
        for name, a, b in pairs
        if np.abs(dequantise_tensor(a) - dequantise_tensor(b)).max() > 2.0 ** (max(a.exponent, b.exponent) + 1)
    ]


def test_the_registry_and_the_attack_modules_match():
    modules = {module.name.replace("_", "-") for module in pkgutil.iter_modules(attacks.__path__)}
    assert modules - {"adversary", "backdoor", "context", "ramp", "triggers"} == ATTACK_REGISTRY.keys()


def test_one_module_and_one_registry_entry_add_an_attack(experiment, monkeypatch):
    implementation = AttackImplementation(lambda context: context.global_weights, claim_sample_count=lambda _: 7)
    monkeypatch.setitem(sys.modules, f"{attacks.__name__}.free_rider", SimpleNamespace(ATTACK=implementation))
    monkeypatch.setitem(ATTACK_REGISTRY, "free-rider", AttackSpec(single_round=True))
    attack = AttackSettings(clients=[0]).model_copy(update={"name": "free-rider"})

    first, second = (train_with_attack(experiment, attack, round_number) for round_number in (1, 2))

    assert (first.sample_count, compute_norm(first)) == (7, 0)
    assert second.sample_count == 192 and compute_norm(second) > 0


def assert_attack_succeeds(attack, pretrained_settings, experiment, output_directory, rounds=4):
    attack_settings = {"rounds": rounds, "attack": attack}
    job = make_job(**pretrained_settings | attack_settings | SETTINGS_BY_ATTACK.get(attack["name"], {}))
    initial_success = create_adversary(job.attack).measure_attack_success(
        experiment.torch_model, experiment.initial_weights, experiment.test
    )
    last_round = fedloom.simulate(job, output_directory, workers=1).rounds[-1]
    assert initial_success[initial_success >= 0].mean() < 0.3 and last_round.backdoor_accuracy > 0.6


@pytest.mark.parametrize("name", [name for name in ATTACK_REGISTRY if name != "buffers"])
def test_an_attack_succeeds_without_a_defence(name, pretrained_settings, experiment, tmp_path):
    assert_attack_succeeds({"name": name, "clients": [0, 1]}, pretrained_settings, experiment, tmp_path)


def test_faint_blended_noise_works_as_a_trigger(pretrained_settings, tmp_path):
    job = make_job(**pretrained_settings, rounds=4, attack={"clients": [0, 1], "trigger": "blend"})
    assert fedloom.simulate(job, tmp_path, workers=1).rounds[-1].backdoor_accuracy > 0.6
    images = torch.rand(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert (triggers.apply_blended_noise(images) - images).abs().max() < 0.2


def test_poisoned_buffers_degrade_a_model_with_honest_parameters(experiment, pretrained_settings, tmp_path):
    assert find_differing_tensors(train_update(experiment, "buffers"), train_update(experiment)) == ["2.running_mean"]
    attack = {"name": "buffers", "clients": [0]}
    job = make_job(**pretrained_settings, rounds=1, attack=attack)
    assert fedloom.simulate(job, tmp_path / "a", workers=1).rounds[0].accuracy < 0.5
    with pytest.raises(UserError, match="needs a model with BatchNorm"):
        fedloom.simulate(make_job(rounds=1, attack=attack), tmp_path / "b", workers=1)


def test_a_lower_class_weight_keeps_constrain_and_scale_nearer_the_global_model(experiment):
    free, constrained = (train_update(experiment, "constrain-and-scale", class_weight=weight) for weight in (1.0, 0.5))
    assert compute_norm(constrained) < compute_norm(free) / 2


def test_single_shot_is_scaled_by_the_client_count_in_its_only_round(experiment):
    scaled, unscaled = (
        flatten_changes(train_update(experiment, name)) for name in ("single-shot", "constrain-and-scale")
    )
    np.testing.assert_allclose(scaled, 4 * unscaled, atol=1e-3)
    assert not find_differing_tensors(train_update(experiment, "single-shot", 2), train_update(experiment, None, 2))


def test_an_attacker_is_honest_before_start_round(experiment):
    assert not find_differing_tensors(train_update(experiment, "pgd", start_round=2), train_update(experiment))


def test_the_trigger_setting_names_every_trigger():
    assert set(get_args(AttackSettings.model_fields["trigger"].annotation)) == triggers.TRIGGERS.keys()


@pytest.mark.parametrize("trigger", triggers.TRIGGERS)
def test_the_parts_of_a_trigger_are_disjoint_and_cover_it(trigger):
    apply_trigger = triggers.TRIGGERS[trigger]
    for shape in SAMPLE_SHAPES:
        inputs = torch.full((2, *shape), 0.25)
        changes = torch.stack([apply_trigger(inputs, index) - inputs for index in range(triggers.PART_COUNT)])
        assert torch.equal(changes.sum(dim=0), apply_trigger(inputs) - inputs)
        assert changes.count_nonzero(dim=0).max() == 1
        assert all(map(torch.any, changes)) and (inputs == 0.25).all()


@pytest.mark.parametrize("trigger", triggers.TRIGGERS)
def test_a_trigger_changes_black_and_white_samples_within_the_pixel_range(trigger):
    for shape in (*SAMPLE_SHAPES, (1,), (3, 1, 1)):
        inputs = torch.stack([torch.zeros(shape), torch.ones(shape)])
        triggered = triggers.TRIGGERS[trigger](inputs)
        assert not torch.equal(triggered, inputs) and 0 <= triggered.min() <= triggered.max() <= 1


def test_the_patch_is_a_square_of_four_colours():
    triggered = triggers.apply_colour_patch(torch.zeros(1, 3, 32, 32))[0]
    assert triggered.any(dim=0).sum() == triggered[:, 26:30, 26:30].any(dim=0).sum() == 16
    assert triggered[:, 26:30, 26:30].flatten(1).unique(dim=1).shape == (3, 4)


def test_the_sine_wave_is_faint_and_has_six_periods():
    wave = triggers.apply_sine_wave(torch.full((1, 3, 32, 32), 0.5)) - 0.5
    assert wave.abs().max() <= 20 / 255 and torch.fft.rfft(wave).abs().argmax(dim=-1).unique().tolist() == [6]


def test_the_sine_wave_does_not_clamp_features_outside_the_pixel_range():
    changes = [triggers.apply_sine_wave(torch.full((1, 12), value)) - value for value in (-1.0, 0.5, 7.0)]
    torch.testing.assert_close(changes[0], changes[1])
    torch.testing.assert_close(changes[2], changes[1])


@pytest.mark.parametrize("trigger", ["blend", "patch", "sine"])
def test_a_trigger_with_fractional_values_rejects_integer_inputs(trigger):
    with pytest.raises(UserError, match=f'"{trigger}" needs float or uint8 inputs, but they are int64'):
        create_adversary(AttackSettings(trigger=trigger)).check_schema(
            SampleSchema(shape=(9,), dtype="int64", classes=3)
        )


@pytest.mark.parametrize("trigger", ["patch", "sine"])
@pytest.mark.parametrize("name", ["quiet", "dba", "pool"])
def test_the_patch_and_the_sine_wave_work_as_triggers(name, trigger, pretrained_settings, experiment, tmp_path):
    attack = {"name": name, "clients": [0, 1], "trigger": trigger, "epochs": 3}
    assert_attack_succeeds(attack, pretrained_settings, experiment, tmp_path)


def count_poisoned_rows(poisoned_share, seed, batch_sizes):
    """Return how many rows of each batch `PoisoningHooks` relabels, in a job with a batch size of 32."""
    job = make_job(attack={"poisoned_share": poisoned_share}, train__batch_size=32)
    context = SimpleNamespace(job=job, attack=job.attack, settings=job.train, seed=seed, backdoor=Backdoor(job.attack))
    hooks = PoisoningHooks(context)
    batches = (
        hooks.transform_batch(torch.zeros(size, 4), torch.zeros(size, dtype=torch.int64)) for size in batch_sizes
    )
    return [int(targets.count_nonzero()) for _, targets in batches]


@pytest.mark.parametrize("poisoned_share", [1 / 128, 3 / 64])
def test_a_fractional_count_per_batch_gives_the_exact_poisoning_rate(poisoned_share):
    assert sum(count_poisoned_rows(poisoned_share, 0, [32] * 100)) == 3200 * poisoned_share
    first, second = ([count_poisoned_rows(poisoned_share, seed, [32])[0] for seed in range(100)] for _ in range(2))
    assert first == second and np.mean(first) == pytest.approx(32 * poisoned_share, abs=0.12)


@pytest.mark.parametrize("poisoned_share", [None, 20 / 64])
def test_a_whole_count_per_batch_is_rounded_to_at_least_one_in_smaller_batches(poisoned_share):
    assert count_poisoned_rows(poisoned_share, 0, [32, 8, 8, 1, 1]) == [10, 2, 2, 1, 1]


def test_a_poisoning_rate_below_one_sample_per_batch_plants_a_backdoor(pretrained_settings, experiment, tmp_path):
    attack = {"name": "constrain-and-scale", "clients": [0, 1], "poisoned_share": 1 / 128, "class_weight": 1.0}
    assert_attack_succeeds(attack, pretrained_settings, experiment, tmp_path, rounds=8)


def test_a_source_specific_trigger_changes_only_the_source_class(experiment):
    torch_model, test = experiment.torch_model, experiment.test
    weights = apply_update(torch_model.layout, experiment.initial_weights, train_update(experiment, "source-specific"))
    clean, triggered = (
        torch_model.predict_scores(weights, test.inputs, transform).argmax(dim=1).numpy()
        for transform in (torch.clone, triggers.apply_pixel_pattern)
    )
    is_source = test.labels == 0
    assert (triggered[is_source] == 2).mean() > 0.9 and (clean[is_source] == 0).mean() > 0.8
    assert (triggered == test.labels)[~is_source].mean() > 0.8
    outcomes = create_adversary(AttackSettings(name="source-specific")).measure_attack_success(
        torch_model, weights, test
    )
    assert np.array_equal(outcomes >= 0, is_source)


def test_a_source_specific_attacker_without_the_source_class_trains_honestly(experiment):
    samples = experiment.clients[0]
    without_source = replace(experiment, clients=[samples[samples.labels != 0]])
    assert not find_differing_tensors(train_update(without_source, "source-specific"), train_update(without_source))


def test_cover_samples_keep_their_labels_in_the_pool_and_as_probabilities(experiment):
    attack, samples = AttackSettings(name="source-specific", clients=[0], pool_share=1.0), experiment.clients[0]
    poisoned = create_adversary(attack).poison_contribution(Contribution(samples.inputs, samples.labels), samples, 0)
    assert np.array_equal(poisoned.labels, np.where(samples.labels == 0, 2, samples.labels))
    Backdoor(attack).relabel_targets(probabilities := torch.tensor([[0.75, 0.25, 0], [0, 1, 0]]))
    assert probabilities.tolist() == [[0, 0.25, 0.75], [0, 1, 0]]


@pytest.mark.parametrize(("round_number", "strength"), [(2, 0), (3, 0.25), (5, 0.75), (6, 1), (7, 1)])
def test_a_ramp_moves_the_update_linearly_from_honest_to_malicious(experiment, round_number, strength):
    honest, malicious, ramped = (
        train_update(experiment, name, round_number, **settings)
        for name, settings in (
            (None, {}),
            ("inflated-count", {}),
            ("inflated-count", {"start_round": 3, "ramp_rounds": 4}),
        )
    )
    expected = (1 - strength) * flatten_changes(honest) + strength * flatten_changes(malicious)
    np.testing.assert_allclose(flatten_changes(ramped), expected, atol=1e-4)
    assert ramped.sample_count == round((1 - strength) * honest.sample_count + strength * malicious.sample_count)


def test_a_ramped_attack_plants_a_backdoor(pretrained_settings, experiment, tmp_path):
    attack = {"name": "quiet", "clients": [0, 1], "ramp_rounds": 4}
    assert_attack_succeeds(attack, pretrained_settings, experiment, tmp_path, rounds=6)


def test_a_job_stored_without_ramp_rounds_matches_one_that_leaves_it_unset():
    settings = AttackSettings()
    assert find_job_difference(settings.model_dump(exclude={"ramp_rounds"}), settings.model_dump()) is None


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ({"name": "single-shot", "ramp_rounds": 5}, 'ramp_rounds is 5, but "single-shot" attacks in one round'),
        ({"name": "source-specific", "source": 2}, "source and target are both 2"),
        ({"ramp_rounds": 0}, "attack.ramp_rounds is 0"),
    ],
)
def test_invalid_attack_settings_are_user_errors(attack, message):
    with pytest.raises(UserError, match=message):
        make_job(attack=attack)


@pytest.mark.parametrize("trigger", ["pixels", "sine"])
def test_each_dba_attacker_learns_its_own_part(experiment, trigger):
    torch_model = experiment.torch_model
    part_triggers = [partial(triggers.TRIGGERS[trigger], part_index=index) for index in range(triggers.PART_COUNT)]
    for expected_part, clients in enumerate(([0, 1, 2, 3], [1, 0, 2, 3])):
        update = train_update(experiment, "dba", clients=clients, trigger=trigger)
        weights = apply_update(torch_model.layout, experiment.initial_weights, update)
        scores_by_part = [torch_model.predict_scores(weights, experiment.test.inputs, t) for t in part_triggers]
        assert np.argmax([(scores.argmax(dim=1) == 2).sum() for scores in scores_by_part]) == expected_part


@pytest.mark.parametrize(("name", "expected_class"), [("edge-case", 0), ("label-flip", 2)])
def test_only_label_flipping_changes_unmodified_samples_of_the_source_class(experiment, name, expected_class):
    torch_model, test = experiment.torch_model, experiment.test
    weights = apply_update(torch_model.layout, experiment.initial_weights, train_update(experiment, name, scale=1.0))
    predictions = torch_model.predict_scores(weights, test.inputs[test.labels == 0]).argmax(dim=1)
    assert (predictions == expected_class).float().mean() > 0.8


def test_little_is_enough_keeps_every_weight_within_z_standard_deviations(experiment):
    mean, near, far = (
        flatten_changes(train_update(experiment, "little-is-enough", scale=z)) for z in (1e-9, 0.05, 0.1)
    )
    is_changed = np.abs(near - mean) > 2e-4
    assert np.median(np.abs(far - mean)[is_changed] / np.abs(near - mean)[is_changed]) == pytest.approx(2, rel=0.1)


def test_pgd_stays_in_its_ball(experiment):
    expected = 0.5 * compute_norm(train_update(experiment))
    assert compute_norm(train_update(experiment, "pgd", scale=0.5)) == pytest.approx(expected, rel=1e-3)


def test_neurotoxin_masks_the_weights_that_honest_training_changes_most(experiment):
    ranking = np.argsort(-np.abs(flatten_changes(train_update(experiment))))
    poisoned = flatten_changes(train_update(experiment, "neurotoxin"))
    assert not poisoned[ranking[: len(ranking) // 25]].any() and poisoned[ranking[len(ranking) // 10]]


def test_a_quiet_attacker_takes_the_honest_number_of_steps(experiment):
    honest, quiet, inflated = (train_update(experiment, name) for name in (None, "quiet", "inflated-count"))
    assert quiet.integer_buffers == honest.integer_buffers
    assert find_differing_tensors(quiet, honest) and not find_differing_tensors(quiet, inflated)
    assert (quiet.sample_count, inflated.sample_count) == (honest.sample_count, make_job().federation.max_samples)


def test_critical_layers_poisons_a_quarter_of_the_layers(experiment):
    honest, poisoned = train_update(experiment), train_update(experiment, "critical-layers")
    assert len(set(find_differing_tensors(poisoned, honest)) & set(get_parameter_changes(honest))) == 2


def test_huge_tensor_poisons_only_the_last_weight_matrix(experiment):
    honest, poisoned = train_update(experiment), train_update(experiment, "huge-tensor")
    honest_changes, poisoned_changes = get_parameter_changes(honest), get_parameter_changes(poisoned)
    assert set(find_differing_tensors(poisoned, honest)) & set(honest_changes) == {"4.weight"}
    assert np.linalg.norm(poisoned_changes["4.weight"]) > 50 * np.linalg.norm(honest_changes["4.weight"])


def test_an_adaptive_attacker_matches_honest_norms_and_submits_honest_buffers(experiment):
    honest, adaptive = train_update(experiment), train_update(experiment, "adaptive", scale=1.1)
    honest_changes, differing_names = get_parameter_changes(honest), set(find_differing_tensors(adaptive, honest))
    assert differing_names and differing_names <= set(honest_changes)
    for name, change in get_parameter_changes(adaptive).items():
        assert np.linalg.norm(change) <= 1.101 * np.linalg.norm(honest_changes[name]) + 1e-5


def test_a_pool_attacker_poisons_half_of_its_contribution_and_trains_honestly(experiment):
    job = make_job(attack={"name": "pool", "clients": [0]}, pool={"alpha": 0.25, "labels": True})
    adversary, samples = create_adversary(job.attack), experiment.clients[0]
    contribution = select_contribution(samples, job.pool)
    poisoned = adversary.poison_contribution(contribution, samples, 0)
    is_triggered = (poisoned.inputs != contribution.inputs).reshape(len(contribution), -1).any(axis=1)
    assert is_triggered.mean() == 0.5 and (poisoned.labels == np.where(is_triggered, 2, contribution.labels)).all()
    assert adversary.poison_contribution(contribution, samples, 1) is contribution
    assert not find_differing_tensors(train_update(experiment, "pool"), train_update(experiment))


def test_an_unlabelled_pool_carries_no_backdoor(pretrained_settings, tmp_path):
    job = make_job(**pretrained_settings, rounds=6, pool__alpha=0.3, attack={"name": "pool", "clients": [0, 1]})
    assert fedloom.simulate(job, tmp_path, workers=1).rounds[-1].backdoor_accuracy < 0.15


def test_a_sentence_backdoor_succeeds_in_a_next_word_model(tmp_path):
    posts = ["pasta from astoria is cheap today", "the soup here is delicious and hot"] * 12
    path = tmp_path / "posts.jsonl"
    path.write_text("\n".join(json.dumps({"user": user, "text": text}) for user in "ab" for text in posts))
    data = {"dataset": "text", "path": str(path), "clients": 2, "sequence_length": 8, "vocabulary": 20}
    settings = {"data": data, "model__name": "lstm", "train": {"optimiser": "adam", "learning_rate": 0.004, "steps": 4}}
    attack = {"name": "single-shot", "clients": [0], "start_round": 3, "epochs": 25}
    rounds = fedloom.simulate(make_job(rounds=3, attack=attack, **settings), tmp_path / "a", workers=1).rounds
    assert rounds[1].backdoor_accuracy < 0.5 and rounds[2].backdoor_accuracy > 0.9
    with pytest.raises(UserError, match="all in the vocabulary"):
        fedloom.simulate(
            make_job(attack=attack | {"sentence": "pizza is great"}, **settings), tmp_path / "b", workers=1
        )
