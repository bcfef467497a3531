"""The only config update that the embedded ledger accepts: an admin replaces its organisation's revocation list."""

from typing import Any

from cryptography import x509
from fabric_protos.common import common_pb2 as common
from fabric_protos.common.configtx_pb2 import ConfigEnvelope, ConfigUpdate, ConfigUpdateEnvelope
from grpc import StatusCode

from fedloom.embedded.admission import CallError
from fedloom.embedded.chain import Chain
from fedloom.ledger.channel import identify_signer
from fedloom.ledger.channel_config import compute_config_update, read_msp, replace_revocation_list
from fedloom.ledger.grpc_errors import BAD_ENVELOPE


def build_next_config(chain: Chain, envelope: Any) -> Any:
    """Return the ConfigEnvelope that results from the update in `envelope`. Raise CallError for any other update."""
    signed = ConfigUpdateEnvelope.FromString(common.Payload.FromString(envelope.payload).data)
    try:
        (signature,) = signed.signatures
        creator = common.SignatureHeader.FromString(signature.signature_header).creator
        message = signature.signature_header + signed.config_update
        admin = identify_signer(chain.channel.organisations, creator, message, signature.signature)
        if not admin or admin.unit != "admin":
            raise ValueError("no admin signed it")
        application_group = ConfigUpdate.FromString(signed.config_update).write_set.groups["Application"]
        (revocation_list,) = read_msp(application_group.groups[admin.organisation]).revocation_list
        x509.load_pem_x509_crl(revocation_list)
        config = replace_revocation_list(chain.channel.config, admin.organisation, revocation_list)
        if compute_config_update(chain.name, chain.channel.config, config) != signed.config_update:
            raise ValueError("it is out of date, or changes more")
    except ValueError as error:
        raise CallError(
            StatusCode.ABORTED, f"{BAD_ENVELOPE}: only an admin's own revocation list can change here ({error})"
        ) from error
    config.sequence += 1
    return ConfigEnvelope(config=config, last_update=envelope)
