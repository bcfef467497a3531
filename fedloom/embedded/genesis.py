"""A channel's genesis block, which holds the organisations' roots in Fabric's configuration format."""

from typing import Any

from fabric_protos.common import common_pb2 as common
from fabric_protos.common.configtx_pb2 import ConfigEnvelope
from fabric_protos.msp.msp_config_pb2 import FabricMSPConfig, MSPConfig
from fabric_protos.orderer.configuration_pb2 import ConsensusType
from fabric_protos.peer.configuration_pb2 import AnchorPeers

from fedloom.embedded.config import EmbeddedConfig, OrdererConfig, OrganisationConfig
from fedloom.ledger.blocks import build_block
from fedloom.ledger.channel import NODE_UNITS
from fedloom.ledger.signatures import Signer

CONSENSUS = "embedded"


def build_genesis_block(channel: str, config: EmbeddedConfig, orderer: Signer) -> Any:
    """Return block 0 of `channel`, signed by `orderer`."""
    config_envelope = ConfigEnvelope()
    application, ordering = (config_envelope.config.channel_group.groups[name] for name in ("Application", "Orderer"))
    for member in config.organisations:
        application.groups[member.name].values["MSP"].value = _build_msp_config(member.name, member)
        host, _, port = member.address.rpartition(":")
        anchors = AnchorPeers(anchor_peers=[{"host": host, "port": int(port)}])
        application.groups[member.name].values["AnchorPeers"].value = anchors.SerializeToString()
    ordering.groups[orderer.organisation].values["MSP"].value = _build_msp_config(orderer.organisation, config.orderer)
    ordering.values["ConsensusType"].value = ConsensusType(type=CONSENSUS).SerializeToString()
    return build_block(
        None, [orderer.create_envelope(common.CONFIG, channel, config_envelope).SerializeToString()], orderer
    )


def _build_msp_config(name: str, organisation: OrganisationConfig | OrdererConfig) -> bytes:
    units = {f"{unit}_ou_identifier": {"organizational_unit_identifier": unit} for unit in NODE_UNITS}
    msp = FabricMSPConfig(
        name=name,
        root_certs=[organisation.signing_root.read_bytes()],
        tls_root_certs=[organisation.tls_root.read_bytes()],
        fabric_node_ous={"enable": True, **units},
    )
    return bytes(MSPConfig(config=msp.SerializeToString()).SerializeToString())
