"""Sets up a consortium member on its own host: `fedloom org init`, then `org found` or `org join`."""

from collections.abc import Sequence
from pathlib import Path

from fedloom.common.errors import UserError
from fedloom.common.files import write_atomically
from fedloom.network import exchange, fabric, identities, service_specs
from fedloom.network.bundles import Consortium, OrganisationBundle
from fedloom.network.fabric_release import require_fabric_binaries
from fedloom.network.genesis import GenesisBlocks
from fedloom.network.organisation_layout import ORGANISATION_MANIFEST, OrganisationDirectory


def initialise_organisation(directory: Path, consortium_file: Path, name: str) -> Path:
    """Create the keys (unless they exist) and configuration of the organisation `name`, and return its bundle file."""
    site = Consortium.from_file(consortium_file).get_site(name)
    organisation_directory = OrganisationDirectory(directory.resolve(), site, is_local=False)
    if (organisation_directory.path / ORGANISATION_MANIFEST).exists():
        if (existing := OrganisationDirectory.from_path(directory)) != organisation_directory:
            address = f"{existing.site.host}:{existing.site.port}"
            raise UserError(f"{directory} has the keys of {existing.name} at {address}. Use another directory.")
    elif directory.is_file() or (directory.is_dir() and any(directory.iterdir())):
        raise UserError(
            f"{directory} is neither an empty directory nor an organisation directory. Use a new or empty directory."
        )
    else:
        identities.create_organisation_keys(organisation_directory)
    fabric.configure_servers(organisation_directory)
    service_specs.write_default_configs(organisation_directory)
    bundle_file = directory / f"{name}.bundle.json"
    write_atomically(bundle_file, OrganisationBundle.from_directory(organisation_directory).model_dump_json(indent=2))
    return bundle_file


def found_consortium(
    organisation_directory: OrganisationDirectory, consortium_file: Path, bundle_files: Sequence[Path]
) -> tuple[list[OrganisationBundle], GenesisBlocks]:
    """Compute the genesis blocks from the founders' bundles, install them, and return the bundles and the blocks.

    `bundle_files` must cover every organisation in `consortium_file`. The caller's own bundle is optional.
    """
    organisation_directory.require_own_host()
    consortium = Consortium.from_file(consortium_file)
    bundles = {organisation_directory.name: OrganisationBundle.from_directory(organisation_directory)}
    for path in bundle_files:
        bundle = exchange.read_model(OrganisationBundle, path)
        if bundles.setdefault(bundle.name, bundle) != bundle:
            raise UserError(f"There are two different bundles of {bundle.name}, one in {path}. Omit the wrong one.")
    for bundle in bundles.values():
        if (site := consortium.get_site(bundle.name)) != bundle.site:
            raise UserError(
                f"{bundle.name}'s bundle is for {bundle.host}:{bundle.port}, but {consortium_file} says "
                f"{site.host}:{site.port}. Agree on one file; a new address needs a new `fedloom org init`."
            )
    if missing_names := [address.name for address in consortium.organisation if address.name not in bundles]:
        raise UserError(f"The bundle of {', '.join(missing_names)} is missing. Pass every founder's bundle file.")
    genesis = GenesisBlocks.from_bundles(list(bundles.values()), is_local=False, binaries=require_fabric_binaries())
    genesis.install_into(organisation_directory)
    return [bundles[address.name] for address in consortium.organisation], genesis


def join_consortium(organisation_directory: OrganisationDirectory, genesis_file: Path) -> GenesisBlocks:
    """Install and return the genesis blocks in `genesis_file`, those of a consortium that others founded."""
    organisation_directory.require_own_host()
    genesis = exchange.read_model(GenesisBlocks, genesis_file)
    genesis.install_into(organisation_directory)
    return genesis
