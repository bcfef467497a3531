"""The wheel, built from this checkout and installed outside it."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import tomli_w
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import fedloom
from fedloom.network import chaincode
from tests.network.helpers import find_processes_in

ROOT = Path(__file__).parents[2]
LIBRARY_DIRECTORY = Path(tomli_w.__file__).parents[1]
PACKAGES = {
    "fedloom": ROOT,
    "fedloom_aggregator": ROOT / "aggregator",
    "fedloom_cli": ROOT,
    "fedloom_gateway": ROOT / "gateway",
    "fedloom_node": ROOT / "fl_node",
}
"""The directory that contains each import package in the checkout."""
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]


def build_distribution(directory, hook):
    """Call hatchling's build `hook` with the output `directory`, and return the wheel."""
    subprocess.run(
        [sys.executable, "-c", f"import hatchling.build as b; b.{hook}({str(directory)!r})"], cwd=ROOT, check=True
    )
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_distribution(tmp_path_factory.mktemp("dist"), "build_wheel")


@pytest.fixture(scope="module")
def bin_directory(wheel, tmp_path_factory):
    """The `bin` of a new environment with the wheel. It reuses this one's libraries, but not its editable install."""
    directory = tmp_path_factory.mktemp("environment")
    venv.create(directory, symlinks=True)
    install_command = [sys.executable, "-m", "uv", "pip", "install", "--offline", "--no-cache", "--no-deps", "--quiet"]
    subprocess.run([*install_command, "--python", directory / "bin/python", wheel], cwd=directory, check=True)
    (next(directory.glob("lib/*/site-packages")) / "dependencies.pth").write_text(str(LIBRARY_DIRECTORY))
    return directory / "bin"


def run_isolated(directory, *command):
    """Run `command` in `directory` without access to the checkout, Fabric or Go, and return its output."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"PATH": str(directory), "XDG_DATA_HOME": str(directory), "COLUMNS": "200"}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def list_files(parent, name):
    """Return the files under `parent/name`, relative to `parent`, without bytecode caches."""
    paths = (path.relative_to(parent) for path in (parent / name).rglob("*") if path.is_file())
    return [path for path in paths if "__pycache__" not in path.parts]


def list_package_files():
    """Return the files of all import packages, by their paths in the wheel."""
    return [path for package, parent in PACKAGES.items() for path in list_files(parent, package)]


def test_wheel_contains_every_template_and_static_file_and_no_test(wheel):
    bundled = [
        f"fedloom/common/_bundled/{path}"
        for name in ("chaincode", "fabric-network", "jobs")
        for path in list_files(ROOT, name)
        if not path.name.endswith("_test.go") and "testdata" not in path.parts
    ]
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
        builder = archive.getinfo("fedloom/common/_bundled/fabric-network/builder/bin/detect")
    assert shipped == {*map(str, list_package_files()), *bundled}
    assert builder.external_attr >> 16 & 0o100


def test_wheel_installs_only_import_names_that_begin_with_fedloom(wheel):
    with zipfile.ZipFile(wheel) as archive:
        top_level_names = {name.partition("/")[0] for name in archive.namelist() if ".dist-info/" not in name}
    assert top_level_names == set(PACKAGES)
    assert all(name.startswith("fedloom") for name in top_level_names)


def test_fedloom_package_has_at_most_20_entries(wheel):
    with zipfile.ZipFile(wheel) as archive:
        entries = {name.split("/")[1] for name in archive.namelist() if name.startswith("fedloom/")}
    assert len(entries) <= 20, sorted(entries)


def test_docker_build_context_includes_every_source_of_the_wheel():
    patterns = (ROOT / ".dockerignore").read_text().splitlines()
    sources = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]
    assert {f"!{source}" for source in sources} <= set(patterns)


def test_editable_install_contains_no_copied_file(tmp_path):
    with zipfile.ZipFile(build_distribution(tmp_path, "build_editable")) as archive:
        assert [Path(name).suffix for name in archive.namelist() if ".dist-info/" not in name] == [".pth"]


def test_every_imported_library_is_declared():
    extras = [line for name, lines in PROJECT["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"] + extras}
    imported = set()
    for path in list_package_files():
        source_file = PACKAGES[path.parts[0]] / path
        for node in ast.walk(ast.parse(source_file.read_bytes())) if path.suffix == ".py" else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]
                imported |= {name.partition(".")[0] for name in names}
    providers, libraries = packages_distributions(), imported - sys.stdlib_module_names - set(PACKAGES)
    assert {name for name in libraries if declared.isdisjoint(map(canonicalize_name, providers[name]))} == set()


def test_constraints_pin_every_requirement_and_name_no_registry():
    text = (ROOT / "constraints.txt").read_text()
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)", text, re.MULTILINE))
    extras = [line for lines in PROJECT["optional-dependencies"].values() for line in lines]
    for requirement in map(Requirement, PROJECT["dependencies"] + extras):
        if requirement.name != "fedloom":
            assert requirement.specifier.contains(pins[canonicalize_name(requirement.name)], prereleases=True), (
                requirement
            )
    assert "://" not in text


def test_help_imports_no_slow_library(bin_directory, tmp_path):
    output = run_isolated(tmp_path, bin_directory / "python", "-X", "importtime", bin_directory / "fedloom", "--help")
    imported = set(re.findall(r"^import time:.*\| +(\w+)", output, re.MULTILINE))
    assert "simulate" in output and "typer" in imported
    assert not imported & {"torch", "grpc", "cryptography", "tenacity"}


def test_installed_demo_rejects_the_attackers_and_leaves_no_process(bin_directory, tmp_path):
    """Without Go, the demo needs the cached chaincode binary, which matches only if the wheel has the same source.

    The installed job is shortened to three rounds. The full job is simulated, which gives the same models.
    """
    chaincode.build_binary()
    module_file = run_isolated(tmp_path, bin_directory / "python", "-c", "import fedloom; print(fedloom.__file__)")
    assert Path(module_file.strip()).is_relative_to(bin_directory.parent)

    job = Path(module_file.strip()).parent / "common/_bundled/jobs/demo.toml"
    settings = tomllib.loads(job.read_text())
    job.write_text(tomli_w.dumps(settings | {"rounds": 3, "attack": settings["attack"] | {"start_round": 3}}))
    output = run_isolated(tmp_path, bin_directory / "fedloom", "demo")
    assert not find_processes_in(tmp_path)
    assert "this uses the embedded ledger" in output and "2 of the attackers' 2 poisoned updates were caught" in output
    hosted = fedloom.Result.load(tmp_path / "out/demo-1")
    assert hosted.ledger == "embedded" and (tmp_path / "out/demo-1/report.html").is_file()

    simulated_rounds = fedloom.simulate(settings, tmp_path / "simulated", workers=1).rounds
    assert hosted.rounds[1].model_sha256 == simulated_rounds[1].model_sha256
    for record in simulated_rounds[settings["attack"]["start_round"] - 1 :]:
        assert set(map(str, settings["attack"]["clients"])) <= record.rejected.keys()
    assert simulated_rounds[-1].accuracy > 0.9 and simulated_rounds[-1].backdoor_accuracy < 0.05
