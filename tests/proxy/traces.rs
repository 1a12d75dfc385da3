//! Trace context and spans. tests/e2e/test_otlp.py checks both encodings against OTLP's schema.

use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER: &str = "00f067aa0ba902b7";
const SERVER: u8 = 2;
const CLIENT: u8 = 3;

fn traced(policy: Policy, collector: &Upstream) -> Policy {
    let policy = policy.env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url());
    policy.env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
}

fn traceparent(span: &str, flags: &str) -> String {
    format!("00-{TRACE}-{span}-{flags}")
}

/// In the order in which they began, each with its attributes laid among its fields.
fn spans(collector: &Upstream, kind: u8) -> Vec<Value> {
    let of_request = |request: &Seen| {
        request.json()["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap().clone()
    };
    let mut spans = Vec::from_iter(collector.seen().iter().flat_map(of_request));
    spans.retain(|span| span["kind"] == kind);
    spans.sort_by_key(|span| span["startTimeUnixNano"].to_string());
    for span in &mut spans {
        for pair in span["attributes"].take().as_array().unwrap() {
            let value = pair["value"].as_object().unwrap().values().next().unwrap();
            span[pair["key"].as_str().unwrap()] = value.clone();
        }
    }
    spans
}

fn assert_has(span: &Value, fields: Value) {
    for (name, value) in fields.as_object().unwrap() {
        assert_eq!(&span[name], value, "{name} of {span}");
    }
}

#[tokio::test]
async fn an_observed_call_has_spans_and_keeps_its_callers_trace_headers() {
    let (upstream, collector) = (Upstream::always(ok("")), Upstream::always(ok("{}")));
    let mut seawall = traced(Policy::api(&upstream, "mode: observe"), &collector).start().await;
    seawall.get("/api/x").header("traceparent", traceparent(CALLER, "01")).await;
    assert_eq!(upstream.last().header("traceparent"), Some(&*traceparent(CALLER, "01")));
    seawall.get("/api/x").await;
    assert_eq!(upstream.last().header("traceparent"), None);
    seawall.stop().await;
    assert_eq!([SERVER, CLIENT].map(|kind| spans(&collector, kind).len()), [2, 2]);
}

#[tokio::test]
async fn a_call_has_a_span_and_each_attempt_one_under_it() {
    let upstream = Upstream::in_turn([error(503, "busy", "MARKER"), ok("MARKER")]);
    let collector = Upstream::always(ok("{}"));
    let mut seawall = traced(Policy::api(&upstream, PLAIN), &collector).start().await;
    let call = seawall.get("/api/MARKER?MARKER").bearer("MARKER").header("tracestate", "a=1");
    call.header("traceparent", traceparent(CALLER, "01")).await;
    seawall.stop().await;

    let (calls, attempts) = (spans(&collector, SERVER), spans(&collector, CLIENT));
    assert_eq!((calls.len(), attempts.len(), &*collector.last().target), (1, 2, "/v1/traces"));
    assert_has(
        &calls[0],
        json!({ "name": "GET api/default", "traceId": TRACE, "parentSpanId": CALLER, "traceState": "a=1",
            "status": null, "seawall.attempts": "2", "seawall.class": "success" }),
    );
    assert_has(
        &attempts[0],
        json!({ "status": { "code": 2 }, "error.type": "status_503", "http.response.status_code": "503" }),
    );
    assert_has(&attempts[1], json!({ "status": null, "http.request.resend_count": "1" }));
    for (span, request) in attempts.iter().zip(upstream.seen()) {
        assert_has(span, json!({ "traceId": TRACE, "parentSpanId": calls[0]["spanId"] }));
        let named = traceparent(span["spanId"].as_str().unwrap(), "01");
        assert_eq!(
            [request.header("traceparent"), request.header("tracestate")],
            [Some(&*named), Some("a=1")]
        );
    }
    assert!(collector.seen().iter().all(|request| !request.text().contains("MARKER")));
}

#[tokio::test]
async fn the_context_passes_untouched_unless_the_call_is_traced() {
    let (upstream, collector) = (Upstream::always(ok("")), Upstream::always(ok("{}")));
    let on = traced(Policy::api(&upstream, ""), &collector);
    for (policy, sent) in [
        (Policy::api(&upstream, ""), traceparent(CALLER, "01")),
        (Policy::api(&upstream, ""), "nonsense".into()),
        (on.clone(), traceparent(CALLER, "00")),
        (on.clone().env("OTEL_SDK_DISABLED", "true"), traceparent(CALLER, "01")),
        (on.clone().env("OTEL_TRACES_SAMPLER", "always_off"), traceparent(CALLER, "01")),
        (on.env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"), traceparent(CALLER, "01")),
    ] {
        let mut seawall = policy.start().await;
        seawall.get("/api/x").header("traceparent", &sent).await;
        seawall.stop().await;
        assert_eq!((upstream.last().header("traceparent"), collector.count()), (Some(&*sent), 0));
    }
}

#[tokio::test]
async fn a_bad_context_starts_a_new_trace() {
    let (upstream, collector) = (Upstream::always(status(404)), Upstream::always(ok("{}")));
    let seawall = traced(Policy::api(&upstream, ""), &collector).start().await;
    seawall.get("/api/x").header("traceparent", "nonsense").header("tracestate", "a=1").await;
    eventually("a span", async || spans(&collector, SERVER).len() == 1).await;

    let (call, request) = (&spans(&collector, SERVER)[0], upstream.last());
    assert_has(call, json!({ "parentSpanId": null, "status": null, "seawall.class": "permanent" }));
    assert!(request.header("traceparent").unwrap().contains(call["traceId"].as_str().unwrap()));
    assert_eq!(request.header("tracestate"), None);
}

#[tokio::test]
async fn spans_last_to_the_end_of_a_stream_or_until_the_caller_leaves() {
    let (upstream, collector) = (Upstream::always(hold()), Upstream::always(ok("{}")));
    let mut seawall = traced(Policy::api(&upstream, ""), &collector).start().await;
    let opening = tokio::spawn(seawall.get("/api/x").open());
    let held = upstream.held().await;
    held.send(events().then(chunk("data: 1\n\n")));
    let mut stream = opening.await.unwrap();
    stream.expect("data: 1\n\n").await;
    held.send(reset());
    let _ = stream.rest().await;

    let pending = seawall.get("/api/x").spawn();
    let held = upstream.held().await;
    pending.hang_up().await;
    held.abandoned().await;
    seawall.stop().await;

    for spans in [spans(&collector, SERVER), spans(&collector, CLIENT)] {
        assert_eq!(spans.len(), 2);
        assert_has(
            &spans[0],
            json!({ "error.type": "stream_cut", "http.response.status_code": "200" }),
        );
        assert_has(&spans[1], json!({ "seawall.cancelled": true, "status": null }));
    }
}

#[tokio::test]
async fn an_attempt_at_a_stream_has_its_time_to_the_first_content() {
    let stream = events().then(chunk("data: {\"choices\":[]}\n\n")).then(wait(ms(200)));
    let upstream = Upstream::always(stream.then(chunk("data: 1\n\ndata: [DONE]\n\n")).then(end()));
    let collector = Upstream::always(ok("{}"));
    let mut seawall = traced(Policy::api(&upstream, OPENAI), &collector).start().await;
    seawall.chat("m").await;
    seawall.stop().await;

    let took = &spans(&collector, CLIENT)[0]["seawall.first_token_ms"];
    assert!(took.as_str().unwrap().parse::<u32>().unwrap() >= 200);
}

#[tokio::test]
async fn a_failover_and_a_queued_delivery_come_under_their_call() {
    let (down, spare, collector) =
        (Upstream::down(), Upstream::always(ok("")), Upstream::always(ok("{}")));
    let policy = Policy::api(&down, "{ retry: { attempts: 1 }, fallback: { upstream: spare } }");
    let mut seawall =
        traced(policy.upstream("spare", &spare, "queue: {}"), &collector).start().await;
    assert_eq!(seawall.get("/api/x").await.source(), Some("failover"));
    assert_eq!(seawall.post("/spare/x").header("prefer", "respond-async").await.status, 202);
    spare.has_seen(2).await;
    seawall.stop().await;

    let calls = spans(&collector, SERVER);
    assert_eq!(calls.len(), 4);
    for pair in calls.chunks(2) {
        assert_has(
            &pair[1],
            json!({ "parentSpanId": pair[0]["spanId"], "seawall.upstream": "spare", "seawall.class": "success" }),
        );
    }
}

#[tokio::test]
async fn a_collector_that_hangs_holds_up_neither_calls_nor_the_exit() {
    let (upstream, collector) = (Upstream::always(ok("")), Upstream::always(hold()));
    let policy = traced(Policy::api(&upstream, ""), &collector);
    let mut seawall = policy.env("OTEL_EXPORTER_OTLP_TIMEOUT", "600000").start().await;
    seawall.get("/api/x").await;
    let held = collector.held().await;
    seawall.command("breaker open api").await.unwrap();
    let mut wire = Wire::connect(seawall.address).await;
    for _ in 0..8300 {
        seawall.get("/api/x").on(&mut wire).await.unwrap();
    }
    held.send(ok("{}"));
    let line = seawall.logged(|line| line["message"] == "the collector fell behind").await;
    assert!(line["dropped"].as_u64() >= Some(8300 - 8192));
    seawall.stop().await;
}

#[tokio::test]
async fn a_hedge_comes_under_its_call_and_the_loser_is_marked() {
    let (upstream, collector) = (Upstream::in_turn([hold(), ok("")]), Upstream::always(ok("{}")));
    let policy = Policy::api(&upstream, "hedge: { after: 500ms }");
    let mut seawall = traced(policy, &collector).start().await;
    seawall.get("/api/x").await;
    seawall.stop().await;

    let (calls, attempts) = (spans(&collector, SERVER), spans(&collector, CLIENT));
    assert_has(&calls[0], json!({ "seawall.hedge_result": "won", "seawall.attempts": "2" }));
    assert_has(&calls[1], json!({ "seawall.hedge": true, "parentSpanId": calls[0]["spanId"] }));
    assert_has(&attempts[0], json!({ "seawall.cancelled": true, "seawall.hedge": null }));
    assert_has(&attempts[1], json!({ "seawall.class": "success", "seawall.hedge": true }));
}
