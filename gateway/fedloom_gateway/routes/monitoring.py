"""Routes about the gateway itself: health, the current user, metrics, server-sent events and the OpenAPI document."""

import asyncio
from collections.abc import AsyncIterable
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from fastapi.sse import EventSourceResponse

from fedloom_gateway.auth import ViewerUser
from fedloom_gateway.context import CurrentGateway
from fedloom_gateway.mirror import GatewayEvent
from fedloom_gateway.schemas import NAME_PATTERN, ResponseModel
from fedloom_gateway.tokens import Role

router = APIRouter(tags=["Gateway"])
public_router = APIRouter(tags=["Gateway"])

_EVENT_POLL_SECONDS = 0.2


class GatewayHealth(ResponseModel):
    """Whether our peers and our store are reachable."""

    ledger: bool
    store: bool


class CurrentUser(ResponseModel):
    """The gateway's organisation, and the person, role and expiry time of the request's token.

    `notice` tells an admin that a restored token database had lost a revocation. Otherwise it is empty.
    """

    organisation: str
    person: str
    role: Role
    expires: datetime
    notice: str


@public_router.get("/health", name="health", responses={503: {"model": GatewayHealth}})
async def get_health(gateway: CurrentGateway, response: Response) -> GatewayHealth:
    """Get whether our peers and our store are reachable. The status is 503 while the peers are not."""
    response.status_code = 200 if gateway.mirror.is_healthy else 503
    return GatewayHealth(ledger=gateway.mirror.is_healthy, store=gateway.mirror.is_store_reachable)


@router.get("/me", name="me")
def get_current_user(user: ViewerUser, gateway: CurrentGateway) -> CurrentUser:
    """Get the person and role of the request's token."""
    token = user.token
    notice = gateway.tokens.get_restore_notice() if token.role == "admin" else ""
    return CurrentUser(
        organisation=gateway.organisation, person=token.person, role=token.role, expires=token.expires, notice=notice
    )


@router.get("/metrics", name="metrics", response_class=PlainTextResponse)
def get_metrics(request: Request) -> PlainTextResponse:
    """Get the metrics in Prometheus's text format."""
    return PlainTextResponse(request.app.state.collector.render_text(), media_type="text/plain; version=0.0.4")


@router.get("/events", name="events", response_class=EventSourceResponse)
async def stream_events(
    user: ViewerUser,
    gateway: CurrentGateway,
    job_name: Annotated[str | None, Query(alias="job", pattern=NAME_PATTERN)] = None,
) -> AsyncIterable[GatewayEvent]:
    """Stream server-sent events, from `Connected` until the token is invalid. Reads already reflect each event."""
    find_token = gateway.token_synchroniser.find_token
    sent_count, _ = gateway.mirror.published_events
    yield GatewayEvent(name="Connected", job_name=job_name or "")
    while (token := await run_in_threadpool(find_token, user.secret)) and token.state == "valid":
        event_count, recent_events = gateway.mirror.published_events
        for event in recent_events[max(0, len(recent_events) - (event_count - sent_count)) :]:
            if job_name in (None, event.job_name):
                yield event
        sent_count = event_count
        await asyncio.sleep(_EVENT_POLL_SECONDS)


@router.get("/openapi.json", name="openapi")
def get_openapi_document(request: Request) -> dict[str, Any]:
    """Get this API's OpenAPI document."""
    document: dict[str, Any] = request.app.openapi()
    return document
