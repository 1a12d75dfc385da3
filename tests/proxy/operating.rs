//! What an operator sees and does: `status`, `breaker`, `forget`, `health`, and the API behind them.

use std::ops::Range;

use crate::support::*;

const TRIPS: &str = "{ retry: { attempts: 1 }, breaker: { failures: 2, open_for: 10m } }";

async fn look(seawall: &Seawall, path: &str) -> Value {
    seawall.admin_call("GET", path).await.json()
}

async fn worst(seawall: &Seawall) -> Value {
    look(seawall, "/api/status").await["upstreams"][0].take()
}

#[tokio::test]
async fn status_puts_the_worst_first_and_says_why_and_what_is_done() {
    let (well, down) = (Upstream::always(status(404)), Upstream::down());
    let flaky = Upstream::in_turn([status(503), ok("")]);
    let policy = Policy::new().upstream("a-idle", &well, "").upstream("b-well", &well, "");
    let policy = policy.upstream("c-flaky", &flaky, PLAIN).upstream("d-down", &down, TRIPS);
    let seawall = policy.start().await;
    assert_eq!(seawall.get("/b-well/x").await.status, 404);
    assert_eq!(seawall.get("/c-flaky/x").await.status, 200);
    for _ in 0..2 {
        seawall.get("/d-down/x").await.assert_error(502, "upstream_unreachable");
    }
    seawall.get("/d-down/x").await.assert_error(503, "circuit_open");

    let status: Value =
        serde_json::from_str(&seawall.command("status --json").await.unwrap()).unwrap();
    let upstreams = status["upstreams"].as_array().unwrap();
    let order = upstreams.iter().map(|it| json!([it["name"], it["health"]]));
    let expected = json!([
        ["d-down", "failing"],
        ["c-flaky", "degraded"],
        ["b-well", "healthy"],
        ["a-idle", "idle"]
    ]);
    assert_eq!(Value::from_iter(order), expected);
    assert_eq!(upstreams[0]["traffic"]["shielded"], json!({ "circuit_open": 1 }));

    let text = seawall.command("status").await.unwrap();
    for words in [
        "Connection refused",
        "100% of 3 calls failed",
        "Breaker open, because 2 calls in a row failed",
        "1 call kept from the provider",
        "It answers 503",
        "1 of 2 attempts failed",
        "1 failed attempt sent again",
    ] {
        assert!(text.contains(words), "no {words:?} in {text}");
    }
    assert!(!text.contains("404"));
    assert!(seawall.command("status b-well").await.unwrap().contains("1 × status_404"));
    assert!(seawall.command("status nobody").await.unwrap_err().contains("nobody"));
}

#[tokio::test]
async fn one_critical_error_among_successes_and_refusals_is_the_reason_given() {
    let refusals = (400..=420)
        .filter(|code| ![401, 402, 408].contains(code))
        .flat_map(|code| [status(code), status(code)]);
    let replies =
        [error(429, "insufficient_quota", "")].into_iter().chain(refusals).chain([ok("")]);
    let upstream = Upstream::in_turn(replies);
    let seawall = Seawall::before(&upstream, OPENAI).await;
    for _ in 0..100 {
        seawall.chat("m").await;
    }
    let api = worst(&seawall).await;
    assert_eq!(api["health"], "failing");
    assert_eq!(api["why"][0], "It answers 429 no_credit on chat, which is critical.");
    assert!(api["doing"].to_string().contains("a person must act"));
}

#[tokio::test]
async fn status_shows_a_pause_a_refused_edit_and_what_needs_a_restart() {
    let upstream = Upstream::always(throttle(600_000));
    let policy = Policy::api(&upstream, PAUSES);
    let seawall = policy.start().await;
    seawall.get("/api/x").await;
    seawall.reload(&policy.set("workers: 1")).await;
    seawall.write_policy("upstreams: { api: { ulr: x } }");
    seawall.metric_reaches("seawall_policy_reload_ok", 0).await;

    let text = seawall.command("status").await.unwrap();
    for words in ["Pausing 1 scope for 10 min more", "was refused", "ulr", "a restart: workers"] {
        assert!(text.contains(words), "no {words:?} in {text}");
    }
}

#[tokio::test]
async fn status_claims_no_retry_that_was_not_made_and_no_fault_that_is_a_rehearsal() {
    let rehearsal = "
        examples: [{ name: down, response: { status: 503 }, expect: { class: transient } }]
        inject: { example: down, rate: 100% }";
    let upstream = Upstream::always(status(500));
    let seawall = Policy::api(&upstream, "").upstream("drill", &upstream, rehearsal).start().await;
    seawall.post("/api/x").await;

    let text = seawall.command("status api").await.unwrap();
    assert!(text.contains("1 call not sent again") && !text.contains("Retrying"), "{text}");
    assert!(seawall.command("status drill").await.unwrap().contains("injects faults"));
}

#[tokio::test]
async fn a_breaker_that_an_edit_has_put_out_of_use_no_longer_shows() {
    let (broken, moved) = (Upstream::always(status(503)), Upstream::always(ok("")));
    let before = Policy::api(&broken, TRIPS);
    let edits = [(&moved, ""), (&broken, "breaker: off"), (&broken, "breaker: { per: [path] }")];
    for (upstream, edit) in edits {
        let seawall = before.start().await;
        together([seawall.get("/api/x"), seawall.get("/api/x")]).await;
        seawall.reload(&before.clone().upstream("api", &broken, "breaker: { failures: 3 }")).await;
        assert_eq!(seawall.breaker().await, "open");

        seawall.reload(&before.clone().upstream("api", upstream, edit)).await;
        assert_eq!(seawall.breaker().await, "closed", "{edit}");
        assert_eq!(worst(&seawall).await["tripped"]["total"], 0, "{edit}");
    }
}

#[tokio::test]
async fn a_models_name_cannot_steer_the_terminal() {
    let upstream = Upstream::always(status(500));
    let policy = Policy::api(&upstream, OPENAI).upstream("api", &upstream, TRIPS);
    let seawall = policy.start().await;
    for _ in 0..2 {
        seawall.chat("m\x1b[2J\nall is well").await;
    }
    let text = seawall.command("status").await.unwrap();
    assert!(text.contains(r"m\u{1b}[2J\nall is well") && !text.contains('\x1b'), "{text}");
}

#[tokio::test]
async fn the_kill_switch_holds_through_a_reload_and_is_logged() {
    let upstream = Upstream::always(ok(""));
    let policy = Policy::api(&upstream, "");
    let seawall = policy.start().await;
    seawall.command("breaker open api").await.unwrap();
    seawall.reload(&policy.upstream("other", &upstream, "")).await;

    seawall.get("/api/x").await.assert_error(503, "circuit_open");
    assert_eq!((upstream.count(), seawall.breaker().await), (0, "open"));
    assert_eq!(worst(&seawall).await["health"], "off");
    assert_eq!(seawall.get("/other/x").await.status, 200);
    let line = seawall.logged(|line| line["message"] == "breaker switched").await;
    assert_eq!([&line["upstream"], &line["switch"], &line["peer"]], ["api", "open", "127.0.0.1"]);

    seawall.command("breaker auto api").await.unwrap();
    assert_eq!(seawall.get("/api/x").await.status, 200);
}

#[tokio::test]
async fn a_breaker_that_is_held_closed_lets_every_call_through() {
    let upstream = Upstream::always(status(500));
    let seawall = Seawall::before(&upstream, TRIPS).await;
    for _ in 0..3 {
        seawall.get("/api/x").await;
    }
    seawall.command("breaker close api").await.unwrap();
    for _ in 0..5 {
        assert_eq!(seawall.get("/api/x").await.status, 500);
    }
    assert_eq!((upstream.count(), seawall.breaker().await), (7, "closed"));
}

#[tokio::test]
async fn forget_drops_the_refusals_of_one_upstream_or_of_all() {
    let upstream = Upstream::always(twilio_error(400, 21211));
    let rule =
        "rules: [{ name: no, when: { status: 400 }, class: permanent, remember: { for: 1h } }]";
    let seawall = Policy::api(&upstream, TWILIO).upstream("other", &upstream, rule).start().await;
    let are_remembered = async || {
        let answers = together([seawall.text_message("+1", "+0"), seawall.get("/other/x")]).await;
        Vec::from_iter(answers.iter().map(|answer| answer.source().is_some()))
    };
    are_remembered().await;
    assert_eq!(seawall.command("forget api").await.unwrap(), "Forgot 1 remembered refusal.\n");
    assert_eq!(are_remembered().await, [false, true]);
    assert_eq!(seawall.command("forget").await.unwrap(), "Forgot 2 remembered refusals.\n");
    assert_eq!(are_remembered().await, [false, false]);
}

#[tokio::test]
async fn forget_frees_a_key_only_while_its_outcome_is_unknown() {
    let upstream = Upstream::in_turn([close(), ok("sent")]);
    let mut seawall = Seawall::before(&upstream, TWILIO).await;
    let send = || seawall.text_message("+1", "+2").header("idempotency-key", "order-7");
    for _ in 0..2 {
        let answer = send().await;
        assert_twilio_error(&answer, 502, 990_009);
        assert_eq!((answer.is_outcome_unknown(), upstream.count()), (true, 1));
    }

    assert!(seawall.command("forget api --key order-8").await.is_err());
    assert!(seawall.command("forget api --key order-7").await.unwrap().starts_with("Freed 1 key"));
    assert_eq!((send().await.text(), upstream.count()), ("sent", 2));
    assert!(seawall.command("forget api --key order-7").await.is_err());
    assert_eq!(send().await.source(), Some("replay"));

    seawall.stop().await;
    assert!(
        seawall.log_text().contains("told to forget") && !seawall.log_text().contains("order-7")
    );
}

#[tokio::test]
async fn a_failure_is_found_by_its_id_or_the_providers_and_holds_nothing_of_the_request() {
    let failure = error(503, "busy", "MARKER").header("x-request-id", "req_9");
    let upstream = Upstream::in_turn([reset(), failure, status(400), ok("")]);
    let seawall = Seawall::before(&upstream, PLAIN).await;
    seawall.get("/api/MARKER?MARKER").bearer("MARKER").header("x-correlation-id", "a+b").await;
    seawall.get("/api/x").header("x-correlation-id", "fine").await;

    let found = look(&seawall, "/api/failures?id=a%2Bb").await;
    let call = &found["failures"][0];
    assert_eq!(
        json!([call["class"], call["status"], call["attempts"]]),
        json!(["permanent", 400, 3])
    );
    let rules = [0, 1, 2].map(|attempt| &call["failed_attempts"][attempt]["rule"]);
    assert_eq!(rules, ["connection_lost", "status_503", "status_400"]);
    assert_eq!(look(&seawall, "/api/failures?id=req_9").await, found);
    assert_eq!(look(&seawall, "/api/failures").await, found);
    assert_eq!(look(&seawall, "/api/failures?class=transient").await["total"], 0);
    assert!(!format!("{found}{}", worst(&seawall).await).contains("MARKER"));
}

#[tokio::test]
async fn history_is_there_for_whoever_looks_first() {
    // Only a look tells whether a step of five seconds has ended, and only the first look counts.
    // So one that came too early on a busy machine starts the trial afresh. If steps were filled
    // by looking, the calls would be in the current step however long the wait.
    for wait in [5_500, 11_000, 22_000] {
        let upstream = Upstream::in_turn([status(400), ok("")]);
        let seawall = Seawall::before(&upstream, "").await;
        together((0..4).map(|_| seawall.get("/api/x"))).await;
        sleep(ms(wait)).await;

        let history = look(&seawall, "/api/upstreams/api/history").await;
        let sums = |steps: Range<usize>| {
            ["success", "permanent"].map(|class| {
                let steps = &history["calls"][class].as_array().unwrap()[steps.clone()];
                steps.iter().filter_map(Value::as_u64).sum::<u64>()
            })
        };
        assert_eq!(sums(0..120), [3, 1]);
        if sums(0..119) == [3, 1] {
            return;
        }
    }
    panic!("the calls were not counted until someone looked");
}

#[tokio::test]
async fn health_holds_through_the_drain_and_readiness_does_not() {
    let policy = Policy::api(&Upstream::down(), "");
    let mut seawall = policy.set("shutdown: { drain: 5m, grace: 10m }").start().await;
    assert_eq!(seawall.command("health --ready").await.unwrap(), "ok\n");
    seawall.signal("TERM").await;
    seawall.logged(|line| line["message"] == "stopping").await;
    assert!(seawall.command("health --ready").await.unwrap_err().contains("stopping"));
    assert!(seawall.command("health").await.is_ok());
    seawall.kill().await;
    assert!(seawall.command("health").await.is_err());
}

#[tokio::test]
async fn a_command_says_what_is_wrong_with_its_token_or_address() {
    let policy = Policy::api(&Upstream::down(), "").set("admin: { token: sesame }");
    let seawall = policy.start().await;
    assert!(seawall.command("status").await.unwrap_err().contains("SEAWALL_ADMIN_TOKEN"));
    assert!(seawall.command_with("status", [("SEAWALL_ADMIN_TOKEN", "sesame")]).await.is_ok());

    let upstream = Upstream::always(ok("<html>"));
    let other = Policy::new().upstream("mail", &upstream, "").start().await;
    let at =
        async |address| seawall.command(&format!("status --admin {address}")).await.unwrap_err();
    assert!(at(other.address).await.contains("proxy port"));
    assert!(at(upstream.address).await.contains("did not answer as an admin port"));
}
