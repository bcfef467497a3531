"""Fabric's signatures (DER-encoded ECDSA over P-256 and SHA-256, with a low S), and signed messages."""

import secrets
import ssl
import time
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature, encode_dss_signature
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from fabric_protos.common import common_pb2 as common
from fabric_protos.msp.identities_pb2 import SerializedIdentity
from fabric_protos.peer import proposal_pb2
from fabric_protos.peer.chaincode_pb2 import ChaincodeInvocationSpec

from fedloom.common.errors import UserError

P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
_ECDSA = ec.ECDSA(hashes.SHA256())


class Signer:
    """Signs with `key` as the holder of `certificate`, both PEM. `identity` is Fabric's SerializedIdentity of it."""

    def __init__(self, organisation: str, certificate: bytes, key: bytes) -> None:
        try:
            private_key = load_pem_private_key(key, password=None)
        except (ValueError, TypeError):
            private_key = None
        if not (isinstance(private_key, ec.EllipticCurvePrivateKey) and isinstance(private_key.curve, ec.SECP256R1)):
            raise UserError(f"A key.pem of {organisation} is not an unencrypted P-256 key. Restore it from a backup.")
        self._key = private_key
        self.organisation = organisation
        self.identity: bytes = SerializedIdentity(mspid=organisation, id_bytes=certificate).SerializeToString()

    def sign_message(self, message: bytes) -> bytes:
        """Return the low-S signature of `message`."""
        return normalise_signature(self._key.sign(message, _ECDSA))

    def create_signature_header(self) -> Any:
        """Return a SignatureHeader with a new nonce."""
        return common.SignatureHeader(creator=self.identity, nonce=secrets.token_bytes(24))

    def create_envelope(self, header_type: int, channel: str, content: Any, tls_certificate: bytes = b"") -> Any:
        """Return a signed Envelope of the protobuf message `content`, bound to `tls_certificate` if one is given."""
        channel_header = common.ChannelHeader(type=header_type, channel_id=channel)
        if tls_certificate:
            channel_header.tls_cert_hash = sha256(ssl.PEM_cert_to_DER_cert(tls_certificate.decode())).digest()
        header = self._complete_header(channel_header)
        payload = common.Payload(header=header, data=content.SerializeToString()).SerializeToString()
        return common.Envelope(payload=payload, signature=self.sign_message(payload))

    def sign_proposal(
        self, channel: str, chaincode: str, args: Sequence[bytes | str], transient: Mapping[str, bytes]
    ) -> tuple[str, Any]:
        """Return the transaction id and the SignedProposal of a call. `args` begins with the function's name."""
        chaincode_id = {"name": chaincode}
        encoded = [arg.encode() if isinstance(arg, str) else arg for arg in args]
        invocation = ChaincodeInvocationSpec(chaincode_spec={"chaincode_id": chaincode_id, "input": {"args": encoded}})
        payload = proposal_pb2.ChaincodeProposalPayload(input=invocation.SerializeToString(), TransientMap=transient)
        channel_header = common.ChannelHeader(
            type=common.ENDORSER_TRANSACTION,
            channel_id=channel,
            extension=proposal_pb2.ChaincodeHeaderExtension(chaincode_id=chaincode_id).SerializeToString(),
        )
        header = self._complete_header(channel_header)
        proposal = proposal_pb2.Proposal(header=header.SerializeToString(), payload=payload.SerializeToString())
        content = proposal.SerializeToString()
        return channel_header.tx_id, proposal_pb2.SignedProposal(
            proposal_bytes=content, signature=self.sign_message(content)
        )

    def _complete_header(self, channel_header: Any) -> Any:
        """Set a new transaction id and the current time in `channel_header`, and return the Header that holds it."""
        signature_header = self.create_signature_header()
        channel_header.tx_id = compute_transaction_id(signature_header)
        channel_header.timestamp.FromNanoseconds(time.time_ns())
        return common.Header(
            channel_header=channel_header.SerializeToString(), signature_header=signature_header.SerializeToString()
        )


def normalise_signature(signature: bytes) -> bytes:
    """Return `signature` with the lower of s and -s. Both verify; Fabric takes only one, to prevent malleability."""
    r, s = decode_dss_signature(signature)
    return encode_dss_signature(r, min(s, P256_ORDER - s))


def verify_signature(key: ec.EllipticCurvePublicKey, message: bytes, signature: bytes) -> bool:
    """Return True if `signature` is a valid low-S signature of `message` under `key`."""
    try:
        key.verify(signature, message, _ECDSA)
    except InvalidSignature:
        return False
    return signature == normalise_signature(signature)


def compute_transaction_id(signature_header: Any) -> str:
    """Return the hex SHA-256 of the header's nonce followed by its creator."""
    return sha256(signature_header.nonce + signature_header.creator).hexdigest()
