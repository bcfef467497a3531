"""Parsing of `host:port` addresses."""

import re
from ipaddress import ip_address


def split_address(address: str) -> tuple[str, int]:
    """Return the host, without an IPv6 address's brackets, and the port. Raise `ValueError` if malformed."""
    match = re.fullmatch(r"([\w.-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise ValueError(f"{address!r:.60} is not an address. Write it as host:port, such as 127.0.0.1:8440.")
    return match[1].strip("[]"), int(match[2])


def is_loopback(host: str) -> bool:
    """Return True if `host` is a loopback IP address or `localhost`. Host names are not resolved."""
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
