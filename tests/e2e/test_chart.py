"""The Helm chart: what it renders in each mode, what it refuses, and that seawall agrees."""

import json
import os
import re
import shutil
import subprocess

import pytest
import requests
import trustme
import yaml

from harness import ROOT, free_port, is_listening, seawall_binary

CHART = ROOT / "charts/seawall"
OPENAI = {"openai": {"provider": "openai"}}
CRM = {"url": "http://crm"}
SECRETS = {
    "SEAWALL_ADMIN_TOKEN": "an-admin-token-for-the-tests",
    "SEAWALL_REDIS_URL": "rediss://127.0.0.1:1",
    "SEAWALL_STORE_KEY": "ab" * 32,
}


def secret(key):
    return {"name": "secrets", "key": key}


REDIS = {"type": "redis", "keyFrom": secret("key"), "redis": {"urlFrom": secret("url")}}
STORELESS = {"mode": "sidecar", "store": {"type": "none"}}
CLUSTER_WIDE = {
    "rules": {"enabled": True, "runbookUrl": "https://docs.example/alerts"},
    "dashboard": {"enabled": True},
    "digest": {
        "enabled": True,
        "prometheusUrl": "http://prometheus:9090",
        "slackWebhookFrom": secret("slack"),
    },
}
EVERYTHING = {
    "store": REDIS,
    "admin": {"tokenFrom": secret("token")},
    "shared": {"replicas": 3},
    "monitoring": {"podMonitor": {"enabled": True}, "datadog": {"enabled": True}, **CLUSTER_WIDE},
}


def helm(*arguments, values):
    command = ["helm", *arguments, "--values", "-"]
    return subprocess.run(
        command, input=json.dumps(values), capture_output=True, text=True, check=False
    )


def with_basics(values, upstreams=OPENAI):
    return {"image": {"repository": "seawall"}, "policy": {"upstreams": upstreams}, **values}


def template(values, chart=CHART, release="shop"):
    return helm("template", release, chart, "--namespace", "prod", values=values)


def objects(result):
    """By kind. The dashboard's ConfigMap goes by "Dashboard"."""
    assert result.returncode == 0, result.stderr
    return {
        "Dashboard" if item["metadata"]["name"].endswith("-dashboard") else item["kind"]: item
        for item in yaml.safe_load_all(result.stdout)
        if item
    }


def render(upstreams=OPENAI, **values):
    return objects(template(with_basics(values, upstreams)))


def pod_of(rendered):
    return rendered["Deployment"]["spec"]["template"]


def policy_of(rendered):
    return yaml.safe_load(rendered["ConfigMap"]["data"]["seawall.yaml"])


def assert_passes_check(rendered, folder):
    for name, text in rendered["ConfigMap"]["data"].items():
        (folder / name).write_text(text)
    command = [seawall_binary(), "check", folder / "seawall.yaml"]
    subprocess.run(command, env={**os.environ, **SECRETS}, check=True)


@pytest.mark.parametrize(
    "values",
    [
        {},
        EVERYTHING,
        {**EVERYTHING, "mode": "sidecar"},
        {"mode": "monitoring", "monitoring": CLUSTER_WIDE},
    ],
    ids=["default", "shared", "sidecar", "monitoring"],
)
def test_lint(values):
    result = helm("lint", "--strict", CHART, values=with_basics(values))
    assert result.returncode == 0, result.stdout


def test_by_default_one_replica_keeps_its_store_on_a_volume(tmp_path):
    rendered = render()
    kinds = {"ConfigMap", "Deployment", "Service", "NetworkPolicy", "PersistentVolumeClaim"}
    assert set(rendered) == kinds
    assert rendered["Deployment"]["spec"]["strategy"] == {"type": "Recreate"}
    claim = rendered["PersistentVolumeClaim"]["metadata"]
    assert claim["annotations"] == {"helm.sh/resource-policy": "keep"}
    pod = pod_of(rendered)["spec"]
    assert pod["volumes"][1]["persistentVolumeClaim"] == {"claimName": claim["name"]}
    mounts = {mount["name"]: mount for mount in pod["containers"][0]["volumeMounts"]}
    assert policy_of(rendered)["store"]["path"].startswith(mounts["seawall-store"]["mountPath"])
    assert "subPath" not in mounts["seawall-policy"]
    assert_passes_check(rendered, tmp_path)


def test_by_default_the_container_has_128_mib_and_the_policy_follows_it():
    rendered = render()
    assert pod_of(rendered)["spec"]["containers"][0]["resources"]["limits"] == {"memory": "128Mi"}
    assert "limits" not in policy_of(rendered)


def test_an_existing_claim_is_used():
    rendered = render(store={"volume": {"existingClaim": "mine"}})
    assert "PersistentVolumeClaim" not in rendered
    assert pod_of(rendered)["spec"]["volumes"][1]["persistentVolumeClaim"]["claimName"] == "mine"


def test_several_replicas_share_redis_and_take_secrets_from_secrets(tmp_path):
    rendered = render(**EVERYTHING)
    assert "PersistentVolumeClaim" not in rendered
    assert rendered["Deployment"]["spec"]["strategy"]["rollingUpdate"] == {"maxUnavailable": 0}
    env = pod_of(rendered)["spec"]["containers"][0]["env"]
    assert {variable["name"] for variable in env if "valueFrom" in variable} == set(SECRETS)
    assert_passes_check(rendered, tmp_path)


def test_releases_that_share_a_redis_are_one_fleet_only_if_told():
    def prefix(release, **redis):
        store = {**REDIS, "redis": {**REDIS["redis"], **redis}}
        rendered = objects(template(with_basics({"store": store}), release=release))
        return policy_of(rendered)["store"]["prefix"]

    assert prefix("shop") != prefix("billing")
    assert prefix("shop", prefix="all") == prefix("billing", prefix="all") == "all"


def test_redis_can_have_a_private_ca(tmp_path):
    store = {**REDIS, "redis": {**REDIS["redis"], "tls": {"ca_file": "./ca.pem"}}}
    rendered = render(store=store, files={"ca.pem": trustme.CA().cert_pem.bytes().decode()})
    assert policy_of(rendered)["store"]["tls"] == {"ca_file": "./ca.pem"}
    assert_passes_check(rendered, tmp_path)


def test_selectors_find_the_proxy_and_not_the_digest():
    rendered = render(**EVERYTHING)
    digest = rendered["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]
    for selector in [
        rendered["Service"]["spec"]["selector"],
        rendered["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"],
        rendered["PodMonitor"]["spec"]["selector"]["matchLabels"],
        rendered["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
    ]:
        assert selector.items() <= pod_of(rendered)["metadata"]["labels"].items()
        assert not selector.items() <= digest["metadata"]["labels"].items()


def test_ports_agree_everywhere():
    upstreams = {"stripe": {"provider": "stripe", "listen": "0.0.0.0:8002"}}
    rendered = render(upstreams, **{**EVERYTHING, "port": 8000, "admin": {"port": 8001}})
    policy, pod = policy_of(rendered), pod_of(rendered)
    assert (policy["listen"], policy["admin"]["listen"]) == ("0.0.0.0:8000", "0.0.0.0:8001")
    container = pod["spec"]["containers"][0]
    named = {port["name"]: port["containerPort"] for port in container["ports"]}
    served = {
        port["port"]: named[port["targetPort"]] for port in rendered["Service"]["spec"]["ports"]
    }
    assert served == {8000: 8000, 8002: 8002}
    callers, monitors = rendered["NetworkPolicy"]["spec"]["ingress"]
    assert callers == {"from": [{"podSelector": {}}], "ports": [{"port": 8000}, {"port": 8002}]}
    assert monitors["ports"] == [{"port": 8001}]
    assert container["livenessProbe"]["httpGet"] == {"path": "/healthz", "port": 8001}
    assert container["readinessProbe"]["httpGet"] == {"path": "/readyz", "port": 8001}
    assert named[rendered["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["port"]] == 8001
    datadog = json.loads(pod["metadata"]["annotations"]["ad.datadoghq.com/seawall.checks"])
    assert datadog["openmetrics"]["instances"][0]["openmetrics_endpoint"].endswith(":8001/metrics")


def test_no_callers_means_nobody_rather_than_everybody():
    rendered = render(shared={"networkPolicy": {"callers": []}})
    assert [rule["ports"] for rule in rendered["NetworkPolicy"]["spec"]["ingress"]] == [
        [{"port": 7411}]
    ]


def test_kubernetes_waits_longer_than_seawall_takes_to_stop():
    rendered = render(shutdown={"graceSeconds": 600})
    assert policy_of(rendered)["shutdown"]["grace"] == "600s"
    assert pod_of(rendered)["spec"]["terminationGracePeriodSeconds"] > 600


def test_pods_are_replaced_only_for_keys_that_need_a_restart():
    before = pod_of(render())
    assert pod_of(render({**OPENAI, "crm": CRM}, files={"ca.pem": "text"})) == before
    assert pod_of(render(policy={"upstreams": OPENAI, "workers": 2})) != before


def test_an_upgrade_reaches_a_running_pod(mock, spawn, tmp_path):
    def mount(version):
        """As the kubelet does: each key is a link through ..data, which is swapped whole."""
        files = {"crm.yaml": f"headers: {{ x-version: {version} }}"}
        upstreams = {"crm": {"provider": "./crm.yaml", **mock.upstream}}
        rendered = render(upstreams, **STORELESS, files=files, **ports)
        (tmp_path / f"..{version}").mkdir()
        for name, text in rendered["ConfigMap"]["data"].items():
            (tmp_path / f"..{version}" / name).write_text(text.replace("0.0.0.0", "127.0.0.1"))
            if not (tmp_path / name).is_symlink():
                (tmp_path / name).symlink_to(f"..data/{name}")
        (tmp_path / "..next").symlink_to(f"..{version}")
        (tmp_path / "..next").replace(tmp_path / "..data")

    def version_sent():
        requests.get(f"http://127.0.0.1:{ports['port']}/crm/users", timeout=30)
        return mock.requests[-1].headers["x-version"]

    ports = {"port": free_port(), "admin": {"port": free_port()}}
    mount("one")
    pod = spawn(seawall_binary(), "run", tmp_path / "seawall.yaml")
    pod.wait_for(lambda: is_listening(ports["port"]), "seawall")
    assert version_sent() == "one"
    mount("two")
    pod.wait_for(lambda: version_sent() == "two", "the reload")


def test_a_policy_survives_its_passage_through_helm(tmp_path):
    upstreams = {
        "crm": {
            "provider": "./crm.yaml",
            "queue": {},
            "breaker": "off",
            "concurrency": {"max_waiting": 1000000},
            "headers": {"x-note": "{{ .Release.Name }} ${SEAWALL_ADMIN_TOKEN}"},
        }
    }
    rendered = render(upstreams, files={"crm.yaml": "url: http://crm\n"})
    assert policy_of(rendered)["upstreams"] == upstreams
    assert_passes_check(rendered, tmp_path)


def test_monitoring_mode_carries_the_same_rules_and_dashboard():
    rendered = objects(
        template(
            {"mode": "monitoring", "image": {"repository": "seawall"}, "monitoring": CLUSTER_WIDE}
        )
    )
    assert set(rendered) == {"PrometheusRule", "Dashboard", "CronJob"}
    rules = (CHART / "files/rules.yaml").read_text()
    linked = rules.replace("docs/alerts.md#", "https://docs.example/alerts#")
    assert rendered["PrometheusRule"]["spec"] == yaml.safe_load(linked)
    dashboard = json.loads((CHART / "files/dashboard.json").read_text())
    assert json.loads(rendered["Dashboard"]["data"]["seawall.json"]) == dashboard


@pytest.mark.parametrize("release", ["seawall", "seawall-eu", "eu-seawall", "a" * 53])
def test_any_release_makes_a_job_that_the_rules_find(release):
    rendered = objects(template(with_basics(EVERYTHING), release=release))
    assert rendered["PodMonitor"]["metadata"]["name"].endswith("seawall")
    assert len(rendered["CronJob"]["metadata"]["name"]) <= 52


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The example app's chart, with its dependency built in a copy of the two folders."""
    root = tmp_path_factory.mktemp("shop")
    shutil.copytree(CHART, root / "charts/seawall")
    app = shutil.copytree(ROOT / "examples/kubernetes/shop", root / "examples/kubernetes/shop")
    subprocess.run(["helm", "dependency", "update", "--skip-refresh", app], check=True)
    return app


def test_an_apps_chart_includes_a_native_sidecar(shop, tmp_path):
    values = {"image": "shop", "seawall": {"image": {"repository": "seawall"}}}
    assert helm("lint", "--strict", shop, values=values).returncode == 0
    rendered = objects(template(values, shop))
    assert set(rendered) == {"Deployment", "ConfigMap"}
    pod = pod_of(rendered)["spec"]
    (sidecar,) = pod["initContainers"]
    assert sidecar["restartPolicy"] == "Always"
    assert sidecar["startupProbe"]["httpGet"]["path"] == "/readyz"
    assert pod["volumes"][0]["configMap"]["name"] == rendered["ConfigMap"]["metadata"]["name"]
    assert policy_of(rendered)["listen"] == "127.0.0.1:7410"
    assert_passes_check(rendered, tmp_path)


def test_the_sidecar_hands_the_app_its_ca_and_no_key(shop, seawall, tmp_path):
    def render_with(intercept):
        upstreams = {"twilio": {"intercept": intercept}}
        values = {"image": {"repository": "seawall"}, "policy": {"upstreams": upstreams}}
        return objects(template({"image": "shop", "seawall": values}, shop))

    rendered = render_with(["sms.invalid"])
    pod = pod_of(rendered)["spec"]
    (sidecar,), (app,) = pod["initContainers"], pod["containers"]
    env = {variable["name"]: variable["value"] for variable in app["env"]}
    assert env["HTTP_PROXY"] == env["https_proxy"] == f"http://{policy_of(rendered)['listen']}"
    assert all("emptyDir" in volume for volume in pod["volumes"][1:])

    def on_volume(container, path):
        [mount] = [it for it in container["volumeMounts"] if path.startswith(it["mountPath"])]
        assert mount["name"] in {volume["name"] for volume in pod["volumes"]}
        return tmp_path / (mount["name"] + path.removeprefix(mount["mountPath"]))

    ca = {key: str(on_volume(sidecar, path)) for key, path in policy_of(rendered)["ca"].items()}
    seawall({"ca": ca, "upstreams": {"sms": {"url": "https://sms.invalid", "intercept": True}}})
    for name in ["NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"]:
        assert "BEGIN CERTIFICATE" in on_volume(app, env[name]).read_text()
    [mount] = app["volumeMounts"]
    assert not any("PRIVATE" in file.read_text() for file in (tmp_path / mount["name"]).iterdir())

    # An app reads its roots once, so a change of names must replace the pod.
    off = pod_of(render_with("off"))
    assert off["metadata"]["annotations"] != pod_of(rendered)["metadata"]["annotations"]
    assert (len(off["spec"]["containers"][0]["env"]), len(off["spec"]["volumes"])) == (1, 2)


def test_the_sidecar_cannot_be_included_in_another_mode(shop):
    values = {"image": "shop", "seawall": {"image": {"repository": "seawall"}, "mode": "shared"}}
    assert "needs mode: sidecar" in template(values, shop).stderr


def crm(values, **keys):
    return with_basics(values, {"crm": {**CRM, **keys}})


def route(**keys):
    return {"name": "invite", "match": "POST /invites", **keys}


def defaults(values, upstream=CRM, **keys):
    return with_basics({**values, "policy": {"defaults": keys, "upstreams": {"crm": upstream}}})


def preset(body, **keys):
    files = {"crm.yaml": yaml.safe_dump(body)}
    return crm({**STORELESS, "files": files}, provider="./crm.yaml", **keys)


REPLICAS = {"shared": {"replicas": 2}, "store": {"type": "none"}}
LIMIT = {"requests": "10/s"}
KEYS = "handles idempotency keys for upstream"

REFUSED = {
    "no image": (with_basics({"image": {}}), "image.repository is required"),
    "no upstream": (with_basics({}, {}), "policy.upstreams is empty"),
    "a misspelt value": (with_basics({"replica": 2}), "replica"),
    "half a secret": (with_basics({"admin": {"tokenFrom": {"name": "x"}}}), "tokenFrom"),
    "an emptyDir": (with_basics({"store": {"type": "emptyDir"}}), "must be one of"),
    "the store in the policy": (
        with_basics({"policy": {"upstreams": OPENAI, "store": {"path": "/tmp"}}}),
        "policy.store is written by the chart",
    ),
    "interception for others": (crm({}, intercept=True), "intercept needs mode: sidecar"),
    "a second policy": (with_basics({"files": {"seawall.yaml": ""}}), "cannot hold seawall.yaml"),
    "drain past grace": (with_basics({"shutdown": {"drainSeconds": 26}}), "is above"),
    "a volume for replicas": (with_basics({"shared": {"replicas": 2}}), "one shared replica"),
    "a volume for sidecars": (with_basics({"mode": "sidecar"}), "one shared replica"),
    "Redis with no key": (with_basics({"store": {**REDIS, "keyFrom": {}}}), "needs store.redis"),
    "Redis unused": (with_basics({"store": {**REDIS, "type": "none"}}), "is not redis"),
    "a queue": (crm({"store": {"type": "none"}}, queue={}), "uses queue"),
    "a queue on a route": (crm(STORELESS, queue=False, routes=[route(queue={})]), "uses queue"),
    "a queue on a lone route": (crm(STORELESS, routes=route(queue={})), "uses queue"),
    "a queue by default": (defaults(STORELESS, queue={}), "uses queue"),
    "a queue in a preset": (preset({"routes": [route(queue={})]}), "uses queue"),
    "dead letters": (crm(STORELESS, dead_letter=True), "uses dead_letter"),
    "dedupe": (crm(REPLICAS, dedupe={"window": "1m"}), "uses dedupe"),
    "keys": (crm(REPLICAS, idempotency={"handled_by": "seawall"}), KEYS),
    "keys by a preset": (crm(STORELESS, provider="twilio"), KEYS),
    "keys off in too weak a layer": (
        defaults(STORELESS, {"provider": "twilio"}, idempotency=False),
        KEYS,
    ),
    "keys taken from the provider": (
        crm(STORELESS, provider="stripe", routes=[route(idempotency={"handled_by": "seawall"})]),
        KEYS,
    ),
    "an unseen preset": (crm(STORELESS, provider="./other.yaml"), "is not among `files`"),
    "a limit": (crm(REPLICAS, rate_limit=LIMIT), "multiplied"),
    "one limit of two": (
        crm(STORELESS, rate_limit=[{**LIMIT, "scope": "replica"}, LIMIT]),
        "multi",
    ),
    "a shared port on loopback": (crm({}, listen="127.0.0.1:7412"), "must be 0.0.0.0:PORT"),
    "a sidecar's port in the open": (crm(STORELESS, listen="0.0.0.0:7412"), "127.0.0.1:PORT"),
    "a port twice": (crm({}, listen="0.0.0.0:7411"), "used twice"),
    "rules with no runbooks": (
        with_basics({"monitoring": {"rules": {"enabled": True}}}),
        "runbookUrl is required",
    ),
    "a digest with no source": (
        with_basics({"monitoring": {"digest": {"enabled": True}}}),
        "prometheusUrl is required",
    ),
    "a PodMonitor with no pods": ({**with_basics(EVERYTHING), "mode": "monitoring"}, "has no pods"),
}

ACCEPTED = {
    "a plain service": crm(STORELESS),
    "keys switched off": crm(STORELESS, provider="twilio", idempotency=False),
    "keys left to the provider": crm(REPLICAS, provider="stripe", idempotency={"ttl": "1h"}),
    "a default switched off": defaults(STORELESS, {**CRM, "queue": "off"}, queue={}),
    "a preset's route switched off": preset({"routes": [route(queue={})]}, queue=False),
    "a limit for each replica": crm(REPLICAS, rate_limit={**LIMIT, "scope": "replica"}),
    "a limit on one replica": crm({"store": {"type": "none"}}, rate_limit=LIMIT),
    "all on a volume": crm({}, provider="twilio", queue={}, dedupe={"window": "1m"}),
    "all on Redis": crm({"mode": "sidecar", "store": REDIS}, queue={}, rate_limit=LIMIT),
    "IPv6": crm({"bindAddress": "[::]"}, listen="[::]:7412"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refuses(name):
    values, reason = REFUSED[name]
    result = template(values)
    assert result.returncode != 0
    assert reason in result.stderr


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepts(name, tmp_path):
    assert_passes_check(objects(template(ACCEPTED[name])), tmp_path)


def test_the_chart_knows_what_each_built_in_preset_needs():
    presets = sorted((ROOT / "policies/providers").glob("*.yaml"))
    assert presets
    for file in presets:
        text = file.read_text()
        for base in re.findall(r"^extends: ([\w-]+)", text, re.M):
            text += file.with_stem(base).read_text()
        assert not re.search(r"^\s*(queue|dead_letter|dedupe|rate_limit):", text, re.M), file
        refused = KEYS in template(crm(STORELESS, provider=file.stem)).stderr
        assert refused == ("handled_by: seawall" in text), file
