"""What a real Prometheus sees of an outage."""

import requests

from harness import Reply, wait_until


def test_the_breaker_is_scraped_through_closed_open_and_back(mock, seawall, prometheus):
    upstream = {**mock.upstream, "retry": {"attempts": 1}, "breaker": {"open_for": "2s"}}
    proxy = seawall({"upstreams": {"users": upstream}})
    server = prometheus(proxy.admin)

    def scraped():
        series = server.query('seawall_breaker_state{upstream="users"}')
        return {one["metric"]["state"]: one["value"][1] for one in series}

    def only(state):
        return {"closed": "0", "open": "0", "half_open": "0", state: "1"}

    def scraped_after_a_call():
        requests.get(f"{proxy.url}/users/7", timeout=30)
        return scraped()

    assert wait_until(scraped, "the first scrape", timeout=60) == only("closed")

    mock.on("GET /7", Reply(503))
    wait_until(lambda: scraped_after_a_call() == only("open"), "the breaker to open")

    mock.on("GET /7", Reply(200))
    wait_until(lambda: scraped_after_a_call() == only("closed"), "the breaker to close")
    assert requests.get(f"{proxy.url}/users/7", timeout=30).status_code == 200
