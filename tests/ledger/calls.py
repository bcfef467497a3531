"""Clients, calls of the real contract, and block readers, for the tests of the ledgers themselves."""

import json
import secrets
from dataclasses import replace
from hashlib import sha256

from fabric_protos.common.common_pb2 import TRANSACTIONS_FILTER

from fedloom.common.retry import retry_call
from fedloom.ledger.client import Client, Watermark
from fedloom.ledger.contract import Contract
from fedloom.ledger.errors import Unavailable
from fedloom.ledger.profile import MAIN_CHANNEL, Profile

ORGANISATIONS = ("Org1", "Org2", "Org3")


class ClientFactory:
    """Opens clients of `network`, which `stack` closes. By default they share a watermark."""

    def __init__(self, network, stack):
        self.network, self._stack, self._watermark = network, stack, Watermark()

    def open_client(self, organisation="Org1", role="admin", peers=None, watermark=None, **profile_changes):
        """Open a client for the identity that is named after `role`."""
        profile = Profile.load(self.network.identity(organisation, role, role))
        if peers:
            profile_changes["connection"] = profile.connection.model_copy(update={"peers": peers})
        return self._stack.enter_context(Client(replace(profile, **profile_changes), watermark or self._watermark))


def generate_job_name():
    return f"ledger-{secrets.token_hex(6)}"


def compute_digest(content):
    return sha256(content).hexdigest()


def build_proposal(job_name, **changes):
    return json.dumps(
        {
            "job": job_name,
            "purpose": "A test of the ledger",
            "settings": "{}",
            "model": compute_digest(b"model"),
            "rules": 1,
            "organisations": [{"name": name, "nodes": 1} for name in ORGANISATIONS],
            "rounds": 1,
            "min_updates": 1,
            "max_samples": 100,
            "pool": {"enabled": True, "difficulty": 0, "max_bytes": 3_000_000},
        }
        | changes
    )


def propose_job(client, **changes):
    """Commit a new job, and return its name and the commit."""
    job_name = generate_job_name()
    return job_name, client.submit(MAIN_CHANNEL, "Propose", build_proposal(job_name, **changes))


def endorse_proposal(client, job_name=None):
    return client.propose(MAIN_CHANNEL, "Propose", build_proposal(job_name or generate_job_name())).endorse()


def query_contract(client, function, channel=MAIN_CHANNEL, **arguments):
    return json.loads(client.evaluate(channel, function, json.dumps(arguments)))


def invoke_contract(client, function, channel=MAIN_CHANNEL, transient=None, **arguments):
    return client.submit(channel, function, json.dumps(arguments), transient=transient)


def retry_on_error(action, errors=Unavailable):
    """Call `action` until it raises none of `errors`. This is for outages; a peer that lags needs a watermark."""
    return retry_call(action, errors, interval_seconds=0.05, timeout_seconds=60)


def start_job(open_client):
    """Start a job with a pool, in which each organisation's node is named "node", and return its name."""
    job_name, commit = propose_job(open_client())
    for organisation in ORGANISATIONS:
        commit = Contract(open_client(organisation), job_name).read_after(commit).approve_job(["node"])
    Contract(open_client(), job_name).read_after(commit).start_job()
    return job_name


def offer_chunks(node, job_name, chunks):
    contract = Contract(node, job_name)
    return contract.offer_contribution(nonce="0", sample_count=1, chunks=chunks, key_digest=compute_digest(b"key"))


def cancel_job(open_client, job_name, organisations=("Org2", "Org1")):
    for organisation in organisations:
        Contract(open_client(organisation), job_name).vote_cancel("The test is over")


def read_chunk(client, job_name, chunk_index):
    return Contract(client, job_name).get_chunk(0, chunk_index)


def read_blocks(client, channel=MAIN_CHANNEL, first_block=0):
    return [client.block(channel, number) for number in range(first_block, client.height(channel))]


def get_validation_codes(block):
    return list(block.metadata.metadata[TRANSACTIONS_FILTER])
