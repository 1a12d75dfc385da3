"""The scenes. Each starts a fresh proxy, warms it up, and measures one kind of work."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import features
from load import Load, Tally, call
from machine import require, wait_until
from payloads import KEY, PATH, chat_request, error_reply, request_with_tools
from proxies import Upstreams, write_policy
from rig import Bench, Figures, Rig, rigged
from streams import streams
from upstream import Answer

STEADY_RATE = 5000
UPSTREAMS, ROUTES, CREDENTIALS = 200, 50, 100_000


def _cost_of_a_call(rig: Rig, load: Load, *, warm_up: int = 1, shielded: bool = False) -> Figures:
    rig.warm_up(load, warm_up)
    tally, cpu = rig.measure(load, shielded=shielded)
    return {
        "CPU µs a call": cpu.total / tally.calls * 1e6,
        "of which user": cpu.user / tally.calls * 1e6,
        "Calls a second": tally.calls / tally.seconds,
        "Peak MiB": rig.proxy.status("VmHWM") / 1024,
    }


def _cost_of_a_byte(bench: Bench, load: Load, answer: Answer) -> Figures:
    with rigged(bench, answer) as rig:
        rig.warm_up(load)
        tally, cpu = rig.measure(load)
        megabytes = (tally.bytes + tally.calls * len(load.body)) / 1e6
        return {
            "CPU µs a MB": cpu.total / megabytes * 1e6,
            "of which user": cpu.user / megabytes * 1e6,
            "MB a second": megabytes / tally.seconds,
            "Peak MiB": rig.proxy.status("VmHWM") / 1024,
        }


def chat(bench: Bench, *, tls: bool = False) -> Figures:
    with rigged(bench, Answer(), tls=tls) as rig:
        return _cost_of_a_call(rig, Load())


def latency(bench: Bench) -> Figures:
    load = Load(rate=STEADY_RATE)
    with rigged(bench, Answer()) as rig:
        rig.warm_up(load)
        tally, cpu = rig.measure(load)
        return {
            "p50 µs": tally.p50,
            "p99 µs": tally.p99,
            "CPU µs a call": cpu.total / tally.calls * 1e6,
        }


def prompt(bench: Bench, *, size: int, connections: int) -> Figures:
    load = Load(body=chat_request(size), connections=connections)
    return _cost_of_a_byte(bench, load, Answer(after_whole_request=True))


def tool_schemas(bench: Bench) -> Figures:
    load = Load(body=request_with_tools(260))
    return _cost_of_a_byte(bench, load, Answer(after_whole_request=True))


def download(bench: Bench) -> Figures:
    load = Load("GET", b"", targets=[("/openai/v1/files/file-1/content", KEY)], connections=4)
    answer = Answer(body=bytes(50_000_000), content_type="application/octet-stream")
    return _cost_of_a_byte(bench, load, answer)


def open_breaker(bench: Bench) -> Figures:
    with rigged(bench, Answer(503, error_reply("server_error", "server_is_overloaded"))) as rig:
        # The calls that open the breaker first sit through their retries.
        return _cost_of_a_call(rig, Load(), warm_up=5, shielded=True)


def remembered(bench: Bench) -> Figures:
    with rigged(bench, Answer(429, error_reply("insufficient_quota", "insufficient_quota"))) as rig:
        return _cost_of_a_call(rig, Load(), shielded=True)


def error_flood(bench: Bench) -> Figures:
    with rigged(bench, Answer(400, error_reply("invalid_request_error", "invalid_value"))) as rig:
        return _cost_of_a_call(rig, Load())


def _large_policy() -> tuple[Upstreams, Load]:
    """Upstreams, and a load that visits every route of each."""
    routes = [
        {"name": f"task-{r}", "match": f"POST /v1/teams/{{team}}/task-{r}", "effect": "none"}
        for r in range(ROUTES)
    ]
    names = [f"service-{u}" for u in range(UPSTREAMS)]
    targets = [(f"/{name}/v1/teams/7/task-{r}", KEY) for r in range(ROUTES) for name in names]
    return {name: {"routes": routes} for name in names}, Load(targets=targets)


def many_routes(bench: Bench, *, in_use: int = UPSTREAMS * ROUTES) -> Figures:
    upstreams, load = _large_policy()
    load = replace(load, targets=load.targets[:in_use])
    with rigged(bench, Answer(), more_upstreams=upstreams) as rig:
        return _cost_of_a_call(rig, load, warm_up=2)


def many_credentials(bench: Bench) -> Figures:
    load = Load(targets=[(PATH, f"{KEY[:-6]}{n:06}") for n in range(CREDENTIALS)])
    with rigged(bench, Answer()) as rig:
        return _cost_of_a_call(rig, load, warm_up=5)


def _scrape(rig: Rig) -> None:
    answer, page = call(rig.plan.admin_port, Load("GET", b"", targets=[("/metrics", KEY)]))
    last_route = f'route="task-{ROUTES - 1}"'.encode()
    require(answer.status == 200 and last_route in page, f"unexpected metrics: {page[:300]!r}")


def _reload(rig: Rig) -> None:
    write_policy(replace(rig.plan, more_upstreams={**rig.plan.more_upstreams, "added": {}}))
    load = Load(targets=[("/added/v1/chat/completions", KEY)])
    wait_until(lambda: call(rig.proxy.port, load)[0].status == 200, "the reload", every=0.05)


def _during(rig: Rig, load: Load, chore: Callable[[Rig], None]) -> tuple[Tally, float]:
    """Runs the load with a chore in its midst; also gives the chore's seconds."""
    seconds = max(rig.bench.seconds, 8)
    with ThreadPoolExecutor() as pool:
        measuring = pool.submit(rig.measure, load, seconds=seconds)
        time.sleep(1)
        start = time.perf_counter()
        chore(rig)
        took = time.perf_counter() - start
        require(not measuring.done(), "the load ended first: raise --seconds")
        return measuring.result()[0], took


def scrape_and_reload(bench: Bench) -> Figures:
    upstreams, load = _large_policy()
    load = replace(load, rate=STEADY_RATE)
    with rigged(bench, Answer(), more_upstreams=upstreams) as rig:
        rig.warm_up(load, 2)
        undisturbed, _ = _during(rig, load, lambda _: None)
        scraped, scrape = _during(rig, load, _scrape)
        reloaded, reload = _during(rig, load, _reload)
        return {
            "Slowest call, ms": undisturbed.max / 1e3,
            "with a scrape": scraped.max / 1e3,
            "with a reload": reloaded.max / 1e3,
            "Scrape, ms": scrape * 1e3,
            "Edit to effect, ms": reload * 1e3,
        }


def _open_store(rig: Rig) -> None:
    write = Load(headers={"idempotency-key": "first"}, targets=[("/openai/v1/batches", KEY)])
    rig.check_one_call(write)
    is_open = (rig.bench.folder / "seawall").is_dir()
    require(is_open or rig.bench.proxy != "seawall", "a keyed write did not open the store")


def footprint(bench: Bench) -> Figures:
    load = Load()
    with rigged(bench, Answer()) as rig:
        rig.check_one_call(load)
        ready = time.perf_counter() - rig.proxy.started
        at_start = rig.proxy.status("VmRSS")
        rig.measure(load)
        peak, threads = rig.proxy.status("VmHWM"), rig.proxy.status("Threads")
        # Let the load's connections close before counting.
        time.sleep(1)
        wake_ups = rig.proxy.wake_ups()
        time.sleep(bench.seconds)
        wake_ups = rig.proxy.wake_ups() - wake_ups
        _open_store(rig)
        rig.measure(load)
        return {
            "Start to first answer, ms": ready * 1e3,
            "MiB at start": at_start / 1024,
            "Peak MiB": peak / 1024,
            "after a keyed write": rig.proxy.status("VmHWM") / 1024,
            "Threads": threads,
            "Idle wake-ups a second": wake_ups / bench.seconds,
        }


@dataclass(frozen=True)
class Scene:
    title: str
    run: Callable[[Bench], Figures]
    #: False for work that only seawall does. That is compared with its own `chat`.
    with_peers: bool = True


SCENES = {
    "chat": Scene("1 KB chat calls, 64 connections", chat),
    "chat-tls": Scene("1 KB chat calls to a TLS upstream", partial(chat, tls=True)),
    "latency": Scene(f"Latency at {STEADY_RATE:,} calls a second", latency),
    "prompt-100kb": Scene(
        "100 KB prompts, 64 connections", partial(prompt, size=100_000, connections=64)
    ),
    "prompt-5mb": Scene(
        "5 MB prompts, 8 connections", partial(prompt, size=5_000_000, connections=8)
    ),
    "prompt-tools": Scene("100 KB of tool schemas, 64 connections", tool_schemas),
    "download": Scene("50 MB downloads, 4 connections", download),
    "streams": Scene("5,000 open event streams", streams),
    "open-breaker": Scene("Refusals by an open breaker", open_breaker, with_peers=False),
    "remembered": Scene("Remembered refusals", remembered, with_peers=False),
    "error-flood": Scene("A flood of logged 400s", error_flood, with_peers=False),
    "routes": Scene(
        f"{UPSTREAMS} upstreams of {ROUTES} routes, all in use", many_routes, with_peers=False
    ),
    "routes-few": Scene(
        "The same policy, with 20 of its upstreams in use",
        partial(many_routes, in_use=20),
        with_peers=False,
    ),
    "credentials": Scene(f"{CREDENTIALS:,} credentials", many_credentials, with_peers=False),
    "scrape-reload": Scene(
        f"A scrape and a reload of the large policy at {STEADY_RATE:,} calls a second",
        scrape_and_reload,
        with_peers=False,
    ),
    "footprint": Scene("Footprint on one core, 64 connections", footprint),
    "pool": Scene("A pool of two, by size of prompt", features.pool, with_peers=False),
    "hedge": Scene(
        "Hedging that is never due, by size of prompt", features.hedge, with_peers=False
    ),
    "observe": Scene("Observing, by size of prompt", features.observe, with_peers=False),
    "usage": Scene("Counting tokens, by size of answer", features.usage, with_peers=False),
    "usage-gzip": Scene("The same in gzipped answers", features.zipped_usage, with_peers=False),
    "settle": Scene("Texts that could be settled, by size", features.settle, with_peers=False),
    "intercept": Scene("Interception, one call at a time", features.intercept, with_peers=False),
    "commands": Scene(
        "`report` and `exec`, with one upstream and with the large policy",
        lambda bench: features.commands(bench, large=_large_policy()),
        with_peers=False,
    ),
}
