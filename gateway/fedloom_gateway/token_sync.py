"""Keeps the token database's revocations and the ledger's register of them in agreement."""

import logging
import threading
from contextlib import suppress
from typing import Self

from fedloom.common.errors import JobError, UserError
from fedloom.ledger.client import Client
from fedloom.ledger.register import LedgerRegister, RegisterUnsupportedError
from fedloom_gateway.tokens import Token, TokenStore

logger = logging.getLogger("fedloom")

REGISTER_NAME = "revoked-tokens"
_SYNC_INTERVAL_SECONDS = 2


class TokenSynchroniser:
    """Synchronises `tokens` with the ledger: on demand and, as a context manager, in the background."""

    def __init__(self, tokens: TokenStore, client: Client) -> None:
        self._tokens, self._register = tokens, LedgerRegister(client, REGISTER_NAME)
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._synchronise_periodically, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def find_token(self, secret: str) -> Token | None:
        """Return `TokenStore.find_token`, after one attempt to check an unverified token against the ledger."""
        token = self._tokens.find_token(secret)
        if token and token.state == "unverified":
            with suppress(JobError):
                self.synchronise_revocations()
            token = self._tokens.find_token(secret)
        return token

    def synchronise_revocations(self) -> None:
        """Copy revocations in both directions, and verify the unverified tokens. Raise `JobError` if that fails."""
        unverified_ids = [token.id for token in self._tokens.list_tokens() if token.state == "unverified"]
        try:
            if unverified_ids:
                self._register.wait_until_current()
            recorded = self._register.read_entries().keys()
        except RegisterUnsupportedError:
            if unverified_ids:  # Refusing them would lock the admins out for the duration of the upgrade.
                logger.warning("The chaincode keeps no revoked tokens, so only local files were checked. Upgrade it.")
                self._tokens.mark_verified(unverified_ids)
            raise
        self._tokens.restore_revocations(recorded)
        self._tokens.mark_verified(unverified_ids)
        self._register.append_entries(dict.fromkeys(self._tokens.list_revoked_fingerprints() - recorded, ""))

    def _synchronise_periodically(self) -> None:
        while not self._stopped.is_set():
            with suppress(JobError, UserError):
                self.synchronise_revocations()
            self._stopped.wait(_SYNC_INTERVAL_SECONDS)
