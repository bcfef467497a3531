"""The gateway's shared resources, and the FastAPI dependencies that give them to routes."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Path, Request

from fedloom.common.errors import UserError
from fedloom.ledger.channel_config import read_organisations
from fedloom.ledger.client import Client, Watermark
from fedloom.ledger.profile import MAIN_CHANNEL, Profile
from fedloom.ledger.store.client import StoreClient
from fedloom_gateway.action_log import ActionLog
from fedloom_gateway.audits import AuditRunner
from fedloom_gateway.cache import RoundCache
from fedloom_gateway.config import GatewayConfig
from fedloom_gateway.mirror import LedgerMirror, MirroredJob
from fedloom_gateway.schemas import NAME_PATTERN
from fedloom_gateway.token_sync import TokenSynchroniser
from fedloom_gateway.tokens import TokenStore


@dataclass(frozen=True)
class Gateway:
    """The connections and state of one running gateway.

    All ledger calls use `client`, so every query sees the commits and events that this gateway has seen.
    """

    config: GatewayConfig
    organisation: str
    client: Client
    store: StoreClient
    mirror: LedgerMirror
    tokens: TokenStore
    token_synchroniser: TokenSynchroniser
    action_log: ActionLog
    audits: AuditRunner

    def list_organisations(self) -> list[str]:
        """Return the sorted names of the network's organisations."""
        return sorted(read_organisations(self.client.get_channel_config(MAIN_CHANNEL)))


@contextmanager
def open_gateway(config: GatewayConfig, watermark: Watermark | None = None) -> Iterator[Gateway]:
    """Open a gateway's connections and databases, and mirror the ledger until the context exits.

    Clients in one process that share a `watermark` read each other's commits.
    """
    profile = Profile.load(config.identity)
    if profile.connection.role != "admin":
        raise UserError(f"{config.identity} has the role {profile.connection.role}. Name an admin's identity.")
    organisation, state_directory = profile.connection.organisation, config.state_directory
    tokens, action_log = TokenStore(state_directory, config.identity), ActionLog(state_directory)
    with (
        Client(profile, watermark) as client,
        closing(StoreClient(profile, organisation, config.store)) as store,
        LedgerMirror(client, store, RoundCache(state_directory, store)) as mirror,
        TokenSynchroniser(tokens, client) as token_synchroniser,
    ):
        audits = AuditRunner(config, store, mirror)
        yield Gateway(config, organisation, client, store, mirror, tokens, token_synchroniser, action_log, audits)


async def _get_gateway(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


CurrentGateway = Annotated[Gateway, Depends(_get_gateway)]


def _get_job(gateway: CurrentGateway, job_name: Annotated[str, Path(alias="job", pattern=NAME_PATTERN)]) -> MirroredJob:
    return gateway.mirror.get_job(job_name)


RequestedJob = Annotated[MirroredJob, Depends(_get_job)]
