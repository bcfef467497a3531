"""The consortium file, the bundles and the genesis blocks. No server is started."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom.common.config import validate_settings
from fedloom.common.errors import UserError
from fedloom.network import bootstrap, diagnostics, membership_updates, organisation_control, ports
from fedloom.network.bundles import Consortium
from fedloom.network.organisation_layout import OrganisationDirectory

# YAML would read the first two as a boolean and as null.
NAMES = ["No", "null", "St-Mary", "D", "E"]


def format_consortium_file(*entries):
    return "".join(
        f'[[organisation]]\nname = "{name}"\nhost = "{host}"\nport = {port}\n' for name, host, port in entries
    )


@pytest.fixture
def consortium_file(tmp_path):
    with ports.reserve_block() as first_block, ports.reserve_block() as second_block:
        first_ports = [*first_block[:30:10], *second_block[:20:10]]
        path = tmp_path / "consortium.toml"
        path.write_text(
            format_consortium_file(*((name, ports.HOST, port) for name, port in zip(NAMES, first_ports, strict=True)))
        )
        yield path


@pytest.fixture
def bundle_files(consortium_file):
    return [
        bootstrap.initialise_organisation(consortium_file.with_name(f"{name}'s $home"), consortium_file, name)
        for name in NAMES
    ]


@pytest.mark.parametrize(
    ("extra_entries", "message"),
    [
        ((), "it has 2 .* from 3 to 32"),
        ((("a", "c.example", 7050),), "A is listed twice"),
        ((("C", "A.example ", 7059),), "share a host"),
        ((("St Mary", "c.example", 7050),), "not a valid organisation name"),
        ((("../C", "c.example", 7050),), "not a valid organisation name"),
        ((("C", "c.example:7050", 7050),), "with no port"),
        ((("C", "https://c.example", 7050),), "not a valid host"),
        ((("C", "0.0.0.0", 7050),), "not a valid host"),
        ((("C", "192.0.2.256", 7050),), "not a valid host"),
        ((("C", "c.example", 65530),), "port is 65530"),
        ((("D", "c.example", 7050),), "does not list 'C'.*A, B, D"),
    ],
)
def test_invalid_consortium_file_is_reported_before_anything_is_written(tmp_path, extra_entries, message):
    (tmp_path / "c.toml").write_text(
        format_consortium_file(("A", "a.example", 7050), ("B", "b.example", 7050), *extra_entries)
    )
    with pytest.raises(UserError, match=message):
        bootstrap.initialise_organisation(tmp_path / "home", tmp_path / "c.toml", "C")
    assert not (tmp_path / "home").exists()


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("a1.-: \n'#é", max_size=4), st.text("a1.-: \n'#é", max_size=4))
def test_name_and_host_are_rejected_or_safe_in_a_path_a_template_and_a_command(name, host):
    entries = [{"name": name, "host": host}, {"name": "B", "host": "b"}, {"name": "C", "host": "c"}]
    try:
        site = validate_settings(Consortium, {"organisation": entries}, "").get_site(name)
    except UserError as error:
        assert "not a valid organisation name" in str(error) or "not a valid host" in str(error)
    else:
        assert set(site.name) <= set("a1-") and set(site.host) <= set("a1.-")


def test_keys_are_generated_once_and_no_other_directory_is_modified(consortium_file, bundle_files):
    directory, bundle_text = bundle_files[0].parent, bundle_files[0].read_text()
    assert "PRIVATE" not in bundle_text
    assert directory.stat().st_mode & 0o077 == 0
    assert bootstrap.initialise_organisation(directory, consortium_file, NAMES[0]).read_text() == bundle_text
    with pytest.raises(UserError, match="has the keys of No"):
        bootstrap.initialise_organisation(directory, consortium_file, NAMES[1])
    with pytest.raises(UserError, match="neither an empty directory"):
        bootstrap.initialise_organisation(consortium_file.parent, consortium_file, NAMES[0])
    with pytest.raises(UserError, match="not in a consortium yet"):
        organisation_control.start_organisation(OrganisationDirectory.from_path(directory))


@pytest.mark.usefixtures("needs_fabric")
def test_founders_compute_the_same_genesis_blocks_in_any_order_and_line_ending_and_keep_them(
    consortium_file, bundle_files
):
    first, second = (OrganisationDirectory.from_path(bundle.parent) for bundle in bundle_files[:2])
    _, genesis = bootstrap.found_consortium(first, consortium_file, bundle_files)
    bundle_files[2].write_bytes(b"\xef\xbb\xbf" + bundle_files[2].read_bytes().replace(b"\n", b"\r\n"))
    assert (
        bootstrap.found_consortium(second, consortium_file, bundle_files[::-1])[1]
        == genesis
        == bootstrap.found_consortium(first, consortium_file, bundle_files[1:])[1]
    )
    assert (first.path / "roots.pem").read_text().count("BEGIN CERTIFICATE") == len(NAMES)

    substituted_bundle = bootstrap.initialise_organisation(
        consortium_file.with_name("same name"), consortium_file, NAMES[-1]
    )
    with pytest.raises(UserError, match="belongs to another consortium"):
        bootstrap.found_consortium(first, consortium_file, [*bundle_files[:-1], substituted_bundle])
    with pytest.raises(UserError, match="founded with another E"):
        bootstrap.join_consortium(
            OrganisationDirectory.from_path(substituted_bundle.parent), first.path / "charter.json"
        )
    assert (
        bootstrap.found_consortium(
            OrganisationDirectory.from_path(bundle_files[2].parent),
            consortium_file,
            [*bundle_files[:-1], substituted_bundle],
        )[1]
        != genesis
    )

    with pytest.raises(UserError, match="is not running"):
        membership_updates.vote_to_remove(first, "E", consortium_file.with_name("votes.json"))
    results, rules = diagnostics.run_diagnostics(first.path)
    failures = [result.text for result in results if not result.ok]
    assert "fedloom org up" in failures[0]
    assert sum("nothing listens" in failure for failure in failures) == len(NAMES) - 1
    assert f"{first.site.port}-{first.site.port + 3}" in rules[0]


def test_missing_altered_or_wrong_bundle_is_reported(consortium_file, bundle_files):
    organisation_directory, bundle = (
        OrganisationDirectory.from_path(bundle_files[0].parent),
        json.loads(bundle_files[1].read_text()),
    )
    with pytest.raises(UserError, match="bundle of D, E is missing"):
        bootstrap.found_consortium(organisation_directory, consortium_file, bundle_files[:3])
    for content, message in [
        (json.dumps(bundle | {"host": "elsewhere.example"}), "is for elsewhere.example"),
        (json.dumps(bundle | {"name": "D"}), "not D's"),
        (json.dumps(bundle | {"tls_root": bundle["root"]}), "certificates are invalid"),
        (json.dumps(bundle | {"root": bundle["root"] * 2}), "certificates are invalid"),
        (json.dumps(bundle)[:200], "is not a bundle file"),
        ("[" * 100_000, "is not a bundle file"),
        (" " * (5 << 20), "larger than 4 MiB"),
    ]:
        bundle_files[1].write_text(content)
        with pytest.raises(UserError, match=message):
            bootstrap.found_consortium(organisation_directory, consortium_file, bundle_files)
    with pytest.raises(UserError, match="is not a charter file"):
        bootstrap.join_consortium(organisation_directory, bundle_files[2])
