"""The channels' genesis blocks. Each founder computes the same bytes from the bundles, and trusts no other's copy."""

from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self

from fabric_protos.common import common_pb2 as common
from fabric_protos.common.configtx_pb2 import ConfigEnvelope
from google.protobuf.message import DecodeError
from pydantic import ConfigDict, model_validator

from fedloom.common.errors import UserError
from fedloom.common.files import write_atomically
from fedloom.ledger.blocks import compute_data_hash
from fedloom.ledger.channel_config import extract_config, read_organisations
from fedloom.ledger.profile import CHANNELS, MAIN_CHANNEL
from fedloom.ledger.signatures import compute_transaction_id
from fedloom.network import fabric, identities
from fedloom.network.bundles import OrganisationBundle
from fedloom.network.exchange import ExchangeFile, compute_fingerprint
from fedloom.network.fabric_release import FabricBinaries
from fedloom.network.organisation_layout import OrganisationDirectory

GENESIS_FILE = "charter.json"


class GenesisBlocks(ExchangeFile):
    """The content of `charter.json`: the serialised genesis block of each channel."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")
    file_description: ClassVar[str] = "charter"

    blocks: dict[str, bytes]

    @model_validator(mode="after")
    def _validate_blocks(self) -> Self:
        try:
            blocks = [common.Block.FromString(self.blocks[channel]) for channel in CHANNELS]
            if all(
                block.header.data_hash == compute_data_hash(block) and read_organisations(extract_config(block))
                for block in blocks
            ):
                return self
        except (DecodeError, LookupError):
            pass
        raise ValueError("its genesis blocks are invalid. Ask for another copy.")

    @classmethod
    def from_bundles(cls, bundles: Sequence[OrganisationBundle], is_local: bool, binaries: FabricBinaries) -> Self:
        """Compute the blocks for the founders in `bundles`, in any order. `is_local` shortens the Raft timeouts."""
        block = generate_template_block(bundles, is_local, binaries)
        return cls(blocks={channel: _build_deterministic_block(block, channel) for channel in CHANNELS})

    @property
    def fingerprint(self) -> str:
        """The fingerprint of all blocks, which the members compare out of band."""
        return compute_fingerprint(b"".join(self.blocks[channel] for channel in CHANNELS))

    def install_into(self, organisation_directory: OrganisationDirectory) -> None:
        """Write the blocks and the organisation's member identities. It is idempotent and irreversible."""
        path, name, text = organisation_directory.path, organisation_directory.name, self.model_dump_json()
        if (path / "users/admin/connection.json").exists():
            if (path / GENESIS_FILE).read_text() != text:
                raise UserError(f"{path} belongs to another consortium. Run `fedloom org init` on a new directory.")
            return
        founders = read_organisations(extract_config(common.Block.FromString(self.blocks[MAIN_CHANNEL])))
        if name in founders and founders[name].signing_root.decode() != organisation_directory.read_text("ca/cert.pem"):
            raise UserError(f"The consortium was founded with another {name}. Join under a new name.")
        write_atomically(path / GENESIS_FILE, text)
        for channel in CHANNELS:
            write_atomically(path / f"channels/{channel}.block", self.blocks[channel])
        signing_roots = [founder.signing_root for founder in founders.values()]
        tls_roots = {founder.name: founder.tls_root.decode() for founder in founders.values()}
        identities.create_member_identities(organisation_directory, signing_roots, tls_roots)


def generate_template_block(bundles: Sequence[OrganisationBundle], is_local: bool, binaries: FabricBinaries) -> Any:
    """Return the genesis Block that Fabric's configtxgen generates for `bundles`. It is not deterministic."""
    bundles = sorted(bundles, key=lambda bundle: bundle.name)
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for bundle in bundles:
            fabric.write_msp(directory / bundle.name, bundle)
            for orderer, pem in zip(bundle.site.get_servers("orderer"), bundle.orderers, strict=True):
                (directory / f"{orderer.path}.pem").write_text(pem)
        fabric.render_template("configtx.yaml", directory, sites=[bundle.site for bundle in bundles], is_local=is_local)
        arguments = ["-profile", "Fedloom", "-channelID", MAIN_CHANNEL, "-outputBlock", "genesis.block"]
        fabric.run_tool(binaries["configtxgen"], arguments, directory)
        return common.Block.FromString((directory / "genesis.block").read_bytes())


def _build_deterministic_block(template: Any, channel: str) -> bytes:
    """Serialise `template` for `channel` without its timestamp, its random nonce and its random map order."""
    content = ConfigEnvelope(config=extract_config(template)).SerializeToString(deterministic=True)
    signature_header = common.SignatureHeader(nonce=sha256(channel.encode() + content).digest()[:24])
    header = common.ChannelHeader(
        type=common.CONFIG, version=1, channel_id=channel, tx_id=compute_transaction_id(signature_header)
    )
    headers = {"channel_header": header.SerializeToString(), "signature_header": signature_header.SerializeToString()}
    envelope = common.Envelope(payload=common.Payload(header=headers, data=content).SerializeToString())
    block = common.Block(data={"data": [envelope.SerializeToString()]}, metadata=template.metadata)
    block.header.data_hash = compute_data_hash(block)
    return bytes(block.SerializeToString())
