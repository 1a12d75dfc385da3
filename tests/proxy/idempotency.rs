//! Keys and `dedupe`: a write is sent once, and each repeat gets an answer that is right for it.

use std::time::Duration;

use crate::support::*;

pub const KEYED: &str = "{ idempotency: { handled_by: seawall }, retry: { base_delay: 1ms } }";

pub fn write(seawall: &impl Front, key: &str) -> Call {
    seawall.post("/api/orders").header("idempotency-key", key).body("one order")
}

/// Answers 201 with the number of the request, so that a second send shows.
pub fn numbering() -> Upstream {
    let mut count = 0;
    Upstream::with(move |_| {
        count += 1;
        status(201).header("x-order", count).body(count.to_string())
    })
}

#[track_caller]
pub fn assert_unknown(answer: &Answer) {
    answer.assert_error(502, "outcome_unknown");
    assert!(answer.is_outcome_unknown());
}

#[tokio::test]
async fn five_hundred_repeats_are_one_send() {
    let upstream = numbering();
    let seawall = Seawall::before(&upstream, KEYED).await;
    let first = write(&seawall, "k").await;
    assert_eq!((first.status, first.source(), first.attempts()), (201, None, 1));

    let mut wire = Wire::connect(seawall.address).await;
    for n in 0..500 {
        let call = write(&seawall, "k").header("x-correlation-id", format!("repeat-{n}"));
        let repeat = call.on(&mut wire).await.unwrap();
        assert_eq!((repeat.status, repeat.text(), repeat.header("x-order")), (201, "1", Some("1")));
        assert_eq!((repeat.source(), repeat.attempts()), (Some("replay"), 0));
        assert_eq!(repeat.class(), "success");
        assert_eq!(repeat.header("x-correlation-id"), Some(&*format!("repeat-{n}")));
    }
    assert_eq!(upstream.count(), 1);
    assert_eq!(seawall.metric(r#"seawall_shielded_total{reason="replay"}"#).await, 500.0);
    assert_eq!(seawall.metric(r#"seawall_requests_total{class="success"}"#).await, 501.0);
}

#[tokio::test]
async fn repeats_of_a_slow_write_wait_for_its_result() {
    let upstream = Upstream::always(hold());
    let seawall = Seawall::before(&upstream, KEYED).await;
    let first = write(&seawall, "k").spawn();
    let held = upstream.held().await;
    let repeats: Vec<_> = (0..20).map(|_| write(&seawall, "k").spawn()).collect();
    seawall.metric_reaches("seawall_waiting", 20).await;

    let impatient = write(&seawall, "k").header("seawall-timeout", "200ms").await;
    impatient.assert_error(504, "upstream_timeout");
    assert!(impatient.is_outcome_unknown());
    assert!(!repeats.iter().any(Pending::is_answered));

    held.send(ok("done"));
    for pending in repeats.into_iter().chain([first]) {
        assert_eq!(pending.await.text(), "done");
    }
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_key_belongs_to_one_caller_and_one_request() {
    let upstream = numbering();
    let seawall = Seawall::before(&upstream, KEYED).await;
    let callers =
        [("authorization", "a"), ("authorization", "b"), ("x-api-key", "a"), ("x-api-key", "b")];
    for _ in 0..2 {
        for (n, (name, value)) in callers.into_iter().enumerate() {
            assert_eq!(write(&seawall, "k").header(name, value).await.text(), (n + 1).to_string());
        }
    }
    let same = write(&seawall, "k").header("authorization", "a");
    let changes: [fn(&mut Call); 4] = [
        |call| call.body = Some("two orders".into()),
        |call| call.method = "PATCH".into(),
        |call| call.target = "/api/refunds".into(),
        |call| call.target = "/api/orders?rush=1".into(),
    ];
    for change in changes {
        let mut other = same.clone();
        change(&mut other);
        other.await.assert_error(422, "idempotency_conflict");
    }
    assert_eq!(upstream.count(), 4);
}

#[tokio::test]
async fn a_repeat_under_a_rotated_credential_is_a_conflict() {
    let upstream = numbering();
    let seawall = Seawall::before(&upstream, TWILIO).await;
    let text = || seawall.text_message("+1", "+2").header("idempotency-key", "k");
    assert_eq!(text().bearer("old").await.status, 201);
    text().bearer("new").await.assert_error(422, "idempotency_conflict");

    let mut other_account = text().bearer("other");
    other_account.target = other_account.target.replace("AC1", "AC2");
    assert_eq!(other_account.await.text(), "2");
}

#[tokio::test]
async fn rotating_a_credential_that_the_policy_sets_keeps_the_keys() {
    let upstream = numbering();
    let policy = |key: &str| {
        let header = format!("headers: {{ authorization: {key} }}");
        Policy::api(&upstream, KEYED).upstream("api", &upstream, &header)
    };
    let seawall = policy("old").start().await;
    write(&seawall, "k").await;
    seawall.reload(&policy("new")).await;
    assert_eq!((write(&seawall, "k").await.text(), upstream.count()), ("1", 1));
}

#[tokio::test]
async fn a_form_upload_is_the_same_under_a_new_boundary() {
    let upstream = numbering();
    let seawall = Seawall::before(&upstream, KEYED).await;
    let upload = |boundary: &str, file: &str| {
        write(&seawall, "k")
            .header("content-type", format!("multipart/form-data; boundary={boundary}"))
            .body(format!("--{boundary}\r\n\r\n{file}\r\n--{boundary}--\r\n"))
    };
    upload("aaaa", "file").await;
    assert_eq!(upload("bbbbbb", "file").await.source(), Some("replay"));
    upload("aaaa", "other").await.assert_error(422, "idempotency_conflict");
}

#[tokio::test]
async fn a_write_that_did_not_happen_frees_its_key() {
    let upstream = Upstream::down();
    let settings = "{ idempotency: { handled_by: seawall }, retry: off, throttle: off }";
    let seawall = Seawall::before(&upstream, settings).await;
    write(&seawall, "k").await.assert_error(502, "upstream_unreachable");
    upstream.now([status(429), status(400), ok("done")]);
    upstream.come_up();
    for expected in [429, 400, 200, 200] {
        assert_eq!(write(&seawall, "k").await.status, expected);
    }
    assert_eq!(upstream.count(), 3);
}

#[tokio::test]
async fn a_write_that_may_have_happened_is_not_sent_again() {
    let upstream = Upstream::in_turn([reset(), status(500), hold(), ok("twice")]);
    let mut seawall = Seawall::before(&upstream, KEYED).await;
    assert_unknown(&write(&seawall, "reset").await);
    let failed = write(&seawall, "failed").await;
    assert_eq!((failed.status, failed.source(), failed.is_outcome_unknown()), (500, None, true));
    for key in ["reset", "failed"] {
        assert_unknown(&write(&seawall, key).await);
    }
    let caller = write(&seawall, "crashed").spawn();
    let _held = upstream.held().await;
    caller.hang_up().await;
    seawall.restart().await;
    for key in ["reset", "failed", "crashed"] {
        assert_unknown(&write(&seawall, key).await);
    }
    assert_eq!(upstream.count(), 3);
}

#[tokio::test]
async fn an_unknown_put_may_be_repeated() {
    let upstream = Upstream::in_turn([reset(), ok("done")]);
    let seawall = Seawall::before(&upstream, "{ idempotency: {}, retry: off }").await;
    let put = seawall.call("PUT", "/api/orders/1").header("idempotency-key", "k").body("order");
    put.clone().await.assert_error(502, "upstream_failed");
    assert_eq!(put.clone().await.text(), "done");
    assert_eq!((put.await.source(), upstream.count()), (Some("replay"), 2));
}

#[tokio::test]
async fn a_key_is_free_again_after_its_ttl() {
    let upstream = numbering();
    let seawall = Seawall::before(&upstream, "idempotency: { ttl: 300ms }").await;
    eventually("a second send", async || write(&seawall, "k").await.text() == "2").await;
    assert!(upstream.gaps()[0] >= ms(295));
}

#[tokio::test]
async fn a_write_outlives_its_caller_and_a_shutdown() {
    let upstream = Upstream::always(hold());
    let mut seawall = Seawall::before(&upstream, KEYED).await;
    let caller = write(&seawall, "k").spawn();
    let held = upstream.held().await;
    caller.hang_up().await;
    seawall.signal("TERM").await;
    seawall.logged(|line| line["message"] == "stopping").await;
    // Far past the drain, so that only the write can be keeping it alive.
    sleep(ms(200)).await;
    held.send(chunked(200).then(chunk("do")).then(wait(ms(50))).then(chunk("ne")).then(end()));
    assert!(seawall.exited().await.success());

    seawall.restart().await;
    assert_eq!((write(&seawall, "k").await.text(), upstream.count()), ("done", 1));
}

#[tokio::test]
async fn a_replay_is_encoded_as_its_caller_can_read() {
    let upstream = Upstream::always(ok(gzip("done")).header("content-encoding", "gzip"));
    let seawall = Seawall::before(&upstream, KEYED).await;
    for _ in 0..2 {
        let answer = write(&seawall, "k").header("accept-encoding", "br, gzip").await;
        assert_eq!(
            (answer.header("content-encoding"), &answer.body),
            (Some("gzip"), &gzip("done"))
        );
    }
    let refusing =
        ["br", "identity", "gzip;q=0"].map(|it| write(&seawall, "k").header("accept-encoding", it));
    for call in refusing.into_iter().chain([write(&seawall, "k")]) {
        let answer = call.await;
        assert_eq!((answer.header("content-encoding"), answer.text()), (None, "done"));
    }
}

#[tokio::test]
async fn a_stream_passes_as_it_comes_and_is_replayed_whole() {
    let upstream = Upstream::always(events().then(chunk("data: 1\n\n")).then(hold()));
    let seawall = Seawall::before(&upstream, KEYED).await;
    let mut stream = write(&seawall, "k").open().await;
    stream.expect("data: 1\n\n").await;
    upstream.held().await.send(chunk("data: 2\n\n").then(end()));
    assert_eq!(stream.rest().await.unwrap(), "data: 2\n\n");
    assert_eq!(write(&seawall, "k").await.text(), "data: 1\n\ndata: 2\n\n");
}

#[tokio::test]
async fn an_answer_that_was_cut_or_too_large_is_never_replayed_in_part() {
    let large = noise(9 * MIB);
    let cut = |head: Reply| head.then(chunk("data: 1\n\n")).then(hold());
    let upstream = Upstream::in_turn([ok(large.clone()), cut(chunked(200)), cut(events())]);
    let seawall = Seawall::before(&upstream, KEYED).await;
    assert!(write(&seawall, "large").await.body == large);
    for key in ["cut", "cut stream"] {
        let mut answer = write(&seawall, key).open().await;
        answer.expect("data: 1\n\n").await;
        upstream.held().await.send(reset());
        assert!(answer.rest().await.is_err(), "{key}");
    }
    for key in ["large", "cut", "cut stream"] {
        let repeat = write(&seawall, key).await;
        repeat.assert_error(422, "idempotency_conflict");
        assert!(repeat.text().contains("already"), "{repeat:?}");
    }
    assert_eq!(upstream.count(), 3);
}

#[tokio::test]
async fn a_write_that_cannot_be_recorded_is_not_sent() {
    let upstream = numbering();
    let seawall = Policy::api(&upstream, KEYED).set("limits: { replay: 64KiB }").start().await;
    write(&seawall, "k").body(noise(MIB)).await.assert_error(413, "payload_too_large");
    write(&seawall, "").await.assert_error(400, "bad_request");
    write(&seawall, "a").header("idempotency-key", "b").await.assert_error(400, "bad_request");
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn reads_and_providers_with_their_own_keys_leave_the_store_alone() {
    let upstream = numbering();
    let policy = Policy::api(&upstream, STRIPE).upstream("plain", &upstream, KEYED);
    let seawall = policy.start().await;
    for _ in 0..2 {
        seawall.charge().header("idempotency-key", "k").await;
        assert_eq!(upstream.last().header("idempotency-key"), Some("k"));
        seawall.get("/plain/orders").header("idempotency-key", "k").await;
        seawall.post("/plain/orders").await;
    }
    assert_eq!(upstream.count(), 6);
    assert!(!seawall.folder().join("state").exists());
    assert!(!seawall.metrics().await.contains("seawall_store_up"));
}

#[tokio::test]
async fn dedupe_sends_one_of_a_kind_in_each_window() {
    let upstream = numbering();
    let settings = "{ provider: twilio, dedupe: { window: 1m, by: [form.To, form.Body] } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let repeats = together((0..50).map(|n| seawall.text_message(&format!("+1{n}"), "+2"))).await;
    assert!(repeats.iter().all(|answer| answer.text() == "1"));
    assert_eq!(seawall.text_message("+1", "+3").await.text(), "2");
    assert_eq!(seawall.text_message("+1", "+2").header("idempotency-key", "k").await.text(), "3");

    // Calls that have none of the fields are alike only if they are the same.
    let call = |to: &str| seawall.post("/api/Calls.json").form(&[("Callee", to)]);
    for (to, number) in [("a", "4"), ("b", "5"), ("a", "4")] {
        assert_eq!(call(to).await.text(), number);
    }
}

#[tokio::test]
async fn dedupe_keeps_accounts_apart() {
    let upstream = numbering();
    let seawall = Seawall::before(&upstream, "{ provider: stripe, dedupe: {} }").await;
    for (account, number) in [("acct_1", "1"), ("acct_2", "2"), ("acct_1", "1")] {
        let charge = seawall.charge().bearer("sk").header("stripe-account", account);
        assert_eq!(charge.await.text(), number);
    }
}

#[tokio::test]
async fn a_redirect_can_be_followed_under_the_same_key() {
    let upstream = Upstream::with(|seen| match &*seen.target {
        "/orders" => status(307).header("location", "/orders/"),
        _ => status(303).header("location", "/orders/1"),
    });
    let seawall = Seawall::before(&upstream, KEYED).await;
    let call = write(&seawall, "k");
    let target = call.clone().await.header("location").unwrap().into();
    let followed = Call { target, ..call };
    for source in [None, Some("replay")] {
        let answer = followed.clone().await;
        assert_eq!((answer.status, answer.source()), (303, source));
    }
}

#[tokio::test]
async fn a_repeat_that_gets_its_key_too_late_is_not_sent() {
    let (upstream, folder) = (Upstream::in_turn([hold(), ok("")]), tempfile::tempdir().unwrap());
    let policy = Policy::api(&upstream, KEYED).store_in(folder.path());
    let policy = policy.upstream("api", &upstream, "timeout: { attempt: 1h, total: 1h }");
    let seawall = InProcess::start(&policy, &upstream);
    // Bare connections, since a call that is awaited would run out of patience in the skip.
    let send = async |call: Call| {
        let mut wire = call.connect().await;
        call.write(&mut wire).await.unwrap();
        wire
    };
    let mut first = send(write(&seawall, "k")).await;
    let held = upstream.held().await;
    let mut repeat = send(write(&seawall, "k").header("seawall-timeout", "15m")).await;
    eventually("the repeat to wait", async || seawall.waiting() == 1).await;

    // No write starts in the last third of its time.
    skip(Duration::from_secs(10 * 60 + 1)).await;
    held.send(status(400));
    assert_eq!(first.answer("POST").await.unwrap().status, 400);
    let repeat = repeat.answer("POST").await.unwrap();
    repeat.assert_error(503, "overloaded");
    assert_eq!((repeat.is_outcome_unknown(), upstream.count()), (false, 1));
}

#[tokio::test]
async fn the_usual_names_for_an_api_key_keep_callers_apart() {
    let upstream = numbering();
    let seawall = Seawall::before(&upstream, KEYED).await;
    for name in ["apikey", "private-token", "x-goog-api-key", "ocp-apim-subscription-key"] {
        for caller in ["mine", "yours"] {
            assert_eq!(write(&seawall, "k").header(name, caller).await.source(), None, "{name}");
        }
    }
}
