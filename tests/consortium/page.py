"""Runs the shell blocks of docs/consortium.md on the hosts that each block names, and copies the files it sends."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from tests.doc_scripts import ROOT, read_shell_blocks, send_files


def copy_modified_chaincode(directory):
    """Copy the chaincode's source into `directory` with one comment added, which changes its version."""
    shutil.copytree(ROOT / "chaincode", source := directory / "chaincode")
    with (source / "main.go").open("a") as file:
        file.write("\n// A later release.\n")
    return source


def read_host_scripts(heading):
    """Return (host names, script) for each shell block under `heading`."""
    parts = (block.split("\n", 1) for block in read_shell_blocks("consortium.md", heading))
    return [(first_line.removeprefix("# At ").split(", "), script) for first_line, script in parts]


def run_section(hosts, heading):
    """Run the shell blocks under `heading`, and return each host's last output."""
    outputs = {}
    for names, script in read_host_scripts(heading):
        outputs |= run_on_hosts(hosts, names, script)
    return outputs


def run_on_hosts(hosts, names, script):
    """Run `script` concurrently on the hosts in `names`, copy the files it sends, and return the outputs by host."""
    with ThreadPoolExecutor() as executor:
        outputs = dict(zip(names, executor.map(lambda name: hosts[name].run_script(script), names), strict=True))
    for name in names:
        send_files(
            script.replace("$ME", name),
            hosts[name].directory,
            {recipient: hosts[recipient].directory for recipient in hosts},
        )
    return outputs
