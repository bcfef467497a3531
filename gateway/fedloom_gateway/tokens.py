"""Bearer tokens. Each has a person, a role and an expiry time, can be revoked, and is stored only as a hash.

Restoring a backup must not undo a revocation, so each one is also in a `TokenJournal` and on the ledger.
"""

import hashlib
import json
import logging
import secrets
from collections.abc import Sequence, Set
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from fedloom.common.errors import UserError
from fedloom.network.directories import lock_directory
from fedloom_gateway.action_log import ActionLog
from fedloom_gateway.database import Database, get_utc_time
from fedloom_gateway.token_journal import TokenJournal

logger = logging.getLogger("fedloom")

Role = Literal["viewer", "admin"]

MAX_DAYS = 366

_RESTORE_NOTICE_PERIOD = timedelta(days=7)
_SCHEMA = """CREATE TABLE IF NOT EXISTS tokens (
    id TEXT PRIMARY KEY, hash TEXT UNIQUE, person TEXT, role TEXT, created TEXT, expires TEXT, revoked TEXT);
CREATE TABLE IF NOT EXISTS unverified_tokens (id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS restored_tokens (id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS journal (id INTEGER PRIMARY KEY, version TEXT)"""
_SELECT_TOKENS = "SELECT *, id IN unverified_tokens AS is_unverified, id IN restored_tokens AS was_restored FROM tokens"


class Token(BaseModel):
    """The stored record of a token, without its secret."""

    id: str
    secret_hash: str = Field(alias="hash", repr=False)
    person: str
    role: Role
    created: datetime
    expires: datetime
    revoked: datetime | None
    is_unverified: bool = False
    """Whether the database may have been restored since the ledger last confirmed that the token is not revoked."""
    was_restored: bool = False
    """Whether the database had lost the token's revocation. `revoked` is then the time at which that was detected."""

    @property
    def state(self) -> Literal["valid", "expired", "revoked", "unverified"]:
        """The state of the token at the current time."""
        if self.revoked:
            return "revoked"
        return "expired" if self.expires <= get_utc_time() else "unverified" if self.is_unverified else "valid"

    @property
    def fingerprint(self) -> str:
        """The token's public identifier, from which neither its secret nor its person follows."""
        return hashlib.sha256(f"revoked token {self.secret_hash}".encode()).hexdigest()


class TokenStore:
    """The database `tokens.db`. The gateway and `fedloom tokens` may use it concurrently.

    With `identity_directory`, it keeps a journal there. If that is not the very file that the database last saw, one
    of them is a copy, and the existing tokens are unverified until `mark_verified`.
    """

    def __init__(self, state_directory: Path, identity_directory: Path | None = None) -> None:
        self._state_directory = state_directory
        self._database = Database(state_directory / "tokens.db", _SCHEMA)
        self._journal = TokenJournal(identity_directory) if identity_directory else None
        self._update_journal()

    def create_token(self, person: str, role: Role, days: float) -> tuple[Token, str]:
        """Create a token that is valid for `days`. Return its record and its secret, which cannot be recovered."""
        if not 0 < days <= MAX_DAYS:
            raise UserError(f"A token lasts more than 0 and at most {MAX_DAYS} days. Choose another --days.")
        secret, created = "fedloom_" + secrets.token_urlsafe(32), get_utc_time()
        expires = (created + timedelta(days)).replace(microsecond=0)
        values = secrets.token_hex(4), _hash_secret(secret), person, role, created.isoformat(), expires.isoformat()
        (row,) = self._database.execute_statement(
            "INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?, NULL) RETURNING *", *values
        )
        return Token(**row), secret

    def find_token(self, secret: str) -> Token | None:
        """Return the token that has `secret`, in whatever state, or None."""
        tokens = self._select_current_tokens("WHERE hash = ?", _hash_secret(secret))
        return tokens[0] if tokens else None

    def list_tokens(self) -> list[Token]:
        """Return all tokens in order of creation."""
        return self._select_current_tokens("ORDER BY rowid")

    def revoke_tokens(self, id_or_person: str) -> list[Token]:
        """Revoke the token with this id, or every token of this person, and return their records."""
        rows = self._database.execute_statement(
            "UPDATE tokens SET revoked = coalesce(revoked, ?) WHERE ? IN (id, person) RETURNING *",
            get_utc_time().isoformat(),
            id_or_person,
        )
        if not rows:
            raise UserError(f"No token has the id or person {id_or_person!r}. `fedloom tokens list` shows them.")
        self._update_journal()
        return [Token(**row) for row in rows]

    def list_revoked_fingerprints(self) -> set[str]:
        """Return the fingerprints of the revoked tokens, including those that only the journal has."""
        return {token.fingerprint for token in self._select_tokens("WHERE revoked NOT NULL")} | self._read_journal()

    def restore_revocations(self, fingerprints: Set[str]) -> None:
        """Revoke the tokens with `fingerprints` again where the database has lost that, and log each one."""
        for token in self._select_tokens("WHERE revoked IS NULL"):
            if token.fingerprint in fingerprints and self._database.execute_statement(
                "UPDATE tokens SET revoked = ? WHERE id = ? AND revoked IS NULL RETURNING id",
                get_utc_time().isoformat(),
                token.id,
            ):
                self._database.execute_statement("INSERT OR IGNORE INTO restored_tokens VALUES (?)", token.id)
                self._update_journal()
                logger.warning("%s", notice := _format_restore_notice([token]))
                ActionLog(self._state_directory).record_event("revoke restored token", token.person, notice)

    def mark_verified(self, token_ids: Sequence[str]) -> None:
        """Record that the ledger has no revocation of `token_ids` that the database lacks."""
        if token_ids:
            statement = "DELETE FROM unverified_tokens WHERE id IN (SELECT value FROM json_each(?))"
            self._database.execute_statement(statement, json.dumps(token_ids))

    def get_restore_notice(self) -> str:
        """Return a message for the admins if a lost revocation was detected in the last week, and otherwise ""."""
        earliest = get_utc_time() - _RESTORE_NOTICE_PERIOD
        tokens = [each for each in self.list_tokens() if each.was_restored and each.revoked and each.revoked > earliest]
        return _format_restore_notice(tokens) if tokens else ""

    def _select_tokens(self, clause: str, *parameters: object) -> list[Token]:
        return [Token(**row) for row in self._database.execute_statement(f"{_SELECT_TOKENS} {clause}", *parameters)]

    def _select_current_tokens(self, clause: str, *parameters: object) -> list[Token]:
        """Select tokens after applying the journal, because the database can also be restored while it is open."""
        fingerprints, tokens = self._read_journal(), self._select_tokens(clause, *parameters)
        if any(not token.revoked and token.fingerprint in fingerprints for token in tokens):
            self.restore_revocations(fingerprints)
            return self._select_tokens(clause, *parameters)
        return tokens

    def _read_journal(self) -> set[str]:
        return self._journal.read_fingerprints() if self._journal else set()

    def _update_journal(self) -> None:
        """Detect a restore, then append the revocations that the journal lacks and store its new version."""
        if not self._journal:
            return
        with lock_directory(self._state_directory):
            if not self._database.execute_statement(
                "SELECT 1 FROM journal WHERE version = ?", self._journal.read_version()
            ):
                self._database.execute_statement("INSERT OR IGNORE INTO unverified_tokens SELECT id FROM tokens")
            self._journal.append_fingerprints(self.list_revoked_fingerprints() - self._read_journal())
            self._database.execute_statement("REPLACE INTO journal VALUES (0, ?)", self._journal.read_version())


def _format_restore_notice(tokens: Sequence[Token]) -> str:
    names = ", ".join(f"{token.id} of {token.person}" for token in tokens)
    return (
        f"The token database was restored from a backup that predates a revocation. Revoked again: {names}. "
        "Tokens that were created after the backup are lost."
    )


def validate_person_name(text: str) -> str:
    """Return `text` stripped of whitespace. Raise `UserError` unless 1 to 100 printable characters remain."""
    if not (person := text.strip()) or len(person) > 100 or not person.isprintable():
        raise UserError("A token names a person in 1 to 100 printable characters. Give their name or address.")
    return person


def _hash_secret(secret: str) -> str:
    """Return the SHA-256 of `secret`. A secret has 256 random bits, so a slow hash would add no security."""
    return hashlib.sha256(secret.encode()).hexdigest()
