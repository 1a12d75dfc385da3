//! Whose call it is. In doubt, a repeat is neither sent nor given another's answer.

use crate::{
    idempotency::{KEYED, assert_unknown, numbering, write},
    queue::{QUEUED, enqueue, later, reaches},
    support::*,
};

const DISTINCTIVE: &str = "order-17-shipped";
const UNLISTED: [&str; 4] =
    ["x-shopify-access-token", "x-tenant-id", "cookie", "x-datadog-api-key"];
const NEUTRAL: [&str; 7] = [
    "traceparent",
    "x-b3-traceid",
    "x-request-id",
    "x-stainless-retry-count",
    "x-envoy-attempt-count",
    "user-agent",
    "date",
];

#[track_caller]
fn assert_in_doubt(answer: &Answer) {
    answer.assert_error(422, "idempotency_conflict");
    assert!(answer.text().contains("neutral_headers") && !answer.is_outcome_unknown());
}

fn with_neutral_headers(call: Call, value: u32) -> Call {
    NEUTRAL.iter().fold(call, |call, name| call.header(name, value))
}

#[tokio::test]
async fn a_repeat_with_other_doubtful_headers_is_neither_replayed_nor_sent() {
    let upstream = numbering();
    let seawall = Seawall::before(&upstream, "{ idempotency: {}, dedupe: {} }").await;
    for (n, name) in UNLISTED.into_iter().enumerate() {
        for call in [write(&seawall, &n.to_string()), seawall.post("/api/no-key").body(name)] {
            let mine = || call.clone().header(name, "mine");
            let first = with_neutral_headers(mine(), 1).await;
            assert_eq!(with_neutral_headers(mine(), 2).await.text(), first.text());
            let theirs = call.clone().header(name, "theirs").await;
            assert_in_doubt(&theirs);
            assert!(theirs.text().contains(name));
            assert_in_doubt(&call.await);
        }
    }
    assert_eq!(upstream.count(), 2 * UNLISTED.len());
}

#[tokio::test]
async fn the_policy_settles_a_doubt_either_way() {
    let upstream = numbering();
    let cases = [
        ("identity: [header.authorization, header.cookie]", "cookie", None),
        ("identity: [header.x-tenant-id, header.*]", "x-tenant-id", None),
        ("identity: [header.authorization]", "x-tenant-id", Some("replay")),
        ("neutral_headers: [x-app-*]", "x-app-build", Some("replay")),
        ("neutral_headers: [cookie]", "cookie", Some("replay")),
        ("provider: github", "cookie", Some("replay")),
    ];
    for (settings, name, source) in cases {
        let policy = Policy::api(&upstream, KEYED).upstream("api", &upstream, settings);
        let seawall = policy.start().await;
        with_neutral_headers(write(&seawall, "k"), 1).header(name, "a").await;
        let second = with_neutral_headers(write(&seawall, "k"), 2).header(name, "b").await;
        assert_eq!((second.status, second.source()), (201, source), "{settings}");
    }
}

#[tokio::test]
async fn a_new_cookie_sends_no_lost_write_again() {
    for settings in [KEYED, "provider: slack"] {
        let upstream = Upstream::in_turn([reset(), ok("twice")]);
        let seawall = Seawall::before(&upstream, settings).await;
        let call = write(&seawall, "1").bearer("token");
        assert_unknown(&call.clone().await);
        assert_unknown(&call.header("cookie", "lb=2").await);
        assert_eq!(upstream.count(), 1);
    }
}

#[tokio::test]
async fn a_repeat_in_doubt_waits_and_is_sent_if_the_first_did_not_happen() {
    let upstream = Upstream::in_turn([hold(), ok("second"), hold(), ok("second")]);
    let seawall = Seawall::before(&upstream, KEYED).await;
    for name in ["cookie", "authorization"] {
        let call = |value| write(&seawall, &format!("{DISTINCTIVE}-{name}")).header(name, value);
        let first = call("a").spawn();
        let held = upstream.held().await;
        let second = seawall.line_up(call("b")).await;
        held.send(status(401));
        assert_eq!((first.await.status, second.await.text()), (401, "second"));
    }
}

#[tokio::test]
async fn under_another_credential_a_key_counts_by_how_distinctive_it_is() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "{ idempotency: {}, dedupe: {}, breaker: off }").await;
    let cases = [
        (Some("1"), false, true),
        (Some("2"), true, true),
        (Some("order-1"), false, true),
        (Some("order-2"), true, false),
        (Some("order-1-shipped"), false, false),
        (Some("order-2-shipped"), true, false),
        (None, false, true),
        (None, true, false),
    ];
    for (key, is_lost, is_sent) in cases {
        let call = seawall.post("/api/orders").body(is_lost.to_string());
        let call = key.iter().fold(call, |call, key| call.header("idempotency-key", key));
        upstream.now([if is_lost { reset() } else { ok("first") }, ok("second")]);
        call.clone().bearer("old").await;
        let (before, renewed) = (upstream.count(), call.clone().bearer("new").await);
        match (is_sent, is_lost) {
            (true, _) => assert_eq!(renewed.text(), "second", "{key:?}"),
            (false, true) => assert_unknown(&renewed),
            (false, false) => assert_in_doubt(&renewed),
        }
        assert_eq!(upstream.count() - before, usize::from(is_sent), "{key:?}");
        let other = call.bearer("other").body(format!("another {is_lost}")).await;
        assert_eq!((other.status, other.source()), (200, None));
    }
}

#[tokio::test]
async fn a_token_that_is_renewed_in_the_query_or_the_form_makes_no_other_request() {
    let upstream = numbering();
    let policy = Policy::api(&upstream, KEYED).upstream("chat", &upstream, "provider: slack");
    let seawall = policy.start().await;
    for (token, status) in [("old", 201), ("new", 422)] {
        let in_query = seawall.post(&format!("/api/orders?a=1&access_token={token}"));
        let in_form = seawall.post("/chat/api/chat.postMessage");
        for call in [in_query, in_form.form(&[("token", token), ("text", "Hi")])] {
            assert_eq!(call.header("idempotency-key", DISTINCTIVE).await.status, status);
        }
    }
}

#[tokio::test]
async fn racing_repeats_and_enqueues_are_one_send() {
    let upstream = numbering();
    let seawall = Seawall::before(&upstream, QUEUED).await;
    for name in ["cookie", "authorization"] {
        let call = |n: u32| write(&seawall, &format!("{DISTINCTIVE}-{name}")).header(name, n);
        let answers = together((0..20).map(|n| if n % 2 == 0 { later(call(n)) } else { call(n) }));
        assert_eq!(answers.await.iter().filter(|answer| answer.status != 422).count(), 1);
    }
    upstream.has_seen(2).await;
    seawall.metric_reaches("seawall_queue_depth", 0).await;
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn many_tenants_share_a_trivial_key_and_each_is_still_sent_once() {
    let upstream = numbering();
    let seawall = Seawall::before(&upstream, KEYED).await;
    let calls = || (0..200).map(|tenant| write(&seawall, "1").bearer(&tenant.to_string()));
    assert!(together(calls()).await.iter().all(|answer| answer.source().is_none()));
    together(calls().map(|call| call.header("cookie", "lb=2")))
        .await
        .iter()
        .for_each(assert_in_doubt);
    assert_eq!(upstream.count(), 200);
}

#[tokio::test]
async fn a_stale_answer_goes_only_to_its_own_caller() {
    let upstream = Upstream::always(ok(""));
    let settings = "{ fallback: { stale: 10m }, retry: off, breaker: off }";
    let seawall = Seawall::before(&upstream, settings).await;
    for name in UNLISTED {
        upstream.now([ok("mine"), status(503)]);
        let mine = || seawall.get("/api/me").header(name, "mine");
        with_neutral_headers(mine(), 1).await;
        assert_eq!(with_neutral_headers(mine(), 2).await.text(), "mine");
        assert_eq!(seawall.get("/api/me").header(name, "theirs").await.status, 503);
        assert_eq!(seawall.get("/api/me").await.status, 503);
    }
}

#[tokio::test]
async fn a_remembered_refusal_goes_only_to_its_own_caller() {
    let upstream = Upstream::always(status(403));
    let rule =
        "{ name: no, when: { status: 403 }, class: permanent, remember: { for: 1h, by: [] } }";
    let seawall = Seawall::before(&upstream, &format!("rules: [{rule}]")).await;
    let call =
        |sig, tenant| seawall.get(&format!("/api/me?sig={sig}")).header("x-tenant-id", tenant);
    call("a", "a").await;
    assert_eq!(with_neutral_headers(call("a", "a"), 1).await.source(), Some("memory"));
    for other in [call("a", "b"), call("b", "a"), seawall.get("/api/me")] {
        assert_eq!(other.await.source(), None);
    }
}

#[tokio::test]
async fn two_workspaces_under_one_api_key_are_two_callers() {
    let upstream = numbering();
    let seawall = Seawall::before(&upstream, ANTHROPIC).await;
    for (workspace, number) in [("a", "1"), ("b", "2"), ("a", "1")] {
        let batch = seawall.post("/api/v1/messages/batches").header("x-api-key", "key");
        let batch = batch.header("anthropic-workspace-id", workspace);
        assert_eq!(batch.header("idempotency-key", "k").body("{}").await.text(), number);
    }
}

#[tokio::test]
async fn a_jobs_status_is_shown_only_to_what_may_be_its_caller() {
    let upstream = Upstream::always(ok("private"));
    let seawall = Seawall::before(&upstream, QUEUED).await;
    let (bearer, tenant) = (("authorization", "Bearer t"), ("x-tenant-id", "a"));
    let (token, cookie) = (("x-shop-token", "s"), ("cookie", "session=1"));
    let with = |call: Call, headers: &[(&str, &str)]| {
        headers.iter().fold(call, |call, (name, value)| call.header(name, value))
    };
    // What the call had, what is enough to read its status, and what is not.
    let cases: [[&[_]; 3]; 5] = [
        [&[bearer, tenant], &[bearer], &[bearer, ("x-tenant-id", "b")]],
        [&[bearer, token], &[bearer, token], &[bearer]],
        [&[bearer, cookie], &[bearer, cookie], &[bearer, ("cookie", "session=2")]],
        [&[bearer], &[bearer, cookie], &[cookie]],
        [&[tenant], &[tenant], &[]],
    ];
    for [had, enough, too_little] in cases {
        let location = enqueue(with(seawall.post("/api/orders"), had)).await;
        reaches(with(seawall.get(&location), enough), "done").await;
        with(seawall.get(&location), too_little).await.assert_error(404, "not_found");
    }
}
