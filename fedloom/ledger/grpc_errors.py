"""Translation of a peer's failures into LedgerErrors. Fabric's status codes are ambiguous, so messages are parsed."""

import re
from typing import Any

import grpc
from fabric_protos.gateway.gateway_pb2 import ErrorDetail
from google.rpc.status_pb2 import Status

from fedloom.ledger.errors import AccessDenied, Disagreement, LedgerError, Refused, Unavailable

DETAILS_TRAILER = "grpc-status-details-bin"
CHAINCODE_ERROR = "chaincode response 500, "
PAYLOAD_MISMATCH = "ProposalResponsePayloads do not match"
BAD_PROPOSAL = "error validating proposal"
BAD_ENVELOPE = "received unsuccessful response from orderer"
ACCESS_DENIED = "access denied"

_REFUSAL_CODE = re.compile(r"[a-z]+: ")
_CLIENT_ERROR_CODES = {grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.NOT_FOUND}


def translate_error(error: grpc.RpcError, organisation: str, address: str, transaction_id: str = "") -> LedgerError:
    """Return the LedgerError for a failed gRPC call by a member of `organisation` to the peer at `address`."""
    details = _read_error_details(error)
    for peer_organisation, message in details:
        # Another organisation's peer may refuse only because it is a block behind.
        if peer_organisation == organisation and message.startswith(CHAINCODE_ERROR):
            return _translate_chaincode_error(message.removeprefix(CHAINCODE_ERROR), transaction_id)
    messages = dict.fromkeys(message for _, message in details)
    cause = "; ".join(messages) or error.details() or error.code().name
    if any(message == PAYLOAD_MISMATCH or message.startswith(CHAINCODE_ERROR) for message in messages):
        return Disagreement(f"The organisations' peers do not agree on the transaction: {cause}", transaction_id)
    if error.code() in _CLIENT_ERROR_CODES or BAD_PROPOSAL in cause or BAD_ENVELOPE in cause:
        # Only the caller's own peers count: another organisation's could otherwise stop the caller's service.
        is_denied = (error.code() == grpc.StatusCode.PERMISSION_DENIED or ACCESS_DENIED in cause) and all(
            peer_organisation == organisation for peer_organisation, _ in details
        )
        error_type = AccessDenied if is_denied else LedgerError
        return error_type(f"The ledger at {address} rejected the call: {cause}", transaction_id)
    return _build_unavailable_error(address, cause, transaction_id)


def translate_response(response: Any, address: str, transaction_id: str) -> LedgerError:
    """Return the LedgerError for an unsuccessful ProposalResponse from the peer at `address`.

    It has a payload only if the chaincode ran, which is also how the Gateway tells a refusal from a peer's failure.
    """
    if response.payload:
        return _translate_chaincode_error(response.response.message, transaction_id)
    return _build_unavailable_error(address, response.response.message, transaction_id)


def _translate_chaincode_error(message: str, transaction_id: str) -> LedgerError:
    if _REFUSAL_CODE.match(message):
        return Refused(message, transaction_id)
    return LedgerError(f"The chaincode failed: {message}", transaction_id)


def _build_unavailable_error(address: str, cause: str, transaction_id: str) -> Unavailable:
    message = f"The ledger at {address} is not available ({cause}). Check that the network is up."
    return Unavailable(message, transaction_id)


def _read_error_details(error: Any) -> list[tuple[str, str]]:
    """Return the organisation and error message of each peer or orderer that the Gateway called."""
    trailers = [value for key, value in error.trailing_metadata() or () if key == DETAILS_TRAILER]
    details = (ErrorDetail.FromString(item.value) for value in trailers for item in Status.FromString(value).details)
    return [(detail.msp_id, detail.message) for detail in details]
