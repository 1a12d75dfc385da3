"""The seawall binary, running."""

import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from .process import ROOT, Process

ANY_PORT = "127.0.0.1:0"


def seawall_binary() -> Path:
    return Path(os.environ.get("SEAWALL_BIN", ROOT / "target/release/seawall")).resolve(strict=True)


class Seawall(Process):
    """`seawall run` on free ports, with its store in its own folder unless the policy has one."""

    #: Base URLs with no trailing slash: the proxy, the admin port, and upstreams' own ports.
    url: str
    admin: str
    ports: dict[str, str]

    def __init__(
        self, policy: Mapping[str, Any], folder: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.policy_file = folder / "policy.yaml"
        self.write_policy(policy)
        super().__init__(
            [seawall_binary(), "run", self.policy_file],
            folder,
            {"XDG_STATE_HOME": str(folder / "state"), **(env or {})},
        )

    def write_policy(self, policy: Mapping[str, Any]) -> None:
        for name, upstream in policy.get("upstreams", {}).items():
            if "url" not in upstream:
                raise ValueError(f"upstream {name} needs a url, or it would call a public host")
        whole = {
            "listen": ANY_PORT,
            "shutdown": {"drain": "0s"},
            **policy,
            "admin": {"listen": ANY_PORT, **policy.get("admin", {})},
        }
        draft = self.policy_file.with_suffix(".draft")
        # JSON first, since PyYAML would write an object that occurs twice as an alias.
        draft.write_text(yaml.safe_dump(json.loads(json.dumps(whole)), sort_keys=False))
        draft.replace(self.policy_file)

    def await_ready(self) -> Self:
        ready = self.wait_for(lambda: self.logs(message="ready"), "seawall to be ready")[0]
        self.url = f"http://{ready['listen']}"
        self.admin = f"http://{ready['admin']}"
        pairs = (pair.split("=") for pair in ready.get("ports", "").split(",") if pair)
        self.ports = {name: f"http://{address}" for name, address in pairs}
        return self

    def logs(self, **fields: object) -> list[dict[str, Any]]:
        """The log lines so far that have these fields."""
        whole_lines = self.output.split("\n")[:-1]
        lines = (json.loads(line) for line in whole_lines if line.startswith("{"))
        return [line for line in lines if fields.items() <= line.items()]

    def metric(self, name: str, labels: Mapping[str, str] | None = None, **more: str) -> float:
        """The sum of the series that have these labels. `labels` is for `class`, a keyword."""
        wanted = {**(labels or {}), **more}
        page = requests.get(f"{self.admin}/metrics", timeout=30)
        page.raise_for_status()
        return sum(
            sample.value
            for family in text_string_to_metric_families(page.text)
            for sample in family.samples
            if sample.name == name and wanted.items() <= sample.labels.items()
        )

    def cli(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Runs a client of the admin API, such as `status`, against this instance."""
        command = [str(seawall_binary()), *arguments, "--admin", self.admin]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
