"""Authentication and authorisation.

Every path under `/api` except the health check needs a valid token, so a new route is protected by default.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated

from fastapi import HTTPException, Request, Security
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer, SecurityScopes
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedloom_gateway.action_log import ActionLog, PendingAction
from fedloom_gateway.context import CurrentGateway
from fedloom_gateway.errors import build_error_response
from fedloom_gateway.token_sync import TokenSynchroniser
from fedloom_gateway.tokens import Token

_PUBLIC_PATH = "/api/health"
_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}
_MESSAGES_BY_TOKEN_STATE = {
    None: "The token is missing or unknown. Ask the gateway's operator for one (`fedloom tokens create`).",
    "expired": "The token has expired. Ask the gateway's operator for a new one.",
    "revoked": "The token was revoked. Ask the gateway's operator for a new one.",
}
_UNVERIFIED_MESSAGE = (
    "The token database may have been restored, and the ledger, which knows the revoked tokens, is not available. "
    "Retry when it is, or ask the gateway's operator for a new token, which works at once."
)

_bearer_scheme = HTTPBearer(scheme_name="token", description="From `fedloom tokens create`. An admin is also a viewer.")


class AuthenticationMiddleware:
    """Rejects a request without a valid token before its body is read, and adds security headers to every response."""

    def __init__(self, app: ASGIApp, tokens: TokenSynchroniser) -> None:
        self._app, self._tokens = app, tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        app = self._app
        if scope["type"] == "http" and scope["path"].startswith("/api/") and scope["path"] != _PUBLIC_PATH:
            scheme, _, secret = Headers(scope=scope).get("authorization", "").partition(" ")
            token = await run_in_threadpool(self._tokens.find_token, secret) if scheme.lower() == "bearer" else None
            if token and token.state == "valid":
                scope["token"] = token
            elif token and token.state == "unverified":
                app = build_error_response(503, _UNVERIFIED_MESSAGE)
            else:
                detail = _MESSAGES_BY_TOKEN_STATE[token.state if token else None]
                app = build_error_response(401, detail, {"www-authenticate": "Bearer"})
        await app(scope, receive, send_with_headers)


@dataclass(frozen=True)
class User:
    """The authenticated sender of a request."""

    token: Token
    secret: str
    action_log: ActionLog

    def record_action(self, action: str, subject: str, detail: str = "") -> AbstractContextManager[PendingAction]:
        """Return `ActionLog.record_action` for this user's name and token id."""
        return self.action_log.record_action(self.token.person, self.token.id, action, subject, detail)


async def _authorise_user(
    request: Request,
    gateway: CurrentGateway,
    required_roles: SecurityScopes,
    credentials: Annotated[HTTPAuthorizationCredentials, Security(_bearer_scheme)],
) -> User:
    token: Token = request.scope["token"]
    if "admin" in required_roles.scopes and token.role != "admin":
        raise HTTPException(403, "This needs an admin's token, and yours is a viewer's.")
    return User(token, credentials.credentials, gateway.action_log)


REQUIRE_VIEWER = Security(_authorise_user, scopes=["viewer"])
REQUIRE_ADMIN = Security(_authorise_user, scopes=["admin"])
ViewerUser = Annotated[User, REQUIRE_VIEWER]
AdminUser = Annotated[User, REQUIRE_ADMIN]
