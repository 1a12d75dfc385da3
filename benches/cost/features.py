"""What each optional feature costs, on a small input and on a large one."""

import gzip
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPSConnection
from statistics import median

from load import Load
from machine import require
from payloads import KEY, PATH, chat_reply, chat_request, compact, varied_prose
from proxies import Plan, Upstreams, write_policy
from rig import Bench, Figures, Rig, rigged
from upstream import Answer
from wire import trusting

SIZES = {"1 KB": 1000, "100 KB": 100_000}
INTERCEPTED = "chat.test"
COMMAND_RUNS = 5


def _prompts(size: int) -> tuple[Load, Answer]:
    return Load(body=chat_request(size)), Answer(after_whole_request=size > SIZES["1 KB"])


def _answers(size: int) -> tuple[Load, Answer]:
    return Load(), Answer(body=chat_reply(varied_prose(size)))


def _zipped_answers(size: int) -> tuple[Load, Answer]:
    load, answer = _answers(size)
    return load, Answer(body=gzip.compress(answer.body), encoding="gzip")


def _texts(size: int) -> tuple[Load, Answer]:
    form = b"To=%2B15550100&From=%2B15550199&Body=" + b"High+tide%2C+low+wall" * (size // 21)
    headers = {"content-type": "application/x-www-form-urlencoded"}
    targets = [("/openai/2010-04-01/Accounts/AC1/Messages.json", KEY)]
    answer = Answer(201, compact({"sid": "SM1"}), after_whole_request=size > SIZES["1 KB"])
    return Load(body=form, headers=headers, targets=targets), answer


@dataclass(frozen=True)
class Feature:
    """The same traffic through the upstreams `off` and `on` of one process."""

    upstreams: Upstreams
    traffic: Callable[[int], tuple[Load, Answer]] = _prompts

    def __call__(self, bench: Bench) -> Figures:
        figures = {}
        for label, size in SIZES.items():
            load, answer = self.traffic(size)
            with rigged(bench.within(label), answer, more_upstreams=self.upstreams) as rig:
                rig.warm_up(_sent_to("on", load))
                for name in ("off", "on"):
                    tally, cpu = rig.measure(_sent_to(name, load))
                    figures[f"CPU µs, {label}, {name}"] = cpu.total / tally.calls * 1e6
        return figures


def _sent_to(upstream: str, load: Load) -> Load:
    path, key = load.targets[0]
    return replace(load, targets=[(path.replace("openai", upstream, 1), key)])


_COUNTED: Upstreams = {"off": {"usage": "off"}, "on": {}}
#: Every text is the same, so those that wrk leaves unanswered must not hold up the rest.
_TWILIO = {"provider": "twilio", "hold_repeats": "off"}

pool = Feature({"off": {}, "on": {"pool": ["off", "openai"]}})
hedge = Feature({"off": {}, "on": {"hedge": "on"}})
observe = Feature({"off": {}, "on": {"mode": "observe"}})
usage = Feature(_COUNTED, _answers)
zipped_usage = Feature(_COUNTED, _zipped_answers)
settle = Feature({"off": {**_TWILIO, "settle": "off"}, "on": {**_TWILIO}}, _texts)


def _one_by_one(rig: Rig, connection: HTTPConnection, path: str, load: Load) -> float:
    """CPU µs a call. wrk cannot open a tunnel, so seawall is mostly idle here."""
    calls, cpu, end = 0, rig.proxy.cpu(), time.monotonic() + rig.bench.seconds
    while time.monotonic() < end:
        connection.request("POST", path, load.body, {"authorization": KEY, **load.headers})
        require(connection.getresponse().read() == rig.answer.body, "unexpected answer")
        calls += 1
    connection.close()
    return (rig.proxy.cpu() - cpu).total / calls * 1e6


def intercept(bench: Bench) -> Figures:
    figures: Figures = {}
    inner_path = PATH.removeprefix("/openai")
    for label, size in SIZES.items():
        load, answer = _prompts(size)
        upstreams: Upstreams = {"on": {"intercept": [INTERCEPTED]}}
        with rigged(bench.within(label), answer, more_upstreams=upstreams) as rig:
            rig.check_one_call(load)
            tls = trusting(rig.bench.folder / "seawall/ca/ca.pem")
            tunnel = HTTPSConnection("127.0.0.1", rig.proxy.port, timeout=60, context=tls)
            tunnel.set_tunnel(INTERCEPTED)
            direct = HTTPConnection("127.0.0.1", rig.proxy.port, timeout=60)
            closing = replace(load, headers={**load.headers, "connection": "close"})
            figures |= {
                f"CPU µs, {label}, off": _one_by_one(rig, direct, PATH, load),
                f"CPU µs, {label}, on": _one_by_one(rig, tunnel, inner_path, load),
                f"{label}, a tunnel each": _one_by_one(rig, tunnel, inner_path, closing),
            }
    return figures


def _milliseconds(bench: Bench, *arguments: str) -> float:
    times, environment = [], {"XDG_STATE_HOME": str(bench.folder), "PATH": "/usr/bin:/bin"}
    for _ in range(COMMAND_RUNS):
        start = time.perf_counter()
        command = [str(bench.programs["seawall"]), *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        times.append((time.perf_counter() - start) * 1e3)
        require(done.returncode == 0, f"{arguments[0]} failed: {done.stderr[-500:]}")
    return median(times)


def commands(bench: Bench, *, large: tuple[Upstreams, Load]) -> Figures:
    figures = {}
    for label, (upstreams, load) in {"small": ({}, Load()), "large": large}.items():
        with rigged(bench.within(label), Answer(), more_upstreams=upstreams) as rig:
            rig.warm_up(load)
            admin = f"--admin={rig.plan.admin_port}"
            figures[f"`report` ms, {label} policy"] = _milliseconds(rig.bench, "report", admin)
        intercepting: Upstreams = {**upstreams, "on": {"intercept": [INTERCEPTED]}}
        policy = write_policy(Plan(bench.folder, rig.upstream.port, more_upstreams=intercepting))
        took = _milliseconds(bench, "exec", str(policy), "--", "true")
        figures[f"`exec -- true` ms, {label} policy"] = took
    return figures
