"""One proxy set up for one measurement, with the checks that keep its figures honest."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from load import Load, Tally, call, flood
from machine import Cpu, Server, require
from proxies import KINDS, Plan, Upstreams
from upstream import Answer, Upstream

#: A measurement's results by column heading.
Figures = dict[str, float]


@dataclass(frozen=True)
class Bench:
    """The settings of one measurement."""

    proxy: str
    programs: dict[str, Path]
    core: int
    seconds: int
    folder: Path

    def within(self, name: str) -> "Bench":
        """For one of a scene's several rigs."""
        folder = self.folder / name.replace(" ", "-")
        folder.mkdir()
        return replace(self, folder=folder)

    def start_proxy(self, plan: Plan) -> Server:
        command = [self.programs[self.proxy], *KINDS[self.proxy].arguments(plan)]
        pinned = ["taskset", "--cpu-list", str(self.core)]
        return Server([*pinned, *command], plan.port, self.folder / f"{self.proxy}.log")


@dataclass(frozen=True)
class Rig:
    bench: Bench
    plan: Plan
    proxy: Server
    upstream: Upstream
    answer: Answer

    def check_one_call(self, load: Load) -> None:
        """wrk only counts statuses and bytes, so look at one answer whole."""
        answer, body = call(self.proxy.port, load)
        as_expected = (answer.status, body) == (self.answer.status, self.answer.body)
        require(as_expected, f"unexpected answer: {answer.status} {body[:300]!r}")

    def warm_up(self, load: Load, seconds: int = 1) -> None:
        self.check_one_call(load)
        flood(self.proxy.port, replace(load, rate=0), seconds, self.bench.folder)

    def measure(self, load: Load, *, shielded: bool = False, seconds: int = 0) -> tuple[Tally, Cpu]:
        """Runs the load. If `shielded`, the proxy must answer nearly all of it by itself."""
        cpu, before = self.proxy.cpu(), self.upstream.received()
        tally = flood(self.proxy.port, load, seconds or self.bench.seconds, self.bench.folder)
        cpu, after = self.proxy.cpu() - cpu, self.upstream.received()
        connections, sends = after[0] - before[0], after[1] - before[1]

        require(tally.calls > 0 and tally.broken == 0, f"calls went unanswered: {tally}")
        failures = tally.calls if self.answer.status >= 400 else 0
        require(tally.failures == failures, f"expected {failures} failures: {tally}")
        if shielded:
            require(sends < tally.calls / 20, f"{sends} calls reached the upstream: {tally}")
        else:
            # Calls still in flight at the end reach the upstream, but not wrk's count.
            once_each = tally.calls <= sends <= 1.01 * tally.calls + 2 * load.connections + 1
            require(once_each, f"{sends} calls reached the upstream: {tally}")
            require(tally.bytes >= tally.calls * len(self.answer.body), f"short answers: {tally}")
        if self.bench.proxy != "seawall":
            # A peer that reconnects is set up wrongly, and would flatter seawall.
            kept_alive = connections <= tally.calls / 100 + 2 * load.connections
            require(kept_alive, f"{connections} upstream connections were opened: {tally}")
        if load.rate:
            rate = tally.calls / tally.seconds
            require(rate > 0.85 * load.rate, f"only {rate:.0f} calls a second: {tally}")
        return tally, cpu


@contextmanager
def rigged(
    bench: Bench,
    answer: Answer,
    *,
    tls: bool = False,
    more_upstreams: Upstreams | None = None,
) -> Iterator[Rig]:
    with Upstream(bench.programs["nginx"], bench.folder, answer, tls=tls) as upstream:
        plan = Plan(
            bench.folder, upstream.port, upstream.ca_file, more_upstreams=more_upstreams or {}
        )
        with bench.start_proxy(plan) as proxy:
            yield Rig(bench, plan, proxy, upstream, answer)
