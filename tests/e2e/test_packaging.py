"""What can be known of the image, the compose example and the workflow without an engine."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import yaml

from harness import ROOT, seawall_binary

MANIFEST = tomllib.loads((ROOT / "Cargo.toml").read_text())
PACKAGE = MANIFEST["package"]


def test_the_workflow_passes_actionlint():
    subprocess.run(["actionlint", *(ROOT / ".github/workflows").iterdir()], check=True)


def test_the_compose_example_is_valid_and_mounts_what_exists():
    command = ["docker-compose", "-f", ROOT / "examples/compose/compose.yaml", "config"]
    services = json.loads(subprocess.check_output([*command, "--format", "json"]))["services"]
    volumes = [volume for service in services.values() for volume in service["volumes"]]
    sources = [Path(volume["source"]) for volume in volumes if volume["type"] == "bind"]
    assert sources
    assert [source for source in sources if not source.exists()] == []


def test_the_images_default_policy_passes_check():
    subprocess.run([seawall_binary(), "check", ROOT / "examples/compose/policy"], check=True)


def test_the_crate_and_the_images_context_hold_all_that_the_build_reads():
    embedding = re.compile(r'include_(?:str|bytes)!\(\s*(?:concat!\(\s*)?"([^"]+)"')
    needed = {
        (source.parent / path).resolve().relative_to(ROOT).parts[0]
        for source in (ROOT / "src").rglob("*.rs")
        if "tests" not in (source.stem, source.parent.name)
        for path in embedding.findall(source.read_text())
    }
    assert "policies" in needed
    # Cargo refuses a manifest that names a target whose source is missing.
    needed |= {f"benches/{bench['name']}" for bench in MANIFEST.get("bench", [])}
    assert {f"/{name}" for name in needed} <= set(PACKAGE["include"])
    assert {f"!{name}" for name in needed} <= set((ROOT / ".dockerignore").read_text().split())


def test_versions_agree():
    chart = yaml.safe_load((ROOT / "charts/seawall/Chart.yaml").read_text())
    assert chart["appVersion"] == PACKAGE["version"]
    assert f"BUILDER=rust:{PACKAGE['rust-version']}-" in (ROOT / "Dockerfile").read_text()
    workflow = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text())
    assert workflow["env"]["RUSTUP_TOOLCHAIN"] == PACKAGE["rust-version"]
    builds = workflow["jobs"]["binary"]["strategy"]["matrix"]["include"]
    containers = {build["container"] for build in builds if "linux" in build["target"]}
    assert containers == {f"rust:{PACKAGE['rust-version']}-bookworm"}


def test_the_image_is_built_and_run_on_one_debian_release():
    """A binary may not start on a glibc that is older than its builder's."""
    bases = dict(re.findall(r"^ARG (\w+)=(.+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
    codename = bases["BUILDER"].rpartition("-")[2]
    release = {"trixie": 13, "forky": 14}[codename]
    assert f"-debian{release}:" in bases["RUNTIME"]
