"""Joins an organisation's orderers and peers to the channels, and installs its chaincode packages on its peers."""

from fabric_protos.peer.lifecycle import lifecycle_pb2 as lifecycle
from fabric_protos.peer.query_pb2 import ChannelQueryResponse

from fedloom.common.errors import JobError
from fedloom.ledger.profile import CHANNELS
from fedloom.network import chaincode_packages, fabric
from fedloom.network.admin_client import AdminClient
from fedloom.network.fabric_release import FabricBinaries


def join_channels(admin: AdminClient, binaries: FabricBinaries) -> None:
    """Join both channels and install the chaincode packages. It is idempotent, and needs no other organisation."""
    directory = admin.organisation_directory.path
    for orderer in admin.organisation_directory.site.get_servers("orderer"):
        for channel in CHANNELS:
            arguments = ["channel", "join", "--channelID", channel, "--config-block", f"channels/{channel}.block"]
            arguments += ["--orderer-address", orderer.admin_address, "--ca-file", "tls-ca/cert.pem"]
            arguments += ["--client-cert", "operator/tls-cert.pem", "--client-key", "operator/tls-key.pem"]
            # osnadmin exits with 0 whatever the HTTP status.
            output = fabric.run_tool(binaries["osnadmin"], arguments, directory)
            if "Status: 201" not in output and "channel already exists" not in output:
                raise JobError(f"{orderer.path} did not join channel {channel}: {output.strip()[-500:]}")
    for peer in admin.profile.connection.peers:
        joined = ChannelQueryResponse.FromString(_call_peer(admin, peer, "cscc", "GetChannels")).channels
        for channel in set(CHANNELS) - {entry.channel_id for entry in joined}:
            block = (directory / f"channels/{channel}.block").read_bytes()
            _call_peer(admin, peer, "cscc", "JoinChain", block)
    install_chaincode_packages(admin)


def install_chaincode_packages(admin: AdminClient) -> None:
    """Install each staged chaincode package on each of the organisation's peers that lacks it."""
    for peer in admin.profile.connection.peers:
        payload = _call_peer(admin, peer, "_lifecycle", "QueryInstalledChaincodes", b"")
        installed = lifecycle.QueryInstalledChaincodesResult.FromString(payload).installed_chaincodes
        installed_ids = {entry.package_id for entry in installed}
        for package in chaincode_packages.load_staged_packages(admin.organisation_directory).values():
            if package.id not in installed_ids:
                arguments = lifecycle.InstallChaincodeArgs(chaincode_install_package=package.content)
                _call_peer(admin, peer, "_lifecycle", "InstallChaincode", arguments.SerializeToString())


def _call_peer(admin: AdminClient, address: str, system_chaincode: str, function: str, *arguments: bytes) -> bytes:
    proposal = admin.build_system_proposal("", system_chaincode, function, *arguments)
    return bytes(admin.process_proposal(address, proposal).response.payload)
