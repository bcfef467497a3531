"""The mapping from exceptions to HTTP error responses, which all have the body `{"detail": message}`."""

from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from fedloom.common.errors import JobError, UserError
from fedloom.ledger.errors import Refused
from fedloom_gateway.schemas import ResponseModel


class ErrorResponse(ResponseModel):
    """The cause of an error, and how to correct it."""

    detail: str


class ConflictError(UserError):
    """The request is valid, but conflicts with the current state (HTTP 409)."""


class NotFoundError(UserError):
    """The requested resource does not exist (HTTP 404)."""


def build_error_response(status_code: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    """Return a response with `detail` truncated to 2,000 characters and its unpaired surrogates replaced."""
    return JSONResponse({"detail": detail[:2000].encode(errors="replace").decode()}, status_code, headers)


def register_error_handlers(app: FastAPI) -> None:
    """Make `app` return an `ErrorResponse` for every expected exception type."""
    for error_type in (RequestValidationError, UserError, JobError, OSError):
        app.add_exception_handler(error_type, _handle_error)


async def _handle_error(request: Request, error: Exception) -> JSONResponse:
    match error:
        case RequestValidationError():
            messages = [f"{'.'.join(map(str, e['loc'][1:])) or 'The body'}: {e['msg']}." for e in error.errors()[:5]]
            return build_error_response(422, " ".join(messages))
        case Refused():
            status_code = {"invalid": 422, "missing": 404}.get(error.code, 409)
            return build_error_response(status_code, f"The ledger says: {error.reason}.")
        case NotFoundError():
            return build_error_response(404, str(error))
        case ConflictError():
            return build_error_response(409, str(error))
        case UserError():
            return build_error_response(422, str(error))
    return build_error_response(503, str(error))
