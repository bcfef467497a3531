"""`fedloom demo`: runs the bundled demo job, on Fabric if it is installed."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command("demo")
def run_demo(
    output_directory: Annotated[
        Path | None, typer.Option("--out", metavar="OUT", help="The output directory. By default a new one under out/.")
    ] = None,
) -> None:
    """Train with ten nodes in three organisations, while the defence rejects two nodes' backdoored updates."""
    import fedloom
    from fedloom import network
    from fedloom.audit import read_roots, report_page, verify
    from fedloom.common.files import get_bundled_directory, write_atomically
    from fedloom_cli.audit_output import check_audit_status
    from fedloom_cli.display import show_progress

    job = fedloom.load_job(get_bundled_directory("jobs") / "demo.toml")
    default_directories = (Path("out", f"demo-{number}") for number in itertools.count(1))
    output_directory = output_directory or next(path for path in default_directories if not path.exists())
    with show_progress(job, output_directory) as display:
        if network.is_fabric_installed():
            display.on_message("Starting Hyperledger Fabric: three organisations, six peers, five Raft orderers.")
            with network.running(output_directory / "network", embedded=False) as fabric_network:
                result = fedloom.run(job, output_directory, network=fabric_network.directory, progress=display)
        else:
            display.on_message("Fabric is not installed (`fedloom network install`), so this uses the embedded ledger.")
            result = fedloom.run(job, output_directory, progress=display)
        assert job.attack
        attackers = set(map(str, job.attack.clients))
        attacked_rounds = result.rounds[job.attack.start_round - 1 :]
        rejected_count = sum(len(attackers & record.rejected.keys()) for record in attacked_rounds)
        poisoned_count = len(attackers) * len(attacked_rounds)
        display.on_message(
            f"{rejected_count} of the attackers' {poisoned_count} poisoned updates were caught and rejected."
        )
        display.print_summary(result)
        audit = verify(output_directory / "audit", roots=read_roots([output_directory / "network"]))
        write_atomically(report_file := output_directory / "audit-report.html", report_page(audit))
        for line in (f"Audit   {report_file}", audit.summary, *(f"Missing: {item}" for item in audit.missing)):
            display.on_message(line)
    check_audit_status(audit.model_dump(mode="json"))
