"""A TCP relay on loopback, which delays or cuts the connections to one of the test network's servers."""

import socket
import threading
from contextlib import contextmanager, suppress

from fedloom.common.addresses import split_address


class Relay:
    def __init__(self, target_address):
        self._target = split_address(target_address)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._is_connected = [], True
        self._forwarding = threading.Event()
        self._forwarding.set()

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.cut_connections()
        _shut_down(self._listener)
        for connection in (self._listener, *self._sockets):
            connection.close()

    @contextmanager
    def hold_traffic(self):
        """Delay all bytes until the context ends."""
        self._forwarding.clear()
        try:
            yield
        finally:
            self._forwarding.set()

    def cut_connections(self):
        """Close every connection, and every new one until `allow_connections`."""
        self._is_connected = False
        _shut_down(*self._sockets)

    def allow_connections(self):
        self._is_connected = True

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.socket()
                self._sockets += [client, server]
                if not self._is_connected or server.connect_ex(self._target):
                    _shut_down(client)
                    continue
                for pair in ((client, server), (server, client)):
                    threading.Thread(target=self._forward_bytes, args=pair, daemon=True).start()

    def _forward_bytes(self, source, destination):
        with suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._forwarding.wait()
                destination.sendall(data)
        _shut_down(source, destination)


def _shut_down(*sockets):
    for connection in sockets:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
