"""Anchoring the ledger's head hash on an EVM chain, so that even all members together cannot rewrite history."""

from fedloom.ledger.anchor.anchorer import Anchorer, anchor_head
from fedloom.ledger.anchor.evm import AnchorError, EvmClient, load_account

__all__ = ["AnchorError", "Anchorer", "EvmClient", "anchor_head", "load_account"]
