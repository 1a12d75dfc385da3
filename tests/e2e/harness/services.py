"""Real Prometheus and Redis servers on loopback."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import requests
import yaml

from .process import Process, free_port


class Prometheus(Process):
    """Scrapes the given admin URLs five times a second. `config` adds top-level keys."""

    def __init__(self, targets: Sequence[str], folder: Path, config: Mapping[str, Any]) -> None:
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        static = {"targets": [target.removeprefix("http://") for target in targets]}
        whole = {
            "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
            "scrape_configs": [{"job_name": "seawall", "static_configs": [static]}],
            **config,
        }
        (folder / "prometheus.yml").write_text(yaml.safe_dump(whole))
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        super().__init__(["prometheus", *flags, f"--web.listen-address={address}"], folder)

    def await_ready(self) -> Self:
        self.wait_for(lambda: "Server is ready" in self.output, "Prometheus to be ready")
        return self

    def query(self, promql: str) -> list[dict[str, Any]]:
        """The series of an instant query, each with `metric` (its labels) and `value`."""
        answer = requests.get(f"{self.url}/api/v1/query", {"query": promql}, timeout=30)
        answer.raise_for_status()
        series: list[dict[str, Any]] = answer.json()["data"]["result"]
        return series


class Redis(Process):
    """Keeps nothing on disk. Give the `port` of one that was killed to bring it back."""

    def __init__(self, folder: Path, flags: Sequence[str] = (), port: int | None = None) -> None:
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        address = ["--bind", "127.0.0.1", "--port", str(self.port)]
        super().__init__(["redis-server", *address, "--save", "", *flags], folder)

    def await_ready(self) -> Self:
        self.wait_for(lambda: "Ready to accept connections" in self.output, "Redis to be ready")
        return self

    def cli(self, *arguments: str) -> str:
        command = ["redis-cli", "-p", str(self.port), *arguments]
        return subprocess.check_output(command, text=True, timeout=30).strip()
