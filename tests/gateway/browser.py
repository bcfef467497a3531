"""Headless Chromium for the dashboard's tests."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Page, sync_playwright

from tests.gateway.harness import GatewayServer

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS) as browser:
        yield browser


def sign_in(page: Page, server: GatewayServer, secret: str, route: str = "") -> None:
    page.goto(f"{server.url}/#/{route}")
    page.get_by_label("Token").fill(secret)
    page.get_by_role("button", name="Sign in").click()
