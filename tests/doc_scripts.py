"""Executing the shell blocks of a documentation page unchanged, including the file transfers that they describe."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
_END_MARKER = "The block has ended."


def read_shell_blocks(page, heading=""):
    """Return the shell blocks of `page` under the second-level headings that start with `heading`."""
    sections = (ROOT / "docs" / page).read_text().split("\n## ")[1:]
    text = "".join(section for section in sections if section.startswith(heading))
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    assert blocks, f"{page} has no commands under {heading!r}"
    return blocks


def send_files(script, directory, recipient_directories):
    """Copy files from `directory` as the `# Send FILE to A, B` lines of `script` specify.

    `recipient_directories` maps each recipient's name to its directory.
    """
    for path, recipients in re.findall(r"^# Send (\S+) to (.*)$", script, re.MULTILINE):
        assert b"PRIVATE KEY" not in (directory / path).read_bytes()
        for recipient in recipients.split(", "):
            shutil.copy(directory / path, recipient_directories[recipient])


@contextmanager
def open_shell(directory):
    """Yield a function that runs a script in one persistent shell in `directory` and returns its output."""
    directory.mkdir(exist_ok=True)
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}

    def run_script(script):
        print(f"eval {shlex.quote(script)} < /dev/null\necho {_END_MARKER}", file=shell.stdin, flush=True)
        output = ""
        while not output.endswith(f"{_END_MARKER}\n"):
            output += (line := shell.stdout.readline())
            assert line, f"{script}\n{output}"
        return output.removesuffix(f"{_END_MARKER}\n")

    with subprocess.Popen(
        ["bash", "-e"], cwd=directory, env=os.environ | environment, process_group=0, **pipes
    ) as shell:
        try:
            yield run_script
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
