"""The HTTP client for a gateway's REST API."""

import hashlib
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from fedloom.common.addresses import is_loopback
from fedloom.common.errors import JobError, UserError
from fedloom.common.files import open_atomic_writer
from fedloom_cli.printing import escape_unprintable

_PAGE_SIZE = 100


class GatewayClient:
    """Calls the REST API at `url` with a bearer token. Plain HTTP is allowed only on loopback.

    A 4xx response raises `UserError`. Any other failure raises `JobError`.
    """

    def __init__(self, url: str, token: str, ca_file: Path | None) -> None:
        if not url:
            raise UserError("Set FEDLOOM_GATEWAY to your gateway's address, which `fedloom network status` shows.")
        if not re.fullmatch(r"[\w-]+", token := token.strip(), re.ASCII):
            raise UserError("Set FEDLOOM_TOKEN to the token that `fedloom tokens create` printed.")
        try:
            address, ssl_context = httpx.URL(url.strip()), ssl.create_default_context(cafile=ca_file)
        except (httpx.InvalidURL, OSError) as error:
            raise UserError(f"Cannot use the gateway's address or --ca: {error}. Check them.") from error
        is_local = is_loopback(address.host)
        if not address.host or address.scheme not in (("http", "https") if is_local else ("https",)):
            raise UserError(f"{url} would expose the token. Use https://HOST:PORT, or http://127.0.0.1:PORT.")
        self._url = url
        self._http = httpx.Client(
            base_url=address.join("api/"),
            headers={"authorization": f"Bearer {token}"},
            verify=ssl_context,
            trust_env=not is_local,
            timeout=httpx.Timeout(600, connect=10),
        )

    def send_request(self, method: str, path: str, **request_options: Any) -> Any:
        """Send a request to `path` under `/api/`, and return the parsed JSON body, or None if it is empty."""
        with self._stream_response(method, path, **request_options) as response:
            return response.json() if response.read() else None

    def list_items(self, path: str) -> list[Any]:
        """Return the items of all pages of the collection at `path`."""
        items: list[Any] = []
        while page := self.send_request("GET", path, params={"offset": len(items), "limit": _PAGE_SIZE})["items"]:
            items += page
        return items

    def download_file(self, path: str, output_file: Path, **parameters: Any) -> None:
        """Download `path` atomically to `output_file`, verifying any `x-sha256` header. None parameters are omitted."""
        hasher, query = hashlib.sha256(), {key: value for key, value in parameters.items() if value is not None}
        with (
            self._stream_response("GET", path, params=query) as response,
            open_atomic_writer(output_file) as file,
        ):
            for chunk in response.iter_bytes():
                hasher.update(chunk)
                file.write(chunk)
            if response.headers.get("x-sha256", hasher.hexdigest()) != hasher.hexdigest():
                raise JobError("The file was corrupted in transit. Download it again.")

    def upload_checkpoint(self, path: Path) -> str:
        """Upload the file `path` as an initial model, and return its SHA-256."""
        try:
            with path.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
                file.seek(0)
                self.send_request("PUT", f"checkpoints/{sha256}", content=file)
        except OSError as error:
            raise UserError(f"model.start: cannot read {path}: {error.strerror}. Check the path.") from error
        return sha256

    @contextmanager
    def _stream_response(self, method: str, path: str, **request_options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **request_options) as response:
                if not response.is_success:
                    response.read()
                    is_api_error = response.headers.get("content-type") == "application/json"
                    text = (
                        response.json().get("detail")
                        if is_api_error
                        else f"{self._url} returned {response.reason_phrase}."
                    )
                    raise (UserError if response.is_client_error else JobError)(escape_unprintable(text))
                yield response
        except httpx.HTTPError as error:
            raise JobError(
                f"The gateway at {self._url} did not answer ({error}). Check that it runs, and FEDLOOM_GATEWAY."
            ) from error
