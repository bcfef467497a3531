"""Routes that run a job's audit and download its report and bundle."""

from fastapi import APIRouter
from fastapi.responses import FileResponse, HTMLResponse

from fedloom.audit import report_page
from fedloom_gateway.audits import AuditState
from fedloom_gateway.auth import AdminUser, ViewerUser
from fedloom_gateway.context import CurrentGateway, RequestedJob
from fedloom_gateway.errors import ConflictError

router = APIRouter(tags=["Audits"])


@router.post("/jobs/{job}/audit", status_code=202)
def start_audit(admin: AdminUser, gateway: CurrentGateway, job: RequestedJob) -> AuditState:
    """Export the job from our own peer and store, and verify it. Poll the audit until it is no longer running."""
    job_name = job.contract.job_name
    if not job.refresh_snapshot().is_member:
        raise ConflictError(f"Job {job_name} has not started with {gateway.organisation}, so we hold nothing to audit.")
    gateway.audits.start_audit(job.contract, admin.record_action("audit", job_name))
    return AuditState(state="running")


@router.get("/jobs/{job}/audit")
def show_audit(gateway: CurrentGateway, job: RequestedJob) -> AuditState:
    """Get the latest audit: whether it is verified, incomplete or failed, what it lacks, and what it proved."""
    return gateway.audits.get_state(job.contract.job_name)


@router.get("/jobs/{job}/audit/report", response_class=HTMLResponse)
def download_report(user: ViewerUser, gateway: CurrentGateway, job: RequestedJob) -> HTMLResponse:
    """Download the report for a compliance officer. It contains no update, and may be shared."""
    job_name = job.contract.job_name
    with user.record_action("download report", job_name):
        headers = {"content-disposition": f'attachment; filename="{job_name}-audit.html"'}
        return HTMLResponse(report_page(gateway.audits.get_audit(job_name)), headers=headers)


@router.get(
    "/jobs/{job}/audit/bundle", response_class=FileResponse, responses={200: {"content": {"application/zip": {}}}}
)
def download_bundle(admin: AdminUser, gateway: CurrentGateway, job: RequestedJob) -> FileResponse:
    """Download the bundle for `fedloom audit`, zipped. It contains the members' raw updates."""
    job_name = job.contract.job_name
    with admin.record_action("download bundle", job_name):
        return FileResponse(gateway.audits.get_bundle_path(job_name), filename=f"{job_name}-bundle.zip")
