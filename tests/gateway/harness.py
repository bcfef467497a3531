"""Real gateways of three organisations, with real stores and a real ledger."""

import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import httpx
import tomli_w

from fedloom.ledger.client import Watermark
from fedloom.network import Network
from fedloom.service.config import AggregatorConfig, load_config
from fedloom_gateway.config import GatewayConfig
from fedloom_gateway.context import open_gateway
from fedloom_gateway.service import create_server
from scripts.drills.cluster import AGGREGATOR, JobCluster, create_cluster
from tests.network.helpers import wait_until

PERSON_BY_ROLE = {"admin": "Ada", "viewer": "Vic"}
XSS_PAYLOAD = "<script>document.title='hacked'</script><img src=x onerror=alert(1)>"
DEFAULT_SETTINGS = {"rounds": 3, "data": {"dataset": "digits"}, "model": {"name": "mlp"}}
ATTACK_SETTINGS = {
    "purpose": XSS_PAYLOAD,
    "rounds": 6,
    "device": "cpu",
    "data": {"clients": 6, "samples_per_client": 100, "test_samples": 150},
    "train": {"batch_size": 16, "learning_rate": 0.15},
    "pool": {"alpha": 0.05, "labels": True, "difficulty": 0},
    "defence": {"name": "fld"},
    "attack": {"name": "constrain-and-scale", "clients": [0], "scale": 50.0},
}


def generate_name() -> str:
    return f"gateway-{secrets.token_hex(4)}"


def read_json(response: httpx.Response, expected_status: int = 200) -> Any:
    """Assert that `response` has `expected_status`, and return its body."""
    assert response.status_code == expected_status, response.text
    return response.json()


def write_config(network: Network, organisation: str, directory: Path, **keys: object) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    identity, path = network.identity(organisation, "admin", "admin"), directory / "gateway.toml"
    path.write_text(tomli_w.dumps({"identity": str(identity), "folder": "state", **keys}))
    return path


class GatewayServer:
    """A gateway served from a thread, with HTTP clients for its admin, its viewer and an anonymous user."""

    def __init__(self, config_path: Path, stack: ExitStack, watermark: Watermark | None = None) -> None:
        self.config_path, self._stack = config_path, stack
        self.gateway = stack.enter_context(open_gateway(GatewayConfig.from_file(config_path), watermark))
        listener, server = socket.create_server(("127.0.0.1", 0)), create_server(self.gateway)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        self.tokens = {
            role: self.gateway.tokens.create_token(person, role, 1)[1] for role, person in PERSON_BY_ROLE.items()
        }
        self.admin, self.viewer = map(self.create_client, self.tokens.values())
        self.anonymous = self.create_client("")

    def create_client(self, secret: str) -> httpx.Client:
        headers = {"authorization": f"Bearer {secret}"} if secret else {}
        client = httpx.Client(base_url=f"{self.url}/api", headers=headers, timeout=120, trust_env=False, verify=False)
        return self._stack.enter_context(client)

    def propose_job(self, job_name: str | None = None, node_count: int = 1, **settings: object) -> str:
        """Propose a job that invites `node_count` nodes of each organisation, and return its name."""
        body = {
            "name": job_name or generate_name(),
            "nodes": dict.fromkeys(("Org1", "Org2", "Org3"), node_count),
            "settings": DEFAULT_SETTINGS | settings,
        }
        return read_json(self.admin.post("jobs", json=body), 201)["name"]

    def get_job(self, job_name: str) -> Any:
        return read_json(self.viewer.get(f"jobs/{job_name}"))

    def post_action(self, job_name: str, action: str, expected_status: int = 200, **body: object) -> Any:
        return read_json(self.admin.post(f"jobs/{job_name}/{action}", json=body or None), expected_status)

    def read_log(self, subject: str) -> list[tuple[str, str, str]]:
        """Return the person, action and outcome (without its message) of each entry for `subject`, oldest first."""
        entries = (
            entry for entry in reversed(self.gateway.action_log.list_entries(0, 10_000)) if entry.subject == subject
        )
        return [(entry.person, entry.action, entry.outcome.partition(":")[0]) for entry in entries]


@contextmanager
def start_deployment(network: Network, directory: Path) -> Iterator[tuple[JobCluster, list[GatewayServer]]]:
    """Start each organisation's gateway, aggregator and nodes.

    The aggregators serve the stores for every job, but work only on the cluster's own. The gateways share a watermark,
    so a ledger query by one sees every earlier commit by another.
    """
    with create_cluster(network, ATTACK_SETTINGS, directory) as cluster, ExitStack() as stack:
        cluster.start_services()
        servers, watermark = [], Watermark()
        for name in network.organisations:
            store = load_config(AggregatorConfig, cluster.list_services(name, AGGREGATOR)[0].config).listen
            config_path = write_config(
                network, name, directory / "gateways" / name, store=store, home=str(network.directory / name)
            )
            servers.append(GatewayServer(config_path, stack, watermark))
        wait_until(lambda: all(store.is_reachable() for store in cluster.stores.values()))
        yield cluster, servers


def train_job(cluster: JobCluster, servers: list[GatewayServer]) -> str:
    """Propose and approve the cluster's job through the gateways, and wait for every round's metrics and report."""
    job_name = cluster.job_name
    node_counts = {name: len(client_indices) for name, client_indices in cluster.client_indices.items()}
    body = {"name": job_name, "nodes": node_counts, "settings": ATTACK_SETTINGS}
    read_json(servers[0].admin.post("jobs", json=body), 201)
    for server, client_indices in zip(servers, cluster.client_indices.values(), strict=True):
        server.post_action(job_name, "approve", nodes=[f"node-{index}" for index in client_indices])

    def are_rounds_complete() -> bool:
        rounds = read_json(servers[0].viewer.get(f"jobs/{job_name}/rounds"))["items"]
        complete_count = sum(len(item["metrics_by_organisation"]) == 3 and item["verdicts_read"] for item in rounds)
        return complete_count == ATTACK_SETTINGS["rounds"]

    cluster.wait_until(are_rounds_complete)
    return job_name
