"""Each alert under `promtool test rules`: stories in which it fires, and ones in which it must not.

A story is a list of series, each told in spans of minutes and scraped every 30 seconds.
"""

import re
import subprocess
from collections import namedtuple

import pytest
import yaml

from harness import ROOT

RULES = ROOT / "charts/seawall/files/rules.yaml"
ALERTS = {
    rule["alert"]: rule
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
    if "alert" in rule
}

GONE = None
RESTART = (0, GONE)
LONG_AGO = -86400


def gauge(name, *spans, pod=0, **labels):
    """Each span is (minutes, value)."""
    values = [value for minutes, value in spans for _ in range(int(minutes * 2))]
    labels = {"job": "seawall", "instance": f"pod-{pod}", **labels}
    selector = ",".join(f'{key.rstrip("_")}="{value}"' for key, value in labels.items())
    words = ("stale" if value is GONE else str(value) for value in values)
    return [{"series": f"{name}{{{selector}}}", "values": " ".join(words)}]


def counter(name, *spans, **labels):
    """Each span is (minutes, counts a minute). After GONE, it starts again from zero."""
    total, scrapes = 0, []
    for minutes, rate in spans:
        total = 0 if rate is GONE else total
        for _ in range(int(minutes * 2)):
            total += (rate or 0) / 2
            scrapes.append((0.5, GONE if rate is GONE else int(total)))
    return gauge(name, *scrapes, upstream="crm", **labels)


def calls(class_, *spans, pod=0):
    return counter("seawall_requests_total", *spans, class_=class_, route="default", pod=pod)


def busy(rate=1000):
    return calls("success", (90, rate))


def process(*spans, pod=0):
    """A scraped replica. Each span is (minutes, the second at which its process started)."""
    scraped = [(minutes, GONE if start is GONE else 1) for minutes, start in spans]
    return [
        *gauge("process_start_time_seconds", *spans, pod=pod),
        *gauge("seawall_policy_reload_ok", *scraped, pod=pod),
    ]


def fleet(replica, size=30):
    return [series for pod in range(size) for series in replica(pod)]


Case = namedtuple("Case", "alert story series firing_at quiet_at")


def fires(alert, story, series, at, quiet_at=()):
    return Case(alert, story, series, at, quiet_at)


def never(alert, story, series):
    return Case(alert, story, series, None, ())


def failure_rate(alert, over, under):
    """`over` and `under` are failures a minute, beside 1,000 successes."""
    for class_ in ("transient", "throttled", "critical"):
        failing = busy() + calls(class_, (10, 0), (10, over), (20, 0))
        yield fires(alert, f"{class_} errors", failing, at=17.5, quiet_at=(14, 30))
    for class_ in ("permanent", "business"):
        yield never(alert, f"{class_} errors", busy() + calls(class_, (30, 500)))
    yield never(alert, "just under", busy() + calls("transient", (30, under)))
    yield never(alert, "hang-ups", busy() + counter("seawall_cancelled_total", (30, 500)))
    yield never(alert, "a blip", busy() + calls("transient", (10, 0), (2, 5000), (20, 0)))
    bursts = calls("transient", *[(3.5, 0), (0.5, 10 * over)] * 8)
    yield fires(alert, "short bursts, again and again", busy() + bursts, at=16)
    yield never(alert, "no calls", busy(0) + calls("transient", (30, 0)))
    yield never(
        alert, "a few failures when quiet", busy(0) + calls("transient", (12, 0.25), (20, 0))
    )
    yield fires(alert, "quiet and all failing", busy(0) + calls("transient", (40, 0.4)), at=25)
    yield never(alert, "a restart", busy() + calls("transient", (1, 900), (9, 0), RESTART, (20, 0)))
    healthy = fleet(lambda pod: calls("success", (30, 1000 / 30), pod=pod))
    yield never(alert, "one bad replica of many", healthy + calls("transient", (30, under)))
    thin = fleet(lambda pod: calls("transient", (pod % 5, 0), (30, 0.2), pod=pod))
    yield fires(alert, "each replica fails rarely", busy(100) + thin, at=20)


def slowness():
    def latency(fast, slow, slow_after=5):
        """`slow` is spans of calls that take 5 to 10 s, beside `fast` quick ones a minute."""
        both = [(minutes, rate + fast) for minutes, rate in slow]
        buckets = {"1": [(40, fast)], "5": [(40, fast)], "10": both, "+Inf": both}
        name = "seawall_request_duration_seconds_bucket"
        series = [one for le, spans in buckets.items() for one in counter(name, *spans, le=le)]
        limit = gauge("seawall_slow_after_seconds", (40, slow_after), upstream="crm")
        return series + limit + calls("success", *both)

    alert = "SeawallUpstreamSlow"
    spell = [(10, 0), (10, 40), (20, 0)]
    yield fires(alert, "4% slow", latency(1000, spell), at=17, quiet_at=(14, 30))
    yield fires(alert, "quiet and all slow", latency(0, [(40, 0.4)]), at=25)
    yield never(alert, "0.5% slow", latency(1000, [(40, 5)]))
    yield never(alert, "slow_after is off", latency(1000, spell, slow_after=GONE))
    yield never(alert, "slow_after is higher", latency(1000, spell, slow_after=30))
    yield never(alert, "a blip", latency(1000, [(10, 0), (2, 500), (28, 0)]))
    yield never(alert, "a few when quiet", latency(0, [(10, 0), (9, 0.35), (21, 0)]))


def single_count(alert, name, **labels):
    def count(*spans, pod=0):
        return gauge(name, *spans, upstream="crm", pod=pod, **labels)

    old = process((60, LONG_AGO))
    yield fires(alert, "one more", old + count((10, 3), (50, 4)), at=10, quiet_at=(9.5, 26))
    yield fires(alert, "first appears at 1", old + count((10, GONE), (50, 1)), 10, (9.5, 26))
    new = process((10, GONE), (50, 590))
    yield fires(alert, "before the first scrape", new + count((10, GONE), (50, 1)), 10, (26,))
    restarted = process((10, LONG_AGO), (50, 590))
    yield fires(alert, "1 before and after a restart", restarted + count((60, 1)), 10, (9.5, 26))
    again = count((10, 1), (10, GONE), (40, 1))
    yield fires(alert, "again, well after a restart", restarted + again, at=20, quiet_at=(19.5,))
    many = fleet(lambda pod: process((60, LONG_AGO), pod=pod) + count((10, 0), (50, 1), pod=pod))
    yield fires(alert, "one alert for a fleet", many, at=10)
    yield never(alert, "an old count and a new Prometheus", old + count((60, 7)))
    yield never(alert, "a restart alone", restarted + count((10, 7), (50, 0)))
    gap = process((10, LONG_AGO), (7, GONE), (43, LONG_AGO)) + count((10, 7), (7, GONE), (43, 7))
    yield never(alert, "missed scrapes", gap)


def critical_errors():
    def errors(*spans, pod=0):
        return gauge("seawall_critical_errors", *spans, upstream="crm", rule="key", pod=pod)

    alert, lasting = "SeawallCriticalError", [(10, GONE), (5, 1), (45, GONE)]
    yield fires(alert, "no success follows", errors(*lasting), at=10.5, quiet_at=(10, 26))
    yield fires(alert, "one alert for a fleet", fleet(lambda pod: errors(*lasting, pod=pod)), 10.5)
    yield never(alert, "it passes by itself", errors((10, GONE), (0.5, 1), (49, GONE)))


def other_counts():
    old = process((60, LONG_AGO))
    refused = counter("seawall_shielded_total", (60, 9), reason="circuit_open")
    yield never("SeawallBulkheadExhausted", "other refusals", old + refused)


def unrouted_calls():
    def count(*spans, code="unknown_upstream"):
        return gauge("seawall_unrouted_total", *spans, code=code)

    alert, old = "SeawallUnroutedCalls", process((60, LONG_AGO))
    yield fires(alert, "one call", old + count((10, 0), (50, 1)), at=10, quiet_at=(9.5, 26))
    new = process((10, GONE), (50, 590))
    yield fires(alert, "before the first scrape", new + count((10, GONE), (50, 1)), 10, (26,))
    yield never(alert, "an old count and a new Prometheus", old + count((60, 7)))
    yield never(alert, "a job that has expired", old + count((10, 1), (50, 9), code="not_found"))


def stuck_breaker():
    def breaker(*closed, page="true", pod=0):
        return [
            *gauge("seawall_breaker_state", *closed, upstream="crm", state="closed", pod=pod),
            *gauge("seawall_upstream_info", (60, 1), upstream="crm", page=page, pod=pod),
        ]

    alert = "SeawallBreakerStuckOpen"
    stuck = [(5, 1), (5, 0), (5, 1)]
    yield fires(alert, "stuck", breaker(*stuck), at=7, quiet_at=(6.5, 10))
    yield fires(alert, "one alert for a fleet", fleet(lambda pod: breaker(*stuck, pod=pod)), at=7)
    yield never(alert, "not marked to page", breaker(*stuck, page="false"))
    yield never(alert, "closes in between", breaker(*[(0.5, 1), (1.5, 0)] * 5, (5, 1)))
    yield never(alert, "the replica ends while open", breaker((5, 1), (1, 0), (9, GONE)))
    in_turn = fleet(lambda pod: breaker((pod + 1, 1), (1.5, 0), (9, 1), pod=pod))
    yield never(alert, "replicas open briefly in turn", in_turn)


def availability():
    alert = "SeawallDown"
    yield fires(alert, "no answer", gauge("up", (5, 1), (5, 0), (60, 1)), 7, quiet_at=(6.5, 10))
    yield fires(alert, "no target", gauge("up", (5, 1), (60, GONE)), at=7, quiet_at=(6.5,))
    yield fires(alert, "a PodMonitor's job", gauge("up", (9, 0), job="shop/shop-seawall"), at=2)
    rollout = fleet(lambda pod: gauge("up", (pod + 1, 1), (1.5, 0), (60, 1), pod=pod))
    yield never(alert, "a rollout", rollout)
    yield never(alert, "another job", gauge("up", (61, 1)) + gauge("up", (61, 0), job="crm"))

    for alert, name in [
        ("SeawallStoreDown", "seawall_store_up"),
        ("SeawallReloadFailed", "seawall_policy_reload_ok"),
    ]:
        all_bad = fleet(lambda pod, name=name: gauge(name, (5, 1), (5, 0), (5, 1), pod=pod))
        yield fires(alert, "one alert for a fleet", all_bad, at=6, quiet_at=(5.5, 10))
        yield never(alert, "a moment", gauge(name, (5, 1), (0.5, 0), (9, 1)))
    yield never("SeawallStoreDown", "no store", process((60, LONG_AGO)))

    alert, name = "SeawallStoreLostData", "seawall_store_data_loss_timestamp_seconds"
    lost = fleet(lambda pod: gauge(name, (5, GONE), (30, 5 * 60), pod=pod))
    yield fires(alert, "one alert for a fleet", lost, at=5, quiet_at=(4.5, 21))
    yield never(alert, "an old loss", gauge(name, (30, LONG_AGO)))


def dead_letters():
    def letters(upstream, *spans, pod=0):
        return gauge("seawall_dead_letters", *spans, upstream=upstream, pod=pod)

    alert = "SeawallDeadLetters"
    two = letters("crm", (20, 60)) + letters("sms", (5, 40), (5, 41), (10, 0))
    yield fires(alert, "101 over two upstreams", two, at=5, quiet_at=(4.5, 10))
    yield never(alert, "a shared store", fleet(lambda pod: letters("crm", (20, 99), pod=pod)))


def unknown_outcomes():
    def listed(*spans, pod=0):
        return gauge("seawall_unknown_outcomes", *spans, upstream="sms", pod=pod)

    alert = "SeawallUnknownOutcomes"
    yield fires(alert, "one, until resolved", listed((5, 0), (20, 1), (9, 0)), 7, (6.5, 25))
    shared = fleet(lambda pod: listed((20, 3), pod=pod))
    yield fires(alert, "one alert for a fleet", shared, at=3)
    yield never(alert, "soon settled", listed((5, 0), (1.5, 4), (20, 0)))


def dying_calls():
    def dead(*spans):
        return counter("seawall_queue_dead_total", *spans) + calls("permanent", *spans)

    alert = "SeawallQueuedCallsDying"
    yield fires(alert, "a batch", dead((10, 0), (0.5, 240), (30, 0)), at=11, quiet_at=(9, 27))
    yield never(alert, "1% of a busy queue", busy() + dead((30, 10)))
    yield never(alert, "two on a quiet one", dead((10, 0), (1, 2), (20, 0)))


def throttling():
    def throttles(*spans):
        return counter("seawall_attempts_total", *spans, class_="throttled", rule="status_429")

    alert = "SeawallThrottled"
    yield fires(alert, "by the provider", busy() + throttles((30, 50), (30, 0)), 17, (14, 45))
    own = counter("seawall_shielded_total", (30, 50), reason="rate_limited")
    yield fires(alert, "by seawall", busy() + own, at=17)
    yield never(alert, "a spell", busy() + throttles((5, 0), (8, 500), (30, 0)))
    yield never(alert, "a trickle", busy() + throttles((60, 5)))


def permanent_errors():
    alert = "SeawallPermanentErrorsJumped"
    jump = busy() + calls("permanent", (40, 10), (10, 100), (20, 10))
    yield fires(alert, "1% to 9%", jump, at=48, quiet_at=(44, 56))
    yield fires(alert, "from none", busy() + calls("permanent", (40, 0), (20, 50)), at=50)
    yield never(alert, "always high", busy() + calls("permanent", (60, 300)))
    surge = calls("success", (40, 100), (20, 5000)) + calls("permanent", (40, 10), (20, 500))
    yield never(alert, "more traffic at the same share", surge)
    yield never(alert, "a few when quiet", busy(2) + calls("permanent", (40, 0), (20, 1)))


def new_kinds():
    def kind(*spans, pod=0, class_="permanent"):
        labels = {"upstream": "crm", "class_": class_, "rule": "status_410"}
        return gauge("seawall_attempts_total", *spans, pod=pod, **labels)

    alert = "SeawallNewErrorKind"
    old = process((60, LONG_AGO))
    yield fires(alert, "first appears at 1", old + kind((20, GONE), (40, 1)), 20, (19, 36))
    many = fleet(lambda pod: kind((20 + pod, GONE), (40, 1), pod=pod))
    yield fires(alert, "once for a fleet", old + many, at=25, quiet_at=(36, 50))
    yield never(alert, "a new Prometheus", old + kind((60, 5)))
    yield never(alert, "a success", old + kind((20, GONE), (40, 1), class_="success"))
    replaced = kind((10, 5), (50, GONE)) + kind((40, GONE), (20, 1), pod=1)
    yield never(alert, "known from a replica that is gone", old + replaced)


CASES = [
    *failure_rate("SeawallFailureRateHigh", over=22, under=18),
    *failure_rate("SeawallFailureRateElevated", over=6, under=4),
    *slowness(),
    *critical_errors(),
    *single_count("SeawallBulkheadExhausted", "seawall_shielded_total", reason="overloaded"),
    *single_count("SeawallBreakerOpened", "seawall_breaker_opened_total"),
    *other_counts(),
    *unrouted_calls(),
    *stuck_breaker(),
    *availability(),
    *dead_letters(),
    *unknown_outcomes(),
    *dying_calls(),
    *throttling(),
    *permanent_errors(),
    *new_kinds(),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.alert}: {case.story}")
def test_rule(case, tmp_path):
    def expect(count, alerts, minute):
        return {
            "expr": f"count({alerts}) or vector(0)",
            "eval_time": f"{int(minute * 60)}s",
            "exp_samples": [{"labels": "{}", "value": count}],
        }

    firing = f'ALERTS{{alertname="{case.alert}", alertstate="firing"}}'
    checks = [expect(0, firing, minute) for minute in case.quiet_at]
    if case.firing_at is None:
        checks.append(expect(0, f"last_over_time({firing}[2h])", 60))
    else:
        checks.append(expect(1, firing, case.firing_at))
    suite = {
        "rule_files": [str(RULES)],
        "evaluation_interval": "30s",
        "tests": [{"interval": "30s", "input_series": case.series, "promql_expr_test": checks}],
    }
    (tmp_path / "suite.yml").write_text(yaml.safe_dump(suite))
    subprocess.run(["promtool", "test", "rules", tmp_path / "suite.yml"], check=True)


def test_every_alert_is_shown_both_firing_and_not():
    assert {case.alert for case in CASES if case.firing_at is not None} == set(ALERTS)
    assert {case.alert for case in CASES if case.firing_at is None} == set(ALERTS)


def test_every_alert_links_to_its_own_runbook():
    runbooks = re.findall(r"^### (Seawall\w+)$", (ROOT / "docs/alerts.md").read_text(), re.M)
    assert sorted(runbooks) == sorted(ALERTS)
    for name, alert in ALERTS.items():
        assert alert["annotations"]["runbook_url"] == f"docs/alerts.md#{name.lower()}"
