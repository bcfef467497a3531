"""The firewall rules that a consortium member needs."""

from collections.abc import Sequence

from fedloom.network.sites import Site


def format_firewall_rules(own_site: Site, other_sites: Sequence[Site]) -> list[str]:
    """Return the rules for `own_site` as lines of text, followed by the equivalent nftables commands."""
    hosts = ", ".join(dict.fromkeys(site.host for site in (own_site, *other_sites)))
    destinations = ", ".join(f"{site.host}:{_format_public_ports(site)}" for site in (own_site, *other_sites))
    node_ports = f"{own_site.port}-{own_site.store_port}"
    return [
        f"Allow inbound TCP {_format_public_ports(own_site)} (peers, store, orderer) from {hosts}.",
        f"Allow inbound TCP {node_ports} (peers, store) from each of your remote nodes, or from its proxy.",
        f"Allow outbound TCP to {destinations}.",
        "Every other port is on loopback. With nftables, and an input chain that drops the rest:",
        f"  nft add rule inet filter input ip saddr '{{ {hosts} }}' tcp dport {_format_public_ports(own_site)} accept",
        f"  nft add rule inet filter input ip saddr NODE_ADDRESS tcp dport {node_ports} accept",
    ]


def _format_public_ports(site: Site) -> str:
    return f"{site.port}-{site.public_ports[-1]}"
