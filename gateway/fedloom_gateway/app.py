"""The FastAPI application: the REST API under `/api`, and the dashboard's static files, with no data, under `/`."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.staticfiles import StaticFiles

from fedloom_gateway.auth import REQUIRE_VIEWER, AuthenticationMiddleware
from fedloom_gateway.context import Gateway
from fedloom_gateway.errors import ErrorResponse, register_error_handlers
from fedloom_gateway.metrics import GatewayCollector, TimingMiddleware
from fedloom_gateway.routes import audits, certificates, jobs, log, monitoring, proposals, results

MAX_BODY_BYTES = 256 << 10


def create_app(gateway: Gateway) -> FastAPI:
    """Build the application that serves `gateway`."""
    app = FastAPI(
        title="Fedloom gateway",
        version=version("fedloom"),
        openapi_url=None,  # `monitoring` serves it behind a token, and the dashboard renders it without a CDN.
        max_body_size=MAX_BODY_BYTES,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.gateway, app.state.collector = gateway, GatewayCollector(gateway.mirror)
    error_responses: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorResponse}, 503: {"model": ErrorResponse}}
    api_router = APIRouter(dependencies=[REQUIRE_VIEWER], responses=error_responses)
    for module in (jobs, proposals, results, audits, certificates, log, monitoring):
        api_router.include_router(module.router)
    app.include_router(api_router, prefix="/api")
    app.include_router(monitoring.public_router, prefix="/api")
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    register_error_handlers(app)
    app.add_middleware(AuthenticationMiddleware, tokens=gateway.token_synchroniser)
    app.add_middleware(TimingMiddleware, collector=app.state.collector)
    return app
