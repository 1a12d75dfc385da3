"""The status page, in Chromium."""

import re
import shutil
import time

import pytest
import requests
from playwright.sync_api import expect, sync_playwright

from harness import Reply, event_stream, wait_until

TRIPS = {"retry": {"attempts": 1}, "breaker": {"failures": 2, "open_for": "10m"}}
MARKUP = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """Fails its test on a script's error, a breach of the CSP or a request to another host."""
    faults = []

    def note_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def note_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "http://localhost:")):
            faults.append(request.url)

    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", note_message)
        page.on("request", note_request)
        yield page
    assert faults == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def confirm(page, name):
    page.get_by_role("dialog").get_by_role("button", name=name, exact=True).click()


def look_up(page, wanted):
    page.get_by_label("Look up a call").fill(wanted)
    page.keyboard.press("Enter")
    return page.locator("#call article")


def tile(page, name):
    return (
        page.locator(".figures > div", has=page.get_by_text(name, exact=True)).locator("dd").first
    )


def queue(proxy, path, **headers):
    accepted = requests.post(f"{proxy.url}/{path}", headers={"prefer": "respond-async", **headers})
    assert accepted.status_code == 202
    return accepted.json()["id"]


def test_it_shows_the_tokens_that_each_model_used(page, mock, seawall):
    mock.on("POST /*", Reply(200, {"usage": {"prompt_tokens": 5, "completion_tokens": 4000}}))
    proxy = seawall({"upstreams": {"llm": {"provider": "openai", **mock.upstream}}})
    requests.post(f"{proxy.url}/llm/v1/chat/completions", json={"model": MARKUP})
    page.goto(proxy.admin)
    cells = page.get_by_role("region", name="Tokens").get_by_role("cell")
    expect(cells).to_have_text([MARKUP, "5", "0", "0", "4,000", "0", "0", "0"])


def test_the_report_says_what_would_have_been_done_and_what_to_add(page, mock, seawall):
    mock.on("POST /*", Reply(429), Reply(200))
    proxy = seawall({"mode": "observe", "upstreams": {"texts": mock.upstream}})
    page.goto(proxy.admin)
    page.get_by_role("link", name="Report").click()
    expect(page.locator("#report")).to_contain_text("No calls yet.")

    for _ in range(3):
        requests.post(f"{proxy.url}/texts/send", data="Hi")
    expect(page.locator("#report")).to_contain_text("Would have retried 1 failed call.")
    expect(page.locator("#report").get_by_role("cell").first).to_have_text("dedupe: on")

    page.locator("#report").get_by_role("link", name="texts").click()
    press(page, "Switch off")
    expect(page.get_by_role("dialog")).to_contain_text("only observed are still sent")


def test_it_shows_the_time_to_first_token_once_there_are_streams(page, mock, seawall):
    mock.on("POST /*", Reply(), event_stream([b"data: 1\n\ndata: [DONE]\n\n"]))
    proxy = seawall({"upstreams": {"llm": {"provider": "openai", **mock.upstream}}})
    requests.post(f"{proxy.url}/llm/v1/chat/completions", json={})
    page.goto(proxy.admin)
    expect(page.locator(".figures")).to_contain_text("p50")
    expect(page.locator(".figures")).not_to_contain_text("First token")

    requests.post(f"{proxy.url}/llm/v1/chat/completions", json={"stream": True})
    expect(page.locator(".figures")).to_contain_text(re.compile(r"First token\D*\d"))


def test_it_leads_with_what_is_failing_why_and_what_is_done(page, mock, seawall):
    mock.on("POST /*", Reply(503))
    mock.on("GET /*", Reply())
    llm = {"provider": "openai", **mock.upstream, **TRIPS}
    proxy = seawall({"upstreams": {"crm": mock.upstream, "llm": llm}})
    requests.get(f"{proxy.url}/crm/users")
    page.goto(proxy.admin)
    expect(page.get_by_role("heading", name="All is well")).to_be_visible()

    for _ in range(3):
        requests.post(f"{proxy.url}/llm/v1/chat/completions", json={"model": MARKUP})
    expect(page).to_have_title("llm is failing · seawall")
    expect(page.locator("#upstream-list strong")).to_have_text(["llm", "crm"])
    expect(page.locator(".story")).to_contain_text("It answers 503 on chat.")
    expect(page.locator(".story")).to_contain_text(f"{MARKUP}, because 2 calls in a row failed")
    expect(page.locator(".story")).to_contain_text("1 call kept from the provider.")
    expect(page.get_by_role("region", name="Top errors")).to_contain_text("status_503")
    expect(page.get_by_role("img", name=re.compile("Calls a second.*transient"))).to_be_visible()
    expect(page.get_by_role("img", name=re.compile("Latency.*p99"))).to_be_visible()


def test_a_link_from_another_site_opens_its_upstream(page, mock, seawall):
    proxy = seawall({"upstreams": {"crm": mock.upstream, "mail": mock.upstream}})
    alert = f'<a href="{proxy.admin}/#upstream=mail">alert</a>'.encode()
    mock.on("GET /", Reply(body=alert, headers={"content-type": "text/html"}))
    page.goto(f"http://localhost:{mock.port}/")
    page.get_by_role("link").click()
    expect(page.locator("#upstream h2")).to_have_text("mail")


def test_a_token_and_the_keyboard_reach_the_kill_switch(page, mock, seawall):
    upstreams = dict.fromkeys(["crm", "mail", "sms"], mock.upstream)
    proxy = seawall({"admin": {"token": "sésame"}, "upstreams": upstreams})
    page.goto(proxy.admin)
    for token in "wrong", "sésame":
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type(token)
        page.keyboard.press("Enter")
        if token == "wrong":
            expect(page.get_by_role("alert")).to_have_text("That is not the admin token.")

    expect(page.locator("#upstream h2")).to_have_text("crm")
    page.keyboard.press("/")
    expect(page.get_by_label("Look up a call")).to_be_focused()
    for key in "Tab", "Tab", "ArrowDown":
        page.keyboard.press(key)
    expect(page.locator("#upstream h2")).to_have_text("mail")
    page.keyboard.press("Tab")
    for _ in range(2):
        page.wait_for_event("response", lambda response: "/history" in response.url)
    expect(page.get_by_role("button", name="Switch off")).to_be_focused()

    # Enter twice over lands on Cancel.
    for key in "Enter", "Enter":
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert proxy.logs(message="breaker switched") == []
    for key in "Enter", "Tab", "Enter":
        page.keyboard.press(key)
    expect(page.get_by_role("heading", name="mail is switched off")).to_be_visible()
    assert requests.get(f"{proxy.url}/mail/x").status_code == 503

    page.reload()
    press(page, "Back to auto")
    confirm(page, "Back to auto")
    expect(page.get_by_role("button", name="Switch off")).to_be_visible()
    assert requests.get(f"{proxy.url}/mail/x").status_code == 404


def test_a_key_pressed_in_the_frame_of_signing_in_is_not_lost(page, mock, seawall):
    proxy = seawall({"admin": {"token": "sesame"}, "upstreams": {"crm": mock.upstream}})
    page.goto(proxy.admin)
    page.get_by_label("Token").fill("sesame")
    page.locator("#upstreams").evaluate("""view => new MutationObserver(() => {
        const press = new KeyboardEvent("keydown", { key: "/", bubbles: true });
        document.activeElement.dispatchEvent(press);
    }).observe(view, { attributes: true })""")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Look up a call")).to_be_focused()


def test_a_failure_is_looked_up_by_its_id(page, mock, seawall):
    mock.on("POST /*", Reply(500, headers={"x-request-id": MARKUP}))
    proxy = seawall({"upstreams": {"crm": mock.upstream}})
    requests.post(f"{proxy.url}/crm/users", headers={"x-correlation-id": "order+7/a=b"})
    page.goto(proxy.admin)
    for wanted, words in [
        (" order+7/a=b ", ["It ended in 500 after 1 attempt", "may have acted", MARKUP]),
        (MARKUP, ["order+7/a=b"]),
        ("<b>none", ["unknown outcome has the id <b>none."]),
    ]:
        page.get_by_label("Look up a call").fill(wanted)
        page.keyboard.press("Enter")
        for text in words:
            expect(page.locator("#call")).to_contain_text(text)


def test_a_mistyped_base_url_is_a_failure_with_a_hint(page, mock, seawall):
    proxy = seawall({"upstreams": {"orders": mock.upstream}})
    requests.get(f"{proxy.url}/order/1", headers={"x-correlation-id": "lost"})
    page.goto(f"{proxy.admin}/#view=failures")
    expect(page.locator("#failure-list")).to_contain_text("no upstream")
    page.get_by_role("link", name="lost").click()
    expect(page.locator("#call")).to_contain_text("Did you mean /orders/?")


def test_dead_letters_are_filtered_read_replayed_and_deleted(page, mock, seawall):
    mock.on("POST /*", Reply(400, {"message": MARKUP}))
    mock.on("POST /lost", Reply(hang_up=True))
    kept = {**mock.upstream, "dead_letter": True}
    proxy = seawall({"upstreams": {"mail": kept, "sms": kept}})
    for path in ["mail/send"] * 60 + ["sms/lost", "sms/send"]:
        requests.post(f"{proxy.url}/{path}", json={"to": MARKUP}, auth=("user", "hunter2"))
    letters, rows = page.locator("#letter-list"), page.locator("#letter-list tbody tr")

    page.goto(proxy.admin)
    page.get_by_role("link", name=re.compile("^Dead letters")).click()
    expect(letters).to_contain_text("62 dead letters")
    page.get_by_role("link", name="Older").click()
    expect(rows).to_have_count(12)
    page.locator("#letter-filter").get_by_label("Upstream").fill("sms")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(2)

    press(page, "Read")
    expect(page.get_by_role("dialog")).to_contain_text("POST /send")
    expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
    expect(page.get_by_role("dialog")).not_to_contain_text("dXNlcjpodW50ZXIy")
    page.keyboard.press("Escape")

    mock.on("POST /*", Reply())
    press(page, "Replay all")
    confirm(page, "Replay")
    expect(page.locator("#toast")).to_contain_text("Queued 1 call again. Left 1")
    expect(rows).to_have_count(1)
    press(page, "Replay")
    confirm(page, "Replay anyway")
    wait_until(lambda: len(mock.requests) == 64, "both replays")
    assert sorted(request.path for request in mock.requests[62:]) == ["/lost", "/send"]

    page.get_by_role("link", name=re.compile("^Dead letters")).click()
    expect(letters).to_contain_text("60 dead letters")
    press(page, "Delete")
    confirm(page, "Delete")
    expect(letters).to_contain_text("59 dead letters")
    press(page, "Delete all")
    confirm(page, "Delete")
    expect(letters).to_contain_text("No dead letters.")
    assert len(mock.requests) == 64


def test_it_shows_a_refused_edit_and_says_when_seawall_is_gone(page, mock, seawall):
    proxy = seawall({"upstreams": {"crm": mock.upstream}})
    page.goto(proxy.admin)
    proxy.write_policy({"upstreams": {"crm": {**mock.upstream, "retyr": {}}}})
    expect(page.locator("#notices")).to_contain_text(re.compile("was refused.*retyr", re.DOTALL))
    proxy.write_policy({"workers": 1, "upstreams": {"crm": mock.upstream}})
    expect(page.locator("#notices")).to_have_text("Some changes wait for a restart: workers")
    proxy.kill()
    expect(page.locator("#notices")).to_contain_text("seawall is not answering.")
    expect(page).to_have_title("seawall is not answering")
    expect(page.locator("#summary")).to_be_empty()


def test_the_one_failing_upstream_of_200_is_on_the_first_screen(page, mock, seawall):
    mock.on("GET /*", Reply(500))
    names = [f"service-{number:03}-with-quite-a-long-name-to-it" for number in range(200)]
    proxy = seawall({"defaults": TRIPS, "upstreams": dict.fromkeys(names, mock.upstream)})
    requests.get(f"{proxy.url}/{names[170]}/x")
    page.goto(proxy.admin)
    expect(page.locator("#upstream h2")).to_have_text(names[170])
    expect(page.locator(".story")).to_be_in_viewport(ratio=1)
    expect(page.locator("#upstream-list a")).to_have_count(200)
    page.get_by_label("Filter upstreams").fill("SERVICE-04")
    expect(page.locator("#upstream-list a")).to_have_count(10)

    page.set_viewport_size({"width": 380, "height": 800})
    assert page.locator("html").evaluate("it => it.scrollWidth") == 380


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_colour_of_text_is_readable(page, mock, seawall, scheme):
    proxy = seawall({"upstreams": {"crm": mock.upstream}})
    page.emulate_media(color_scheme=scheme)
    page.goto(proxy.admin)

    def luminance(name):
        resolve = (
            "(it, name) => { it.style.color = `var(--${name})`; return getComputedStyle(it).color }"
        )
        channels = re.findall(r"\d+", page.locator("h1").evaluate(resolve, name))
        red, green, blue = (((int(it) / 255 + 0.055) / 1.055) ** 2.4 for it in channels)
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue

    assert (luminance("page") < 0.1) == (scheme == "dark")
    for background in "page", "card":
        for colour in "text", "soft", "blue", "green", "amber", "red", "violet":
            darker, lighter = sorted([luminance(background), luminance(colour)])
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, f"{colour} on {background}"


def test_with_no_traffic_it_gives_base_urls_and_a_mistyped_upstream_has_no_switch(
    page, mock, seawall
):
    own = {**mock.upstream, "listen": "127.0.0.1:0"}
    proxy = seawall({"upstreams": {"llm": {"provider": "openai", **mock.upstream}, "crm": own}})
    page.goto(proxy.admin)
    start = page.get_by_role("region", name="Get started")
    expect(start.locator(".url")).to_have_text([f"{proxy.url}/llm/v1", proxy.ports["crm"]])
    requests.get(f"{start.locator('.url').first.inner_text()}/models")
    assert mock.requests[0].path == "/v1/models"
    expect(start).to_have_count(0)

    page.goto(f"{proxy.admin}/#upstream=lmm")
    expect(page.locator("#upstream")).to_contain_text("No upstream is named lmm.")
    expect(page.locator("#upstream button")).to_have_count(0)


def test_a_lost_write_is_read_and_resolved(page, mock, seawall):
    mock.on("POST /*", Reply(500, headers={"twilio-request-id": "RQ77"}), Reply(201))
    proxy = seawall({"upstreams": {"sms": {"provider": "twilio", **mock.upstream}}})

    def send():
        url = f"{proxy.url}/sms/2010-04-01/Accounts/AC1/Calls.json"
        form = {"To": "+15005550009", "Twiml": f"On its way {MARKUP}"}
        return requests.post(url, form, auth=("AC1", "hunter2"), headers={"idempotency-key": "k-7"})

    assert [send().status_code, send().status_code] == [500, 502]
    page.goto(proxy.admin)
    expect(page.locator("#notices")).to_contain_text("1 write may or may not have happened.")
    page.get_by_role("link", name="Check and resolve").click()
    press(page, "Read")
    for text in "RQ77", "k-7", "+15005550009", f"On its way {MARKUP}":
        expect(page.get_by_role("dialog")).to_contain_text(text)
    expect(page.get_by_role("dialog")).not_to_contain_text("QUMxOmh1bnRlcjI")
    page.keyboard.press("Escape")

    press(page, "It did not")
    confirm(page, "It did not")
    expect(page.locator("#unknown-list")).to_have_text("No unknown outcomes.")
    assert send().status_code == 201
    expect(look_up(page, "RQ77")).to_contain_text("An operator found that it did not happen.")


def test_a_call_queued_while_switched_off_has_one_story_and_is_no_failure(page, mock, seawall):
    mock.on("POST /*", Reply(201))
    brisk = {"queue": {"base_delay": "10ms", "max_delay": "50ms"}}
    proxy = seawall({"upstreams": {"sms": {**mock.upstream, **brisk}}})
    proxy.cli("breaker", "open", "sms")
    job = queue(proxy, "sms/send", **{"x-correlation-id": "text-1"})
    assert requests.post(f"{proxy.url}/sms/send").status_code == 503
    page.goto(proxy.admin)
    story = look_up(page, "text-1")
    expect(story).to_contain_text(re.compile("not been delivered yet.*operator had switched"))

    proxy.cli("breaker", "auto", "sms")
    expect(story).to_contain_text(re.compile("was queued at.*held back.*It was delivered"))
    expect(look_up(page, job)).to_have_count(1)
    expect(story).not_to_contain_text("ended in 503")
    page.get_by_role("link", name="Upstreams").click()
    expect(page).to_have_title("All is well · seawall")
    expect(page.locator(".story")).to_contain_text("1 call refused while an operator had it")
    expect(tile(page, "Calls")).to_have_text("1")
    expect(tile(page, "Failed")).to_have_text("0%")


def test_queued_calls_that_die_count_as_failed_and_are_found_after_a_restart(
    page, mock, seawall, tmp_path
):
    mock.on("POST /*", Reply(400))
    policy = {
        "store": {"path": str(tmp_path)},
        "upstreams": {"sms": {**mock.upstream, "queue": {}}},
    }
    proxy = seawall(policy)
    jobs = [queue(proxy, "sms/send", **{"x-correlation-id": f"text-{n}"}) for n in range(3)]
    page.goto(proxy.admin)
    expect(page.locator(".chart .key").first).to_have_text("permanent 3")
    expect(tile(page, "Failed")).to_have_text("100%")
    expect(page.locator(".story")).to_contain_text(re.compile("answers 400.*3 queued calls died"))

    proxy.kill()
    page.goto(seawall(policy).admin)
    for wanted, title in (jobs[0], "text-0"), ("text-1", "text-1"):
        expect(look_up(page, wanted)).to_contain_text(re.compile(f"{title}.*became a dead letter"))
    press(page, "Read")
    expect(page.get_by_role("dialog")).to_contain_text("POST /send")


def test_it_names_the_model_whose_sends_fail_though_no_breaker_opens(page, mock, seawall):
    shaky = iter([503, 200] * 3)
    mock.on("POST /*", lambda call: Reply(next(shaky) if call.json["model"] == "big" else 200, {}))
    llm = {"provider": "openai", **mock.upstream, "retry": {"base_delay": "1ms"}}
    proxy = seawall({"upstreams": {"llm": llm}})
    for model in ["small", "big"] * 3:
        assert requests.post(f"{proxy.url}/llm/v1/chat/completions", json={"model": model}).ok
    page.goto(proxy.admin)
    expect(page.locator(".story")).to_contain_text("That hits the model big.")
    expect(page.get_by_role("region", name="Top errors")).to_contain_text("big")
    expect(page.get_by_role("region", name="Top errors")).not_to_contain_text("small")


def test_p99_is_within_five_percent_of_the_measured_one(page, mock, seawall):
    mock.on("GET /*", lambda _: time.sleep(0.3) or Reply())
    proxy = seawall({"upstreams": {"crm": mock.upstream}})
    requests.get(f"{proxy.url}/crm/slow")
    page.goto(proxy.admin)
    amount, unit = tile(page, "p99").inner_text().split()
    measured = proxy.metric("seawall_request_duration_seconds_sum")
    assert float(amount) / {"ms": 1000, "s": 1}[unit] == pytest.approx(measured, rel=0.05)


def test_letters_are_paged_both_ways_and_a_question_gives_the_filter_and_the_count(
    page, mock, seawall
):
    mock.on("POST /*", lambda call: Reply(int(call.path[1:])))
    rules = [{"name": "gone", "when": {"status": 410}, "class": "permanent"}]
    kept = {**mock.upstream, "dead_letter": True, "rules": rules, "breaker": "off"}
    proxy = seawall({"upstreams": {"mail": kept}})
    for status in [400] * 100 + [410] * 6 + [500] * 4:
        requests.post(f"{proxy.url}/mail/{status}")
    page.goto(f"{proxy.admin}/#view=letters")
    pages, dialog = page.get_by_role("navigation", name="Pages"), page.get_by_role("dialog")
    for link, position in ("Older", "51–100"), ("Older", "101–110"), ("Newer", "51–100"):  # noqa: RUF001
        pages.get_by_role("link", name=link).click()
        expect(pages).to_contain_text(f"{position} of 110")

    press(page, "Replay all")
    expect(dialog).to_contain_text(re.compile(r"Replay 106 dead letters\?No filter.*out 4 whose"))
    confirm(page, "Cancel")
    page.locator("#letter-filter").get_by_label("Rule").fill("gone")
    press(page, "Delete all")
    expect(dialog).to_contain_text("Delete 6 dead letters?Filter: rule gone.")
    confirm(page, "Delete")
    expect(page.locator("#toast")).to_have_text("Deleted 6 dead letters.")
    wait_until(lambda: proxy.metric("seawall_dead_letters") == 104, "a recount")


def test_on_a_phone_no_column_is_out_of_sight(page, mock, seawall):
    mock.on("POST /*", Reply(500))
    proxy = seawall({"upstreams": {"mail": {**mock.upstream, "dead_letter": True}}})
    sent = requests.post(f"{proxy.url}/mail/send").headers["x-correlation-id"]
    page.set_viewport_size({"width": 360, "height": 740})
    for place, part in [
        ("", "#upstream"),
        ("view=failures", "#failure-list"),
        ("view=unknown", "#unknown-list"),
        ("view=letters", "#letter-list"),
        (f"id={sent}", "#call"),
    ]:
        page.goto(f"{proxy.admin}/#{place}")
        cells = page.locator(f"{part} td:visible")
        expect(cells.first).to_be_visible()
        assert cells.evaluate_all("all => all.every(it => it.getBoundingClientRect().right <= 360)")
        assert page.locator("html").evaluate("it => it.scrollWidth") == 360
