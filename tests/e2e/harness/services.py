"""Real Prometheus, Redis and llama.cpp servers on loopback."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import requests
import yaml

from .process import ROOT, Process, free_port, is_listening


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


class LlamaCpp(Process):
    """One thread and one slot. Give the `port` of one that was killed to bring it back."""

    CONTEXT = 512

    def __init__(self, folder: Path, port: int | None = None) -> None:
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        # `.ci/run setup` makes the model.
        model = (ROOT / "target/tools/models/chat.gguf").resolve(strict=True)
        address = ["--host", "127.0.0.1", "--port", str(self.port), "--offline", "--no-webui"]
        size = ["--threads", "1", "--parallel", "1", "--ctx-size", str(self.CONTEXT)]
        super().__init__(["llama-server", "--model", model, *address, *size], folder)

    def await_ready(self) -> Self:
        def is_healthy() -> bool:
            return is_listening(self.port) and requests.get(f"{self.url}/health", timeout=30).ok

        self.wait_for(is_healthy, "llama.cpp to load its model")
        return self
