//! Logs and metrics tell an operator what happened, and give away nothing else.

use std::{fs, path::Path};

use crate::support::*;

const MARKER: &str = "hush4711";

#[tokio::test]
async fn a_failed_attempt_is_logged_with_what_an_operator_needs() {
    let upstream = Upstream::in_turn([status(503).header("x-request-id", "req_1"), ok("")]);
    let settings = "
        rules: [{ name: busy, when: { status: 503 }, class: transient }]
        routes: [{ name: user, match: 'GET /users/{id}' }]";
    let policy = Policy::api(&upstream, settings).set("log: { user_id_header: x-user }");
    let seawall = policy.start().await;
    seawall.get("/api/users/7").header("x-correlation-id", "id-1").header("x-user", "u\"1").await;

    let line = seawall.logged(|line| line["correlation_id"] == "id-1").await;
    let expected = json!({
        "level": "warn", "service": "seawall", "upstream": "api", "route": "user", "attempt": 1,
        "class": "transient", "rule": "busy", "request_id": "req_1", "user_id": "u\"1",
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&line[field], value, "{line}");
    }
    assert!(line["timestamp"].is_string() && line["next_delay_ms"].is_number(), "{line}");

    let route = r#"upstream="api",route="user""#;
    for series in [
        format!(r#"seawall_requests_total{{{route},class="success"}}"#),
        format!(r#"seawall_attempts_total{{{route},class="transient",rule="busy"}}"#),
        format!(r#"seawall_attempts_total{{{route},class="success",rule="none"}}"#),
        format!("seawall_request_duration_seconds_count{{{route}}}"),
    ] {
        seawall.metric_reaches(&series, 1).await;
    }
}

fn contents_of(folder: &Path) -> String {
    let read = |path: &Path| match fs::read(path) {
        Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(_) => contents_of(path),
    };
    fs::read_dir(folder).unwrap().map(|entry| read(&entry.unwrap().path())).collect()
}

#[tokio::test]
async fn no_secret_reaches_logs_errors_metrics_or_files() {
    let upstream = Upstream::down();
    let settings = "{ provider: twilio, retry: { base_delay: 1ms }, headers: { x-key: '${KEY}' } }";
    let policy = Policy::api(&upstream, settings).env("KEY", MARKER).set("log: { level: debug }");
    let mut seawall = policy.start().await;
    let call = |prefix| {
        let target = format!("/{prefix}/2010-04-01/Accounts/{MARKER}/Messages.json?key={MARKER}");
        let call = seawall.post(&target).bearer(MARKER).header("cookie", MARKER);
        call.form(&[("To", MARKER), ("From", MARKER)])
    };

    let calls =
        [call("api"), call(MARKER), call("api/.."), call("api").header("seawall-timeout", MARKER)];
    let mut shown = format!("{:?}", together(calls).await);
    upstream.come_up();
    let failures = [
        raw(format!("{MARKER}\r\n\r\n")),
        error(500, MARKER, MARKER),
        error(401, "20003", MARKER),
        ok(MARKER),
    ];
    for failure in failures {
        upstream.now([failure]);
        call("api").await;
    }

    shown += &seawall.metrics().await;
    seawall.stop().await;
    assert!(seawall.logs().iter().any(|line| line["class"] == "transient"));
    for text in [shown, seawall.log_text(), contents_of(seawall.folder())] {
        assert!(!text.contains(MARKER), "{text}");
    }
}

#[tokio::test]
async fn a_flood_of_one_failure_is_summarised() {
    let upstream = Upstream::always(status(400));
    let mut seawall = Seawall::before(&upstream, "").await;
    let mut wire = Wire::connect(seawall.address).await;
    for _ in 0..1000 {
        seawall.get("/api/x").on(&mut wire).await.unwrap();
    }
    seawall.stop().await;
    assert!((2..500).contains(&seawall.logs().len()), "{} lines", seawall.logs().len());
}

#[tokio::test]
async fn a_blocked_log_sink_blocks_neither_a_call_nor_the_exit() {
    let upstream = Upstream::always(status(400));
    // Each route's failures are events of their own, so that no summary spares the pipe.
    let routes = Vec::from_iter(
        (0..600).map(|n| json!({ "name": format!("r{n}"), "match": format!("/{n}") })),
    );
    let mut seawall = Seawall::before(&upstream, &json!({ "routes": routes }).to_string()).await;
    seawall.stop_reading_logs();
    let mut wire = Wire::connect(seawall.address).await;
    for n in 0..600 {
        assert_eq!(seawall.get(&format!("/api/{n}")).on(&mut wire).await.unwrap().status, 400);
    }
    seawall.stop().await;
}
