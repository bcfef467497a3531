"""Provisions and runs ledgers: a consortium member on its own host, or a local network of three organisations.

A local network runs on Fabric or on the embedded ledger. This module exports its API. `bootstrap`,
`organisation_control` and `membership_updates` are the API for a consortium member.
"""

from fedloom.network.fabric_release import is_fabric_installed
from fedloom.network.local_control import (
    NetworkStatus,
    get_network_status,
    open_network,
    running,
    start_network,
    stop_network,
    upgrade_network,
)
from fedloom.network.local_layout import Network

__all__ = [
    "Network",
    "NetworkStatus",
    "get_network_status",
    "is_fabric_installed",
    "open_network",
    "running",
    "start_network",
    "stop_network",
    "upgrade_network",
]
