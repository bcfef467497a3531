"""The gateway's HTTP server and its listening socket."""

import logging
import os
import socket
from pathlib import Path

import uvicorn

from fedloom.common.addresses import split_address
from fedloom.common.errors import UserError
from fedloom_gateway.app import create_app
from fedloom_gateway.config import GatewayConfig
from fedloom_gateway.context import Gateway, open_gateway


def run_gateway(config_path: Path) -> None:
    """Serve the gateway that `config_path` configures, until the process is signalled."""
    config = GatewayConfig.from_file(config_path)
    # Bind first, so that a second gateway with the same configuration exits before it resets the cache.
    listener = _open_listener(config)
    with open_gateway(config) as gateway:
        server = create_server(gateway)
        logging.getLogger("fedloom").info("Serving %s://%s", "https" if config.tls else "http", config.listen)
        server.run([listener])


def create_server(gateway: Gateway) -> uvicorn.Server:
    """Build the Uvicorn server for `gateway`. Raise `UserError` if its TLS files cannot be loaded."""
    tls = gateway.config.tls
    server_config = uvicorn.Config(
        create_app(gateway),
        ssl_certfile=tls.certificate if tls else None,
        ssl_keyfile=tls.key if tls else None,
        log_level="warning",
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=1,  # An event stream never ends by itself.
    )
    try:
        server_config.load()
    except OSError as error:
        raise UserError(f"Cannot use the files under [tls]: {error}. Name a PEM certificate and its key.") from error
    return uvicorn.Server(server_config)


def _open_listener(config: GatewayConfig) -> socket.socket:
    """Return the socket in `FEDLOOM_LISTEN_FD`, or bind `config.listen`.

    A supervisor passes its own socket, so that connections are accepted while this process starts.
    """
    if inherited_fd := os.environ.get("FEDLOOM_LISTEN_FD"):
        listener = socket.socket(fileno=int(inherited_fd))
    else:
        host, port = split_address(config.listen)
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise UserError(
                f"The gateway cannot listen on {config.listen}: {error.strerror}. Free that port, or choose another."
            ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise a response body waits 40 ms for an ACK.
    return listener
