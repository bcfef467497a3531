"""`fedloom jobs`: manages an organisation's jobs through its gateway's REST API."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedloom.common.errors import JobError, UserError
from fedloom_cli.audit_output import RequireVerifiedOption, check_audit_status, print_audit
from fedloom_cli.parameters import JobFileArgument, OverridesOption
from fedloom_cli.printing import describe_job_state, escape_unprintable, print_job, print_json, print_table

if TYPE_CHECKING:
    from fedloom_cli.gateway_client import GatewayClient

app = typer.Typer(no_args_is_help=True)

_POLL_INTERVAL_SECONDS = 0.5
_STATUS_DELAY_SECONDS = 10
"""Every round waits for some member, so `wait` prints a running job's status only once it has lasted this long."""

JobNameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The job's name.", show_default=False)]
ReasonOption = Annotated[str, typer.Option(help="The reason, which every organisation can read.", show_default=False)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the API's response.")]


@dataclass(frozen=True)
class GatewayOptions:
    """The options of `fedloom jobs`, which apply to every subcommand."""

    url: str
    token: str
    ca_file: Path | None


@app.callback()
def store_gateway_options(
    context: typer.Context,
    gateway: Annotated[str, typer.Option(envvar="FEDLOOM_GATEWAY", metavar="URL", show_default=False)] = "",
    token: Annotated[str, typer.Option(envvar="FEDLOOM_TOKEN", show_default=False)] = "",
    ca_file: Annotated[
        Path | None,
        typer.Option("--ca", envvar="FEDLOOM_CA", help="The CA certificate for the gateway's TLS certificate."),
    ] = None,
) -> None:
    """Propose, approve and follow jobs through your organisation's gateway."""
    context.obj = GatewayOptions(gateway, token, ca_file)


@app.command("propose")
def propose_job(
    context: typer.Context,
    job_file: JobFileArgument,
    name: Annotated[str, typer.Option(help="The job's name on the ledger.", show_default=False)],
    invitations: Annotated[
        list[str],
        typer.Option("--invite", metavar="ORG=NODES", help="Repeat it for each organisation, including yours."),
    ],
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Propose a job. Your organisation must still approve it."""
    from fedloom.job.loader import load_job, parse_changes

    node_counts = {}
    for invitation in invitations:
        if not (match := re.fullmatch(r"\s*([^=\s]+)\s*=\s*([0-9]{1,9})\s*", invitation)) or match[1] in node_counts:
            raise UserError(f"Cannot parse --invite {invitation!r}. Name each organisation once, as in Org1=2.")
        node_counts[match[1]] = int(match[2])
    _build_job_path(name)  # Validates the name.
    ledger_overrides = {
        "data.clients": max(1, sum(node_counts.values())),
        "data.path": None,
        "data.files": None,
        "attack": None,
    }
    job, client = load_job(job_file, parse_changes(overrides or ()) | ledger_overrides), _create_client(context)
    checkpoint = client.upload_checkpoint(Path(job.model.start).expanduser()) if job.model.start else None
    body = {
        "name": name,
        "nodes": node_counts,
        "settings": job.model_dump(mode="json", exclude_unset=True, exclude_none=True),
        "checkpoint": checkpoint,
    }
    print_job(client.send_request("POST", "jobs", json=body), as_json, in_full=True)


@app.command("list")
def list_jobs(context: typer.Context, as_json: JsonOption = False) -> None:
    """List the jobs, starting with those that await your response."""
    jobs = _create_client(context).list_items("jobs")
    if as_json:
        return print_json(jobs)
    rows = [
        (
            job["name"],
            describe_job_state(job),
            f"{job['final_rounds']}/{job['rounds']}",
            job["proposer"],
            job["purpose"],
        )
        for job in jobs
    ]
    print_table(("Name", "State", "Rounds", "Proposer", "Purpose"), rows)


@app.command("show")
def show_job(context: typer.Context, name: JobNameArgument, as_json: JsonOption = False) -> None:
    """Show a job's warnings, settings and columns, and its status."""
    print_job(_create_client(context).send_request("GET", _build_job_path(name)), as_json, in_full=True)


@app.command("approve")
def approve_job(
    context: typer.Context,
    name: JobNameArgument,
    node_names: Annotated[
        list[str] | None, typer.Option("--node", help="A participating node, by its certificate's name.")
    ] = None,
    no_nodes: Annotated[bool, typer.Option("--no-nodes", help="Only validate updates and attest.")] = False,
    digest: Annotated[
        str | None,
        typer.Option(metavar="SHA256", help="Approve only the proposal that `show` printed with this digest."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Participate in a job. The response is final, so read `fedloom jobs show` first."""
    if bool(node_names) == no_nodes:
        raise UserError("Name each participating node with --node, or else pass --no-nodes.")
    body = {"nodes": node_names or [], "digest": digest}
    print_job(_create_client(context).send_request("POST", _build_job_path(name, "approve"), json=body), as_json)


@app.command("decline")
def decline_job(
    context: typer.Context, name: JobNameArgument, reason: ReasonOption, as_json: JsonOption = False
) -> None:
    """Decline to participate in a job."""
    print_job(
        _create_client(context).send_request("POST", _build_job_path(name, "decline"), json={"reason": reason}), as_json
    )


@app.command("start")
def vote_to_start(context: typer.Context, name: JobNameArgument, as_json: JsonOption = False) -> None:
    """Vote to start a job without the organisations that have not approved it.

    A job that starts with a bare quorum has no independent majority, and its audit is never verified.
    """
    print_job(_create_client(context).send_request("POST", _build_job_path(name, "start")), as_json)


@app.command("cancel")
def vote_to_cancel(
    context: typer.Context, name: JobNameArgument, reason: ReasonOption, as_json: JsonOption = False
) -> None:
    """Vote to cancel a job."""
    print_job(
        _create_client(context).send_request("POST", _build_job_path(name, "cancel"), json={"reason": reason}), as_json
    )


@app.command("leave")
def leave_job(context: typer.Context, name: JobNameArgument, reason: ReasonOption, as_json: JsonOption = False) -> None:
    """Leave a running job permanently."""
    print_job(
        _create_client(context).send_request("POST", _build_job_path(name, "leave"), json={"reason": reason}), as_json
    )


@app.command("wait")
def wait_for_job(context: typer.Context, name: JobNameArgument) -> None:
    """Follow a job until it ends. The exit code is 1 if it was cancelled or abandoned."""
    from fedloom.common.retry import poll_until

    client, path = _create_client(context), _build_job_path(name)
    final_round_count, status, print_time = 0, "", math.inf

    def poll_job() -> Any:
        nonlocal final_round_count, status, print_time
        job = client.send_request("GET", path)
        if job["ending"]:
            return job
        if job["final_rounds"] != final_round_count:
            final_round_count = job["final_rounds"]
            print(f"Round {final_round_count} of {job['rounds']} is final.", flush=True)
        if job["waiting"] != status:
            status = job["waiting"]
            print_time = time.monotonic() + (_STATUS_DELAY_SECONDS if job["phase"] == "running" else 0)
        if time.monotonic() >= print_time:
            print(escape_unprintable(status), flush=True)
            print_time = math.inf
        return None

    job = poll_until(poll_job, interval_seconds=_POLL_INTERVAL_SECONDS)
    if job["ending"] not in ("rounds", "target"):
        raise JobError(f"The job was {job['ending']} after {job['final_rounds']} rounds.")
    print(f"The job finished after {job['final_rounds']} rounds.")


@app.command("rounds")
def list_rounds(context: typer.Context, name: JobNameArgument, as_json: JsonOption = False) -> None:
    """List the final rounds: metrics, attesting organisations, and rejected clients with the reasons."""
    records = _create_client(context).list_items(_build_job_path(name, "rounds"))
    if as_json:
        return print_json(records)
    metric_names = list(dict.fromkeys(metric for record in records for metric in record["metrics"]))
    rows = [
        (
            record["round"],
            *(_format_metric(record, metric) for metric in metric_names),
            " ".join(record["attested"] + [f"({organisation} dissents)" for organisation in record["dissenters"]]),
            "; ".join(_format_rejection(record, rejection) for rejection in record["rejected"]),
        )
        for record in records
    ]
    print_table(("Round", *metric_names, "Attested", "Rejected"), rows)
    for note in dict.fromkeys(note for record in records for note in record["metric_notes"]):
        print(escape_unprintable(note))


def _format_metric(record: Mapping[str, Any], name: str) -> str:
    marks = [mark for mark in ("adjusted", "unconfirmed") if name in record[f"{mark}_metrics"]]
    return " ".join([f"{record['metrics'][name]:.4f}", *marks]) if name in record["metrics"] else ""


def _format_rejection(record: Mapping[str, Any], rejection: Mapping[str, Any]) -> str:
    refusers = record["one_sided_exclusions"].get(str(rejection["seat"]))
    suffix = f" (one-sided: refused only by {', '.join(refusers)})" if refusers else ""
    return f"client {rejection['seat']}: {rejection['reason']}{suffix}"


@app.command("nodes")
def list_nodes(context: typer.Context, name: JobNameArgument, as_json: JsonOption = False) -> None:
    """Show the health of a job's nodes."""
    nodes = _create_client(context).list_items(_build_job_path(name, "nodes"))
    if as_json:
        return print_json(nodes)
    columns = ("seat", "organisation", "name", "state", "accepted", "rejected", "missed", "note")
    print_table(["Client", *map(str.title, columns[1:])], ([node[column] for column in columns] for node in nodes))


@app.command("pool")
def show_pool(context: typer.Context, name: JobNameArgument, as_json: JsonOption = False) -> None:
    """Show each client's contribution to a job's sample pool."""
    pool = _create_client(context).send_request("GET", _build_job_path(name, "pool"))
    if as_json:
        return print_json(pool)
    rows = [
        (entry["seat"], entry["samples"], entry["seat"] in pool["accepted"], entry["refusal"])
        for entry in pool["shares"]
    ]
    print_table(("Client", "Samples", "Accepted", "Refusal"), rows)


@app.command("download")
def download_model(
    context: typer.Context,
    name: JobNameArgument,
    output_file: Annotated[Path, typer.Option("--out", metavar="FILE", show_default=False)],
    round_number: Annotated[
        int | None, typer.Option("--round", min=1, help="The round. By default the latest final one.")
    ] = None,
    attested: Annotated[
        bool, typer.Option("--attested", help="Download the exact file whose digest is on the ledger.")
    ] = False,
) -> None:
    """Download a job's model, with its preprocessing, for `fedloom predict`."""
    _create_client(context).download_file(
        _build_job_path(name, "model"), output_file, round=round_number, form="attested" if attested else None
    )
    print(f"Wrote {output_file}")


@app.command("audit")
def audit_job(
    context: typer.Context,
    name: JobNameArgument,
    report_file: Annotated[
        Path | None, typer.Option("--report", metavar="FILE", help="Save the report, which may be shared.")
    ] = None,
    bundle_file: Annotated[
        Path | None, typer.Option("--bundle", metavar="ZIP", help="Save the bundle, with raw updates.")
    ] = None,
    as_json: JsonOption = False,
    require_verified: RequireVerifiedOption = False,
) -> None:
    """Export and audit a job on the gateway."""
    from fedloom.common.retry import poll_until

    client, path = _create_client(context), _build_job_path(name, "audit")
    client.send_request("POST", path)

    def get_finished_audit() -> Any:
        response = client.send_request("GET", path)
        return None if response["state"] == "running" else response

    status = poll_until(get_finished_audit, interval_seconds=_POLL_INTERVAL_SECONDS)
    if not (audit := status["audit"]):
        raise JobError(f"The audit could not be run. {escape_unprintable(status['error'])}")
    for resource, output_file in (("report", report_file), ("bundle", bundle_file)):
        if output_file:
            client.download_file(f"{path}/{resource}", output_file)
    if as_json:
        print_json(status)
    else:
        print_audit(audit)
    check_audit_status(audit, require_verified)


@app.command("log")
def export_log(
    context: typer.Context, output_file: Annotated[Path, typer.Option("--out", metavar="CSV", show_default=False)]
) -> None:
    """Export the gateway's action log: who did what, and when."""
    _create_client(context).download_file("log.csv", output_file)
    print(f"Wrote {output_file}")


def _create_client(context: typer.Context) -> "GatewayClient":
    from fedloom_cli.gateway_client import GatewayClient

    return GatewayClient(context.obj.url, context.obj.token, context.obj.ca_file)


def _build_job_path(name: str, *parts: str) -> str:
    if not re.fullmatch(r"(?!\.+$)[A-Za-z0-9_.-]{1,64}", name):
        raise UserError(f"{name!r} cannot name a job. Use up to 64 letters, digits, '_', '.' and '-'.")
    return "/".join(("jobs", name, *parts))
