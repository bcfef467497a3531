"""Rules version 2 samples by organisation, so neither a seed nor a node count gives one organisation a round."""

from collections import Counter
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

import fedloom
from fedloom.aggregation import RULES
from fedloom.audit import read_roots, verify
from scripts.drills import tiny_job

SIZES = st.lists(st.integers(1, 12), min_size=1, max_size=6)
SEEDS = st.integers(0, 2**31 - 1)


def build_participants(sizes):
    return dict(enumerate(f"Org{index + 1}" for index, size in enumerate(sizes) for _ in range(size)))


def sample_rounds(sizes, sample_size, seed, round_count, **tables):
    """Return the clients of each of the first `round_count` rounds."""
    federation = {"sampled_share": sample_size / sum(sizes)}
    job = fedloom.load_job({"seed": seed, "data": {"clients": sum(sizes)}, "federation": federation, **tables})
    return [RULES[2].sample_clients(job, number, build_participants(sizes)) for number in range(1, round_count + 1)]


def count_organisations(sizes, selected):
    return Counter(map(build_participants(sizes).get, selected))


def test_the_sample_is_pinned():
    assert sample_rounds([4, 3, 3], 5, 1, 4) == [[0, 2, 4, 5, 9], [1, 3, 6, 7, 8], [0, 4, 5, 7, 9], [1, 2, 4, 6, 8]]


@given(SIZES, SEEDS, st.data())
def test_no_organisation_has_half_of_a_round_if_the_participants_allow_that(sizes, seed, data):
    sample_size = data.draw(st.integers(1, sum(sizes)))
    is_avoidable = sum(min(size, (sample_size - 1) // 2) for size in sizes) >= sample_size
    for selected in sample_rounds(sizes, sample_size, seed, 7):
        assert selected == sorted(set(selected)) and len(selected) == sample_size
        counts = count_organisations(sizes, selected)
        assert len(counts) == min(sample_size, len(sizes))
        assert (2 * max(counts.values()) < sample_size) == is_avoidable


@given(SIZES, SEEDS, SEEDS, st.data())
def test_the_seed_does_not_change_how_many_clients_an_organisation_gets(sizes, seed, other_seed, data):
    sample_size = data.draw(st.integers(1, sum(sizes)))
    first, second = (sample_rounds(sizes, sample_size, each, 7) for each in (seed, other_seed))
    assert [count_organisations(sizes, each) for each in first] == [count_organisations(sizes, each) for each in second]


@given(SIZES, SEEDS, st.data())
def test_every_client_trains_regularly(sizes, seed, data):
    sample_size, max_gap = data.draw(st.integers(1, min(sum(sizes), 8))), len(sizes) * max(sizes)
    rounds = sample_rounds(sizes, sample_size, seed, 2 * max_gap)
    for client_index in range(sum(sizes)):
        sampled_at = [-1, *(index for index, selected in enumerate(rounds) if client_index in selected), len(rounds)]
        assert max(stop - start for start, stop in pairwise(sampled_at)) <= max_gap


@given(SIZES, SEEDS, st.data())
def test_attackers_are_always_sampled_and_replace_clients_of_their_own_organisation_first(sizes, seed, data):
    sample_size = data.draw(st.integers(1, sum(sizes)))
    attackers = data.draw(st.sets(st.integers(0, sum(sizes) - 1), max_size=sample_size))
    honest_rounds = sample_rounds(sizes, sample_size, seed, 4)
    attacked_rounds = sample_rounds(sizes, sample_size, seed, 4, attack={"clients": sorted(attackers)})
    for honest, attacked in zip(honest_rounds, attacked_rounds, strict=True):
        assert attackers <= set(attacked) <= attackers | set(honest) and len(attacked) == sample_size
        if count_organisations(sizes, attackers) <= count_organisations(sizes, honest):
            assert count_organisations(sizes, attacked) == count_organisations(sizes, honest)


def test_a_sample_is_drawn_from_the_participants_if_an_organisation_declined():
    job = fedloom.load_job({"data": {"clients": 10}, "federation": {"sampled_share": 0.8}})
    participants = {index: name for index, name in build_participants([4, 3, 3]).items() if name != "Org2"}
    assert RULES[2].sample_clients(job, 3, participants) == sorted(participants)


def test_simulate_and_run_sample_the_same_balanced_rounds(network, tmp_path, monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)
    job = tiny_job.build_job(rounds=4, sampled_share=0.5)
    job["data"]["clients"] = 10

    simulated = fedloom.simulate(job, tmp_path / "simulated", workers=1)
    hosted = fedloom.run(job, tmp_path / "hosted", network=network.directory)

    assert [record.model_sha256 for record in hosted.rounds] == [record.model_sha256 for record in simulated.rounds]
    for record in hosted.rounds:
        selected = map(int, [*record.accepted, *record.rejected])
        assert sorted(count_organisations([4, 3, 3], selected).values()) == [1, 2, 2]
    assert verify(tmp_path / "hosted/audit", roots=read_roots([network.directory])).status == "verified"
