"""A real EVM, py-evm, served over JSON-RPC on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from web3 import EthereumTesterProvider, Web3


class LocalEvm:
    """An in-memory EVM chain that records the JSON-RPC requests it receives."""

    def __init__(self):
        self.web3 = Web3(EthereumTesterProvider())
        self.requests = []

    def create_funded_account(self, directory):
        """Create an account with 1 ether, and return its address and the path of its key file in `directory`."""
        account = self.web3.eth.account.create()
        self.web3.eth.send_transaction({"from": self.web3.eth.accounts[0], "to": account.address, "value": 10**18})
        (key_path := directory / f"{account.address}.key").write_text(account.key.to_0x_hex() + "\n")
        return account.address, key_path

    @contextmanager
    def serve_rpc(self, port=0):
        """Serve JSON-RPC on `port`, by default a free one, and yield a URL with a secret in its path."""
        evm = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                body = json.dumps({"jsonrpc": "2.0", "id": request["id"]} | evm._handle_request(request)).encode()
                self.send_response(200)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        with HTTPServer(("127.0.0.1", port), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/a-secret-token"
            finally:
                server.shutdown()

    def _handle_request(self, request):
        self.requests.append(request)
        try:
            return {"result": _to_json(self.web3.manager.request_blocking(request["method"], request["params"]))}
        except Exception as error:
            return {"error": {"code": -32000, "message": str(error)}}


def _to_json(value):
    if isinstance(value, bytes):
        return "0x" + bytes(value).hex()
    if isinstance(value, int) and not isinstance(value, bool):
        return hex(value)
    if hasattr(value, "items"):
        return {key: _to_json(item) for key, item in value.items()}
    return [_to_json(item) for item in value] if isinstance(value, list | tuple) else value
