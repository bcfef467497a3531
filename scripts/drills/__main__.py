"""The drills' command line: `python -m scripts.drills`."""

from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from fedloom.network import running
from scripts.drills.faults import FAULTS, log_elections
from scripts.drills.links import start_consortium
from scripts.drills.runner import PlannedFault, can_mount, plan_faults, run_drill


def main(
    output_directory: Annotated[
        Path, typer.Option("--out", resolve_path=True, help="A new directory for the network, logs and audits.")
    ],
    fault_count: Annotated[int, typer.Option("--faults", min=1)] = 200,
    seed: int = 1,
    environment: Annotated[
        str, typer.Option("--on", help="fabric, embedded, or hosts: Fabric across network namespaces.")
    ] = "fabric",
    selected_kinds: Annotated[
        list[str] | None, typer.Option("--only", help=f"A kind of fault: {', '.join(FAULTS)}.")
    ] = None,
    faults_per_job: Annotated[int, typer.Option("--per-job", min=1, help="Faults between audits.")] = 50,
) -> None:
    """Inject seeded faults into running jobs, and stop at the first violated invariant."""
    if not (available_kinds := [kind for kind, fault in FAULTS.items() if environment in fault.environments]):
        raise typer.BadParameter("choose fabric, embedded or hosts", param_hint="--on")
    kinds = selected_kinds or available_kinds
    if unknown_kinds := set(kinds) - set(available_kinds):
        raise typer.BadParameter(f"on {environment} there is no fault {min(unknown_kinds)!r}", param_hint="--only")
    if output_directory.exists():
        raise typer.BadParameter(f"{output_directory} exists", param_hint="--out")
    if "fill disk" in kinds and not can_mount():
        raise typer.BadParameter("mounting a disk to fill needs root; name the other faults", param_hint="--only")
    plan, passed_counts, total_round_count = plan_faults(kinds, fault_count, seed), Counter[str](), 0

    def report_passed(fault: PlannedFault, victim: str, seconds: float) -> None:
        passed_counts[fault.kind] += 1
        description = f"{fault.kind} ({victim}, at {fault.step})"
        print(f"{passed_counts.total():4} {description}: passed in {seconds:.1f} s", flush=True)

    log_elections()
    with ExitStack() as stack:
        network_directory = output_directory / "network"
        links = stack.enter_context(start_consortium(network_directory)) if environment == "hosts" else None
        if links:
            network = links.network
        else:
            network = stack.enter_context(running(network_directory, embedded=environment == "embedded"))
        for start in range(0, fault_count, faults_per_job):
            job_faults, job_directory = plan[start : start + faults_per_job], output_directory / f"job-{start}"
            round_count = run_drill(network, job_faults, job_directory, report_passed, links)
            total_round_count += round_count
            print(f"No check failed in the audit of this job's {round_count} rounds.", flush=True)
    rows = [f"| {kind} | {passed_counts[kind]} |" for kind in available_kinds if passed_counts[kind]]
    print("\n| Fault | Count |\n|---|---|", *rows, sep="\n")
    print(
        f"\n{fault_count} faults on {environment} with seed {seed}, in {total_round_count:,} rounds: "
        "no check or audit failed."
    )


if __name__ == "__main__":
    typer.run(main)
