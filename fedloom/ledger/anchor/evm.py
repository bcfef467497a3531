"""Anchors on an EVM chain, through JSON-RPC.

An anchor is a contract whose entire code is a prefix and a hash. Its address derives from the account and the nonce of
its transaction, so anyone can list an account's anchors, nobody else can add one, and nobody can hide or remove one.
This needs no shared contract, no logs and no archive node.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fedloom.common import extras
from fedloom.common.errors import JobError, UserError

_CODE_PREFIX = b"\x00fedloom\x01"
"""The STOP opcode, so that the code does nothing; a name; and the format version."""
_CODE_BYTES = len(_CODE_PREFIX) + 32
_CONSTRUCTOR = bytes.fromhex(f"60{_CODE_BYTES:02x} 80 600b 6000 39 6000 f3")
"""PUSH1 length, DUP1, PUSH1 11, PUSH1 0, CODECOPY, PUSH1 0, RETURN: the code is what follows these 11 bytes."""

_REQUEST_TIMEOUT_SECONDS, _MINING_TIMEOUT_SECONDS = 10, 180
_MAX_TRANSACTIONS = 100_000


class AnchorError(JobError):
    """The EVM chain did not respond, or rejected the transaction. A retry may succeed."""


def load_account(key_path: Path) -> Any:
    """Return the EVM account whose private key is in the file `key_path`, as 64 hex digits."""
    _load_web3()
    from eth_account import Account

    advice = "Name a file with an EVM account's private key, as 64 hex digits."
    if not key_path.is_file():
        raise UserError(f"There is no file {key_path}. {advice}")
    with key_path.open("rb") as file:
        text = file.read(256).decode("utf-8-sig", errors="replace").strip()
    if not re.fullmatch("(0x)?[0-9a-fA-F]{64}", text) or not 0 < int(text, 16) < 2**256 - 2**129:
        raise UserError(f"{key_path} holds no private key. {advice}")
    return Account.from_key(text)


class EvmClient:
    """Reads and writes anchors through the JSON-RPC endpoint `rpc_url`."""

    def __init__(self, rpc_url: str) -> None:
        _load_web3()
        from web3 import HTTPProvider, Web3
        from web3.middleware import ExtraDataToPOAMiddleware

        self._host = _parse_host(rpc_url)
        provider = HTTPProvider(rpc_url, {"timeout": _REQUEST_TIMEOUT_SECONDS}, exception_retry_configuration=None)
        self._web3: Any = Web3(provider)
        self._web3.middleware_onion.inject(ExtraDataToPOAMiddleware, layer=0)

    def describe_account(self, account: str) -> str:
        """Return the account's checksummed address and the chain id, as text."""
        with self._translate_errors():
            return f"account {self._normalise_address(account)} on EVM chain {self._web3.eth.chain_id}"

    def list_anchors(self, account: str, *, newest_first: bool = False) -> Iterator[str]:
        """Yield the hashes that `account` has anchored, in hex. Its other transactions are skipped."""
        from web3.utils.address import get_create_address

        sender: Any = self._normalise_address(account)
        with self._translate_errors():
            transaction_count = self._web3.eth.get_transaction_count(sender)
        if transaction_count > _MAX_TRANSACTIONS:
            raise UserError(f"{sender} has sent over {_MAX_TRANSACTIONS:,} transactions. Anchor from a new account.")
        nonces: Any = range(transaction_count)
        for nonce in reversed(nonces) if newest_first else nonces:
            with self._translate_errors():
                code = bytes(self._web3.eth.get_code(get_create_address(sender, nonce)))
            if len(code) == _CODE_BYTES and code.startswith(_CODE_PREFIX):
                yield code.removeprefix(_CODE_PREFIX).hex()

    def write_anchor(self, account: Any, block_hash: str) -> None:
        """Anchor the hex `block_hash` and wait until it is mined. It reuses, and so replaces, a pending attempt's
        nonce.
        """
        eth = self._web3.eth
        with self._translate_errors():
            transaction = {"from": account.address, "data": _CONSTRUCTOR + _CODE_PREFIX + bytes.fromhex(block_hash)}
            fees = {"gas": eth.estimate_gas(transaction), "gasPrice": eth.gas_price * 5 // 4}
            sequence = {"nonce": eth.get_transaction_count(account.address), "chainId": eth.chain_id}
            transaction_hash = eth.send_raw_transaction(
                account.sign_transaction(transaction | fees | sequence).raw_transaction
            )
            receipt = eth.wait_for_transaction_receipt(transaction_hash, _MINING_TIMEOUT_SECONDS, poll_latency=1)
        if not receipt["status"]:
            raise AnchorError(
                f"The chain at {self._host} failed the anchor's transaction, {transaction_hash.to_0x_hex()}."
            )

    def _normalise_address(self, account: str) -> str:
        if not self._web3.is_address(account):
            raise UserError(f"{account!r:.60} is not an account's address. It is 0x and 40 hex digits.")
        return str(self._web3.to_checksum_address(account))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise web3's errors as AnchorError. A provider's URL often holds a secret, so messages name only its host."""
        from web3.exceptions import Web3Exception

        try:
            yield
        except Web3Exception as error:
            advice = "Check that the account has funds, and try again."
            raise AnchorError(f"The chain at {self._host} refused: {str(error)!r:.200}. {advice}") from None
        except (OSError, ValueError, TypeError, LookupError):
            raise AnchorError(f"No EVM chain answers at {self._host}. Check the URL, or try again later.") from None


def _parse_host(rpc_url: str) -> str:
    try:
        parts = urlsplit(rpc_url)
        if parts.scheme in ("http", "https") and parts.hostname:
            return f"{parts.hostname}:{parts.port}" if parts.port else parts.hostname
    except ValueError:
        pass
    raise UserError("The EVM chain's address is no URL. Give its JSON-RPC endpoint, starting with http:// or https://.")


def _load_web3() -> None:
    extras.require_library("web3", "anchor", "An anchor")
    recursion_limit = sys.getrecursionlimit()
    import_module("web3")
    sys.setrecursionlimit(recursion_limit)  # web3 raises it until deeply nested JSON overflows the stack.
