"""`validate_block` against each ledger's own validation codes. Fabric's come from an independent implementation."""

from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import pytest
from fabric_protos.common.common_pb2 import Block, ChannelHeader, Payload
from fabric_protos.peer.transaction_pb2 import ChaincodeActionPayload, Transaction, TxValidationCode
from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom.ledger.blocks import find_block_error
from fedloom.ledger.channel import Channel
from fedloom.ledger.config_validation import apply_config_block, is_config_block
from fedloom.ledger.errors import InvalidCommit
from fedloom.ledger.profile import MAIN_CHANNEL, POOL_CHANNEL
from fedloom.ledger.validation import VALID, Version, validate_block
from tests.ledger.calls import (
    ORGANISATIONS,
    endorse_proposal,
    generate_job_name,
    get_validation_codes,
    invoke_contract,
    offer_chunks,
    propose_job,
    read_blocks,
    start_job,
)


def replay_chain(chain):
    """Validate every block after the genesis block, and return the names of the validation codes that occur."""
    channel = Channel.from_config_block(chain[0])
    versions, known_ids, code_names = {}, set(), set()
    for previous, block in pairwise(chain):
        assert not find_block_error(block, previous.header, channel)
        if is_config_block(block):
            channel = apply_config_block(channel, block)
            continue
        results = validate_block(block, channel, versions.get, known_ids.__contains__)
        assert [result.code for result in results] == get_validation_codes(block), f"block {block.header.number}"
        for transaction_index, result in enumerate(results):
            known_ids.add(result.transaction_id)
            code_names.add(TxValidationCode.Name(result.code))
            for key, value in result.effects.writes.items():
                versions[key] = value and Version(block.header.number, transaction_index)
    return code_names


@contextmanager
def edit_transaction(transaction):
    """Change an endorsed transaction, and sign it again as its honest creator."""
    payload = Payload.FromString(transaction.envelope.payload)
    content = Transaction.FromString(payload.data)
    action = ChaincodeActionPayload.FromString(content.actions[0].payload)
    yield payload, action
    content.actions[0].payload = action.SerializeToString()
    payload.data = content.SerializeToString()
    transaction.envelope.payload = payload.SerializeToString()
    transaction.envelope.signature = transaction.peers.signer.sign_message(transaction.envelope.payload)


def keep_one_endorsement(action, signer):
    del action.action.endorsements[1:]


def repeat_one_endorsement(action, signer):
    keep_one_endorsement(action, signer)
    action.action.endorsements.append(action.action.endorsements[0])


def endorse_as_admin(action, signer):
    foreign = [
        endorsement
        for endorsement in action.action.endorsements
        if signer.organisation.encode() not in endorsement.endorser[:8]
    ]
    del action.action.endorsements[:]
    action.action.endorsements.append(foreign[0])
    signature = signer.sign_message(action.action.proposal_response_payload + signer.identity)
    action.action.endorsements.add(endorser=signer.identity, signature=signature)


def change_result(action, signer):
    action.action.proposal_response_payload = action.action.proposal_response_payload.replace(b"A test", b"A jest")


def change_arguments(action, signer):
    action.chaincode_proposal_payload = action.chaincode_proposal_payload.replace(b"A test", b"A jest")


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (keep_one_endorsement, "ENDORSEMENT_POLICY_FAILURE"),
        (repeat_one_endorsement, "ENDORSEMENT_POLICY_FAILURE"),
        (endorse_as_admin, "ENDORSEMENT_POLICY_FAILURE"),
        (change_result, "ENDORSEMENT_POLICY_FAILURE"),
        (change_arguments, "INVALID_ENDORSER_TRANSACTION"),
    ],
)
def test_a_transaction_changed_after_endorsement_is_invalid(admin, change, code):
    transaction = endorse_proposal(admin)
    with edit_transaction(transaction) as (_, action):
        change(action, transaction.peers.signer)
    with pytest.raises(InvalidCommit, match=code):
        transaction.commit()


def test_a_transaction_cannot_choose_its_id(admin):
    transaction = replace(endorse_proposal(admin), transaction_id=generate_job_name())
    with edit_transaction(transaction) as (payload, _):
        header = ChannelHeader.FromString(payload.header.channel_header)
        header.tx_id = transaction.transaction_id
        payload.header.channel_header = header.SerializeToString()
    with pytest.raises(InvalidCommit, match="BAD_PROPOSAL_TXID"):
        transaction.commit()


def test_validation_gives_the_ledgers_own_codes_on_its_whole_chain(admin, clients):
    job_name = generate_job_name()
    conflicting, under_endorsed = [endorse_proposal(admin, job_name) for _ in range(6)], endorse_proposal(admin)
    with edit_transaction(under_endorsed) as (_, action):
        keep_one_endorsement(action, None)
    for transaction in (
        conflicting[0],
        *conflicting[:4],
        under_endorsed,
    ):  # In quick succession, so that they share a block.
        transaction.submit()
    propose_job(admin)
    for transaction in conflicting:
        transaction.submit()
    job_name, node = start_job(clients.open_client), clients.open_client(role="node")
    offer_chunks(node, job_name, [b"private"])
    invoke_contract(node, "Give", POOL_CHANNEL, {"chunk": b"private"}, job=job_name, index=0)

    assert replay_chain(read_blocks(admin)) >= {
        "VALID",
        "MVCC_READ_CONFLICT",
        "DUPLICATE_TXID",
        "ENDORSEMENT_POLICY_FAILURE",
    }
    assert "VALID" in replay_chain(read_blocks(admin, POOL_CHANNEL))


def test_the_genesis_block_names_the_organisations_and_the_consensus_type(admin, network):
    channel = Channel.from_config_block(admin.block(POOL_CHANNEL, 0))
    assert (channel.name, sorted(channel.organisations), channel.majority) == (POOL_CHANNEL, list(ORGANISATIONS), 2)
    assert channel.consensus == {"fabric": "etcdraft", "embedded": "embedded"}[network.kind]


def test_any_changed_byte_of_a_transaction_breaks_its_block_and_its_validity(admin):
    _, commit = propose_job(admin)
    channel = Channel.from_config_block(admin.block(MAIN_CHANNEL, 0))
    previous, block = (admin.block(MAIN_CHANNEL, commit.block_number + offset) for offset in (-1, 0))
    assert not find_block_error(block, previous.header, channel)
    assert find_block_error(block, block.header, channel)
    assert find_block_error(block, previous.header, replace(channel, orderers={}))
    envelope = block.data.data[-1]

    @settings(derandomize=True, deadline=None, max_examples=200)
    @given(st.integers(0, 2**20), st.integers(1, 255))
    def assert_change_detected(byte_index, mask):
        changed = bytearray(envelope)
        changed[byte_index % len(changed)] ^= mask
        forged = Block(header=block.header, data={"data": [bytes(changed)]}, metadata=block.metadata)
        assert find_block_error(forged, previous.header, channel)
        (result,) = validate_block(forged, channel, lambda key: None, lambda transaction_id: False)
        assert result.code not in (VALID, TxValidationCode.MVCC_READ_CONFLICT)

    assert_change_detected()
