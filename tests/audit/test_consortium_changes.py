"""Changes of a channel's configuration and contract, honest and forged."""

import shutil

import pytest
from fabric_protos.common import common_pb2 as common
from fabric_protos.common.configtx_pb2 import ConfigEnvelope, ConfigUpdateEnvelope

from fedloom.audit import read_roots, verify
from fedloom.ledger.blocks import build_block
from fedloom.ledger.channel import Channel, identify_signer
from fedloom.ledger.channel_config import (
    compute_config_update,
    copy_config,
    extract_config,
    replace_revocation_list,
    sign_update,
)
from fedloom.ledger.config_validation import is_config_block
from fedloom.network import node_certificates, running
from fedloom.network.pki import CertificateAuthority
from tests.audit.bundle_editing import edit_blocks, sign_manifest
from tests.audit.scripted import create_scripted_job, load_signer


def test_a_revocation_during_a_job_is_followed_and_reported(reference, job_factory):
    network, job = reference.network, job_factory(reference.network)
    spare = load_signer(network.identity("Org3", "node", "spare"), "Org3")
    job.start_job()
    job.attest_start()
    node_certificates.revoke_certificate(network.get_organisation_directory("Org3"), "spare")
    job.run_rounds()
    audit = verify(bundle := job.export_bundle(), roots=read_roots([network.directory / "Org1/roots.pem"]))
    assert audit.failure is None
    assert audit.changes[-1].endswith("Org3's list of revoked certificates changed. Signed by the admins of Org3.")
    with edit_blocks(bundle) as blocks:
        change_block = int(audit.changes[-1].split()[1])
        before, after = (Channel.from_config_block(blocks[number]).organisations for number in (0, change_block))
    assert identify_signer(before, spare.identity, b"text", spare.sign_message(b"text"))
    assert not identify_signer(after, spare.identity, b"text", spare.sign_message(b"text"))


def test_peers_cannot_upgrade_the_contract_without_the_admins(tmp_path):
    with running(tmp_path / "net", embedded=True) as network, create_scripted_job(network, tmp_path) as job:
        job.propose_job()
        writes = {"namespaces/fields/fedloom/Sequence": 2}
        job.forge_call("Org1", "admin", "CommitChaincodeDefinition", writes, "_lifecycle")
        failure = verify(job.export_bundle()).failure
    assert failure.startswith("Block 2 of channel training: it defines the contract without the approval of a majority")


class TestConfigBlockForgedByAnOrderer:
    @pytest.fixture
    def config_auditor(self, embedded_reference, tmp_path):
        """A function that appends a configuration block to the bundle, and returns the audit's text about it."""
        network, bundle = embedded_reference.network, tmp_path / "audit"

        def audit_change(change, signers, role="admin", signed_change=None):
            shutil.copytree(embedded_reference.bundle, bundle, dirs_exist_ok=True, copy_function=shutil.copyfile)
            orderer = load_signer(network.directory / "Org1/orderer0", "Org1")
            with edit_blocks(bundle) as blocks:
                old_config = [extract_config(block) for block in blocks if is_config_block(block)][-1]
                new_config = change(old_config, network)
                new_config.sequence += 1
                update = compute_config_update(
                    "training", old_config, signed_change(old_config, network) if signed_change else new_config
                )
                signatures = [
                    sign_update(update, load_signer(network.identity(name, role, role), name)) for name in signers
                ]
                signed = ConfigUpdateEnvelope(config_update=update, signatures=signatures)
                last_update = orderer.create_envelope(common.CONFIG_UPDATE, "training", signed)
                envelope = orderer.create_envelope(
                    common.CONFIG, "training", ConfigEnvelope(config=new_config, last_update=last_update)
                )
                blocks.append(build_block(blocks[-1].header, [envelope.SerializeToString()], orderer))
            sign_manifest(bundle, network)
            audit = verify(bundle)
            return (audit.failure or audit.changes[-1]).removeprefix(f"Block {len(blocks) - 1} of channel training: ")

        return audit_change

    def test_removing_an_organisation_requires_a_majority_of_admins(self, config_auditor):
        assert config_auditor(remove_org3, ["Org1", "Org2"]) == "Org3 left. Signed by the admins of Org1, Org2."
        for signers, role in ((["Org1", "Org1"], "admin"), (["Org3"], "admin"), (["Org1", "Org2"], "aggregator")):
            assert config_auditor(remove_org3, signers, role).startswith("the admins of a majority")

    def test_one_admin_cannot_change_another_organisation(self, config_auditor):
        assert config_auditor(revoke_org2_certificate, ["Org1"]).startswith("the admins of a majority")

    def test_signatures_on_one_change_are_invalid_for_another(self, config_auditor):
        failure = config_auditor(remove_org3, ["Org1", "Org2"], signed_change=revoke_org2_certificate)
        assert failure == "its configuration is not what the admins signed."

    def test_an_organisation_cannot_take_anothers_name(self, config_auditor):
        assert config_auditor(rename_org3_to_org2, ["Org3"]).startswith("the entry of 'Org3' does not hold")


def remove_org3(config, network):
    changed = copy_config(config)
    del changed.channel_group.groups["Application"].groups["Org3"]
    changed.channel_group.groups["Application"].version += 1
    return changed


def revoke_org2_certificate(config, network):
    return replace_revocation_list(
        config, "Org2", CertificateAuthority.from_directory(network.directory / "Org2/ca").build_revocation_list([7])
    )


def rename_org3_to_org2(config, network):
    changed = copy_config(config)
    entry = changed.channel_group.groups["Application"].groups["Org3"].values["MSP"]
    entry.value, entry.version = entry.value.replace(b"Org3", b"Org2", 1), entry.version + 1
    return changed
