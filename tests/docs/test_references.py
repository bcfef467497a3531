"""The links, commands, options and benchmark modules that the docs name must exist."""

import re

import pytest
import typer.main

from fedloom_cli.main import app
from tests.doc_scripts import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"])
pytestmark = pytest.mark.parametrize("page", PAGES, ids=[str(page.relative_to(ROOT)) for page in PAGES])


def list_anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


def test_link_targets_exist(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in list_anchors(target)), link


def test_commands_and_their_options_exist(page):
    top = typer.main.get_command(app)
    for line in re.findall(r"(?m)(?:^|[`(]|&& )fedloom ((?:[^`#\n&|]|\\\n)+)", page.read_text()):
        command, words, options = top, line.split(), {"--help"}
        while words and hasattr(command, "commands") and re.fullmatch("[a-z]+", words[0]):
            command = command.commands.get(words.pop(0))
            assert command, line
            options |= {option for parameter in command.params for option in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", line)) <= options, line


def test_modules_to_run_exist(page):
    for name in re.findall(r"python -m ((?:benchmarks|scripts)[\w.]*\w)", page.read_text()):
        path = ROOT / name.replace(".", "/")
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), name
