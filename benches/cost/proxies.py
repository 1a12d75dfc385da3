"""The proxies under test.

seawall runs as shipped. The others do the least that a proxy can: one worker, kept-alive upstream
connections, no access log, no retries and no rewriting of the path.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from machine import free_port

Command = list[str | Path]
#: The keys of each upstream, by its name.
Upstreams = dict[str, dict[str, object]]


@dataclass(frozen=True)
class Plan:
    """What one proxy is to do for one measurement."""

    folder: Path
    upstream_port: int
    #: The certificate to trust, when the upstream speaks TLS.
    ca_file: Path | None = None
    #: nginx and HAProxy allocate for this many callers at start.
    connections: int = 64
    unbuffered: bool = False
    #: seawall only: upstreams beside `openai`, each with that preset and these further keys.
    more_upstreams: Upstreams = field(default_factory=dict)
    port: int = field(default_factory=free_port)
    admin_port: int = field(default_factory=free_port)

    def write(self, name: str, text: str) -> Path:
        draft = self.folder / f"{name}.draft"
        draft.write_text(text)
        return draft.replace(self.folder / name)


def write_policy(plan: Plan) -> Path:
    scheme = "https" if plan.ca_file else "http"
    shared: dict[str, object] = {
        "provider": "openai",
        "url": f"{scheme}://127.0.0.1:{plan.upstream_port}",
        **({"tls": {"ca_file": str(plan.ca_file)}} if plan.ca_file else {}),
    }
    more = {
        name: keys if "pool" in keys else shared | keys
        for name, keys in plan.more_upstreams.items()
    }
    policy = {
        "listen": f"127.0.0.1:{plan.port}",
        "admin": {"listen": f"127.0.0.1:{plan.admin_port}"},
        "upstreams": {"openai": shared, **more},
    }
    return plan.write("policy.yaml", json.dumps(policy, indent=1))


def seawall_arguments(plan: Plan) -> Command:
    return ["run", write_policy(plan)]


def nginx_config(connections: int, http: str) -> str:
    """One process with no master, so that its /proc entry is the whole of nginx."""
    temp_paths = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    return f"""
        daemon off;
        master_process off;
        pid nginx.pid;
        error_log stderr;
        events {{ worker_connections {connections}; }}
        http {{
            access_log off;
            keepalive_requests 1000000000;
            client_max_body_size 0;
            # Requests stay in memory, as in seawall, and not in a temporary file.
            client_body_buffer_size 8m;
            {" ".join(f"{name}_temp_path temp;" for name in temp_paths)}
            {http}
        }}
    """


def nginx_arguments(plan: Plan) -> Command:
    tls = f"""
        proxy_ssl_protocols TLSv1.3;
        proxy_ssl_verify on;
        proxy_ssl_name localhost;
        proxy_ssl_trusted_certificate {plan.ca_file};
    """
    http = f"""
        upstream provider {{
            server 127.0.0.1:{plan.upstream_port};
            keepalive {plan.connections};
            keepalive_requests 1000000000;
        }}
        server {{
            listen 127.0.0.1:{plan.port};
            location / {{
                proxy_pass {"https" if plan.ca_file else "http"}://provider;
                proxy_http_version 1.1;
                proxy_set_header Connection "";
                proxy_buffering {"off" if plan.unbuffered else "on"};
                proxy_buffers 8 32k;
                proxy_max_temp_file_size 0;
                {tls if plan.ca_file else ""}
            }}
        }}
    """
    config = plan.write("nginx.conf", nginx_config(3 * plan.connections + 64, http))
    return ["-p", plan.folder, "-c", config]


def haproxy_arguments(plan: Plan) -> Command:
    tls = f"ssl verify required verifyhost localhost ca-file {plan.ca_file}"
    config = f"""
        global
            nbthread 1
            # HAProxy closes idle upstream connections once they are a fifth of its descriptors.
            maxconn {plan.connections + 1024}
        defaults
            mode http
            timeout connect 5s
            timeout client 10m
            timeout server 10m
        listen provider
            bind 127.0.0.1:{plan.port}
            http-reuse always
            {"option http-no-delay" if plan.unbuffered else ""}
            server provider 127.0.0.1:{plan.upstream_port} {tls if plan.ca_file else ""}
    """
    return ["-db", "-f", plan.write("haproxy.cfg", config.rstrip() + "\n")]


def envoy_arguments(plan: Plan) -> Command:
    def address(port: int) -> dict[str, object]:
        return {"address": {"socket_address": {"address": "127.0.0.1", "port_value": port}}}

    def extension(kind: str, **settings: object) -> dict[str, object]:
        url = f"type.googleapis.com/envoy.extensions.{kind}"
        return {"name": kind, "typed_config": {"@type": url, **settings}}

    route = {"match": {"prefix": "/"}, "route": {"cluster": "provider", "timeout": "0s"}}
    manager = extension(
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="bench",
        generate_request_id=False,
        route_config={"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        http_filters=[extension("filters.http.router.v3.Router", dynamic_stats=False)],
    )
    limits = ("max_connections", "max_pending_requests", "max_requests")
    cluster: dict[str, object] = {
        "name": "provider",
        "circuit_breakers": {"thresholds": [dict.fromkeys(limits, 1_000_000)]},
        "load_assignment": {
            "cluster_name": "provider",
            "endpoints": [{"lb_endpoints": [{"endpoint": address(plan.upstream_port)}]}],
        },
    }
    if plan.ca_file:
        cluster["transport_socket"] = extension(
            "transport_sockets.tls.v3.UpstreamTlsContext",
            common_tls_context={
                "tls_params": {"tls_maximum_protocol_version": "TLSv1_3"},
                "validation_context": {"trusted_ca": {"filename": str(plan.ca_file)}},
            },
        )
    listener = {**address(plan.port), "filter_chains": [{"filters": [manager]}]}
    resources = {"static_resources": {"listeners": [listener], "clusters": [cluster]}}
    config = plan.write("envoy.json", json.dumps(resources))
    return ["-c", config, "--concurrency", "1", "--disable-hot-restart", "--log-level", "error"]


@dataclass(frozen=True)
class Kind:
    arguments: Callable[[Plan], Command]
    version_flag: str


KINDS = {
    "seawall": Kind(seawall_arguments, "--version"),
    "nginx": Kind(nginx_arguments, "-v"),
    "haproxy": Kind(haproxy_arguments, "-v"),
    "envoy": Kind(envoy_arguments, "--version"),
}
