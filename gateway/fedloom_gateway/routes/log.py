"""Routes that list and export the action log."""

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from fedloom_gateway.action_log import LogEntry
from fedloom_gateway.auth import REQUIRE_ADMIN, AdminUser
from fedloom_gateway.context import CurrentGateway
from fedloom_gateway.schemas import Page, PaginationQuery

router = APIRouter(tags=["Log"], dependencies=[REQUIRE_ADMIN])


@router.get("/log")
def list_log(gateway: CurrentGateway, pagination: PaginationQuery) -> Page[LogEntry]:
    """List the logged actions, newest first."""
    entries = gateway.action_log.list_entries(pagination.offset, pagination.limit)
    return Page(items=entries, total=gateway.action_log.count_entries())


@router.get("/log.csv", response_class=StreamingResponse, responses={200: {"content": {"text/csv": {}}}})
def export_log(admin: AdminUser, gateway: CurrentGateway) -> StreamingResponse:
    """Download the whole log as CSV, oldest entry first."""
    with admin.record_action("download log", gateway.organisation):
        headers = {"content-disposition": 'attachment; filename="log.csv"'}
        return StreamingResponse(gateway.action_log.stream_csv(), media_type="text/csv", headers=headers)
