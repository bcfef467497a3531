"""`fedloom audit`, `fedloom export` and `fedloom anchor`: audit bundles, and anchors of the ledger on an EVM chain."""

from pathlib import Path
from typing import Annotated

import typer

from fedloom.common.errors import JobError, UserError
from fedloom_cli.audit_output import RequireVerifiedOption, check_audit_status, print_audit

app = typer.Typer()

_RPC_OPTION = typer.Option("--rpc", metavar="URL", envvar="FEDLOOM_RPC", help="An EVM chain's JSON-RPC endpoint.")


@app.command("audit")
def audit_bundle(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="OUT/audit, or a directory that `export` wrote.")],
    roots: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Root certificates to trust: PEM files, a directory of them, or NET."),
    ] = None,
    head: Annotated[str, typer.Option(metavar="HASH", help="The hash of a block that the chain must contain.")] = "",
    account: Annotated[str, typer.Option("--anchor", metavar="ACCOUNT", help="Check this account's anchors.")] = "",
    rpc_url: Annotated[str, _RPC_OPTION] = "",
    report_file: Annotated[
        Path | None,
        typer.Option("--report", metavar="FILE", help="The report to write. By default BUNDLE-report.html."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    require_verified: RequireVerifiedOption = False,
) -> None:
    """Check offline that a job's model is what the rules produce, and write a report that can be shared."""
    from fedloom.audit import Anchors, read_roots, report_page, verify
    from fedloom.common.files import write_atomically

    anchors = None
    if account:
        from fedloom.ledger.anchor import EvmClient

        if not rpc_url:
            raise UserError("--anchor needs the chain that the anchors are on. Add --rpc URL.")
        evm = EvmClient(rpc_url)
        anchors = Anchors(evm.describe_account(account), evm.list_anchors(account))
    result = verify(bundle, roots=read_roots(roots or ()), head=head, anchors=anchors)
    audit_json = result.model_dump(mode="json")
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        print_audit(audit_json)
    report_file = report_file or Path(f"{bundle.resolve()}-report.html")
    try:
        write_atomically(report_file, report_page(result))
    except OSError as error:
        if result.passed:
            raise UserError(
                f"Cannot write {report_file}: {error.strerror}. Pass another file with --report."
            ) from error
    else:
        typer.echo(f"Report: {report_file}", err=as_json)
    check_audit_status(audit_json, require_verified)


@app.command("export")
def export_bundle(
    job_name: Annotated[str, typer.Argument(metavar="JOB", help="The job's name on the ledger.")],
    identity: Annotated[Path, typer.Option(metavar="DIRECTORY", help="Your organisation's admin identity.")],
    store: Annotated[str, typer.Option(metavar="DIRECTORY|HOST:PORT", help="Your organisation's store.")],
    output_directory: Annotated[Path, typer.Option("--out", metavar="BUNDLE", help="The output directory.")],
) -> None:
    """Write a job's audit bundle from your own peer and store. It holds members' raw updates."""
    from contextlib import ExitStack, closing

    from fedloom import audit
    from fedloom.ledger.client import Client
    from fedloom.ledger.contract import Contract
    from fedloom.ledger.errors import Refused
    from fedloom.ledger.profile import Profile
    from fedloom.ledger.store.blob_store import BlobStore
    from fedloom.ledger.store.client import StoreClient

    profile = Profile.load(identity)
    with ExitStack() as stack:
        contract = Contract(stack.enter_context(Client(profile)), job_name)
        source: BlobStore | StoreClient = BlobStore(Path(store))
        if not Path(store).is_dir():
            if not store.rpartition(":")[2].isdecimal():
                raise UserError(
                    f"{store} is neither a directory nor HOST:PORT. Pass the aggregator's `folder` or `listen`."
                )
            source = stack.enter_context(closing(StoreClient(profile, contract.organisation, store)))
        try:
            summary = audit.export(contract, output_directory, [source])
        except Refused as refusal:
            raise UserError(f"The ledger refused the query: {refusal.reason}. Check the job's name.") from refusal
    print(f"Final rounds: {summary.round_count}\nHead: {summary.head}\nBundle: {output_directory}")
    if summary.missing_file_count:
        raise JobError(
            f"The store lacks {summary.missing_file_count:,} of the job's files, so the bundle will fail its audit."
        )


@app.command("anchor")
def anchor_ledger_head(
    identity: Annotated[Path, typer.Option(metavar="DIRECTORY", help="Any identity of your organisation.")],
    rpc_url: Annotated[str, _RPC_OPTION],
    key_file: Annotated[
        Path,
        typer.Option("--key", metavar="FILE", help="The private key of the account that pays for the transaction."),
    ],
) -> None:
    """Write the ledger's head hash, and nothing else, to an EVM chain."""
    from fedloom.ledger import anchor
    from fedloom.ledger.client import Client
    from fedloom.ledger.profile import Profile

    evm, account = anchor.EvmClient(rpc_url), anchor.load_account(key_file)
    with Client(Profile.load(identity)) as client:
        block_number, head = anchor.anchor_head(client, evm, account)
    print(f"Block {block_number}, {head}, is anchored by {evm.describe_account(account.address)}.")
