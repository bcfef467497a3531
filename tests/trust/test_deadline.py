"""A proposer cannot end a phase before the other organisations' nodes and aggregators have had time to act."""

import threading
import tomllib
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomli_w

from fedloom.protocol.status_messages import describe_status
from fedloom_aggregator import job_handler, phase_timer
from scripts.drills import byzantine, tiny_job
from scripts.drills.cluster import AGGREGATOR, NODES, create_cluster


@pytest.fixture
def start_cluster(tmp_path, monkeypatch):
    """A function that starts a job's aggregators. They have the default `min_deadline`, unless `hosted` is set."""
    monkeypatch.chdir(Path(__file__).parents[2])

    def start_job(network, job, *patches, hosted=False):
        cluster = stack.enter_context(create_cluster(network, job, tmp_path))
        for service in [] if hosted else cluster.list_services(None, AGGREGATOR):
            config = tomllib.loads(service.config.read_text())
            service.config.write_text(tomli_w.dumps({key: config[key] for key in config if key != "min_deadline"}))
        cluster.start_services(None, AGGREGATOR, report_stalls_early, *patches)
        return cluster

    with ExitStack() as stack:
        yield start_job


def report_stalls_early():
    """Log a stall at the second poll of an unchanged status, which is long after a deadline of 1 ms."""
    job_handler._STALL_SECONDS = 0.5


def never_cast_a_ballot():
    job_handler.RoundProcessor.validate_updates = lambda *_: threading.Event().wait()


def wait_for_stall(cluster, text):
    """Wait until Org2's and Org3's aggregators have both declined to end the phase, or the job has moved on."""
    cluster.wait_until(
        lambda: (
            all(text in cluster.read_log(name, AGGREGATOR) for name in ("Org2", "Org3"))
            or cluster.ledger.get_status().job.round_number > 1
        )
    )


def test_a_tiny_deadline_does_not_close_a_round_on_the_proposers_updates(network, start_cluster):
    cluster = start_cluster(network, tiny_job.build_job(rounds=1, min_updates=1, deadline=0.001))
    for organisation, waiting_for in (("Org1", "clients 2, 3, 4, 5."), ("Org2", "clients 4, 5.")):
        cluster.start_services(organisation, NODES)
        if organisation == "Org1":
            cluster.propose_job()
        wait_for_stall(cluster, waiting_for)
        assert not cluster.ledger.get_round(1).close_votes

    cluster.start_services("Org3", NODES)
    assert cluster.wait_for_final_round(1).permitted == [0, 1, 2, 3, 4, 5]
    assert "its deadline of 0.001 s is raised to min_deadline, 600 s" in cluster.read_log("Org2", AGGREGATOR)


def test_a_tiny_deadline_does_not_seal_the_pool_under_the_old_rules_either(embedded_network, start_cluster):
    job = tiny_job.build_job(rounds=1, min_updates=1, deadline=0.001) | {"pool": {"alpha": 0.1, "difficulty": 0}}
    cluster = start_cluster(embedded_network, job)
    cluster.job_spec = cluster.job_spec.with_rules_version(1)
    cluster.start_services("Org1", NODES)
    cluster.propose_job()
    wait_for_stall(cluster, "to seal the pool")
    assert not cluster.ledger.get_pool().ballots

    for organisation in ("Org2", "Org3"):
        cluster.start_services(organisation, NODES)
    cluster.wait_for_final_round(0)
    assert cluster.ledger.get_pool().accepted == [0, 1, 2, 3, 4, 5]


def test_a_tiny_deadline_does_not_freeze_out_a_slow_ballot(embedded_network, start_cluster):
    cluster = start_cluster(embedded_network, tiny_job.build_job(rounds=1, min_updates=6, deadline=0.001))
    cluster.start_services("Org1", AGGREGATOR, never_cast_a_ballot)
    cluster.start_services("Org2", AGGREGATOR, report_stalls_early, byzantine.permit_nothing)
    cluster.start_services(None, NODES)
    cluster.propose_job()
    wait_for_stall(cluster, "waiting for Org1 to permit")
    assert not cluster.ledger.get_round(1).freeze_votes


def test_an_expired_deadline_does_not_close_a_round_on_one_organisations_minority(embedded_network, start_cluster):
    """The proposer can make honest training outlast any deadline, while its own nodes skip the training."""
    job = tiny_job.build_job(rounds=1, min_updates=1, deadline=0.001)
    cluster = start_cluster(embedded_network, job, hosted=True)
    cluster.start_services("Org1", NODES)
    cluster.propose_job()
    expected_message = "It cannot go on with 2 of 6 updates, because Org1 sent most of them."
    wait_for_stall(cluster, expected_message)
    assert expected_message in describe_status(cluster.ledger.get_status())

    cluster.start_services("Org2", NODES)
    assert {0, 1} < set(cluster.wait_for_final_round(1).submitted)


def test_one_failed_probe_after_a_busy_period_does_not_make_a_store_unreachable(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(phase_timer, "time", SimpleNamespace(monotonic=lambda: clock.now))
    timer = phase_timer.PhaseTimer(600, SimpleNamespace(unreachable=set(), is_reachable=lambda _: False))

    def check_at(seconds):
        clock.now = seconds
        return timer.check_timeout("submit", {"Org3"})

    assert [check_at(seconds) for seconds in (0, 100, 101, 102, 103, 104)] == [False] * 5 + [True]
