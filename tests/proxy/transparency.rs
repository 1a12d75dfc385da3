//! A seeded property test of `mode: observe`. Whatever the policy, the calls and the provider do, the
//! provider gets the same requests as with no proxy, and the caller the same bytes just as soon.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use fastrand::Rng;
use http::HeaderMap;

use crate::support::*;

const SEEDS: u64 = 60;
const CALLS: usize = 25;

const PROVIDERS: &[&str] = &["openai", "anthropic", "twilio", "stripe", "slack", "openrouter"];
/// Each would hold, refuse, rewrite, repeat or store some call.
const SETTINGS: &[&str] = &[
    "timeout: { attempt: 1s, first_token: 1s, idle: 1s, total: 2s, response: 3s }",
    "retry: { attempts: 5, risk_duplicates: true }",
    "hedge: { after: 10ms, budget: 100% }",
    "breaker: { failures: 1, open_for: 1h }",
    "rate_limit: { requests: 1/m }",
    "concurrency: { max: 1, max_waiting: 0 }",
    "idempotency: on",
    "dedupe: on",
    "hold_repeats: 1h",
    "queue: on",
    "dead_letter: true",
    "errors: envelope",
    "fallback: [{ stale: 1h }, { upstream: spare }, { respond: { status: 200, body: no } }]",
    "{ inject: { example: down }, examples: [{ name: down, response: { status: 503 }, expect: { class: transient } }] }",
    "rules: [{ name: no, when: { status: 400 }, class: permanent, remember: { for: 1h, by: [] } }]",
];
const TARGETS: &[&str] = &[
    "/v1/chat/completions",
    "/v1/messages?beta=true",
    "/2010-04-01/Accounts/AC1/Messages.json",
    "/v1/charges?expand%5B%5D=a+b",
];
const HEADERS: &[(&str, &str)] = &[
    ("authorization", "Bearer key"),
    ("idempotency-key", "order-1234567890"),
    ("prefer", "respond-async"),
    ("x-correlation-id", "not fit for a log"),
    ("x-stainless-timeout", "1"),
    ("accept", "text/event-stream"),
    ("cookie", "a=1"),
];
const BODIES: &[&str] =
    &["", "To=%2B1555&From=%2B1666&Body=Hi", r#"{"model":"m","stream":true}"#, r#"{"model":"#];
const PIECES: &[&str] = &[
    "data: {\"choices\":[{\"delta\":{\"content\":\"Hi\"}}]}\n\n",
    "data: {\"choices\":[{\"del",
    "event: error\ndata: {\"error\":{\"type\":\"overloaded_error\"}}\n\n",
    ": keep-alive\n\n",
    "\n",
    "data: [DONE]\n\n",
];

/// What a caller got, with the milliseconds at which its head and each byte came.
#[derive(Debug, PartialEq)]
struct Received {
    head: Option<(u128, u16, Fields)>,
    body: BTreeMap<u128, Vec<u8>>,
    is_whole: bool,
}

fn pick<T: Copy>(rng: &mut Rng, among: &[T]) -> T {
    among[rng.usize(..among.len())]
}

fn policy(rng: &mut Rng, upstream: &Upstream) -> Policy {
    let provider = format!("provider: {}", pick(rng, PROVIDERS));
    let mut policy = Policy::api(upstream, &provider).upstream("spare", upstream, "");
    for setting in SETTINGS.iter().filter(|_| rng.bool()) {
        policy = policy.upstream("api", upstream, setting);
    }
    if rng.bool() {
        policy = policy.set("limits: { replay: 16B }");
    }
    match rng.u8(..3) {
        0 => policy.set("mode: observe"),
        1 => policy.upstream("api", upstream, "mode: observe"),
        _ => policy.upstream(
            "api",
            upstream,
            "routes: [{ name: all, match: '/{*rest}', mode: observe }]",
        ),
    }
}

/// Few enough kinds that many calls repeat an earlier one.
fn call(seed: u64, front: &impl Front, prefix: &str) -> Call {
    let rng = &mut Rng::with_seed(seed);
    let method = pick(rng, &["GET", "HEAD", "PUT", "POST", "POST", "POST"]);
    let mut call = front.call(method, &format!("{prefix}{}", pick(rng, TARGETS)));
    for (name, value) in HEADERS.iter().filter(|_| rng.bool()) {
        call = call.header(name, value);
    }
    match (method, rng.u8(..6)) {
        ("GET" | "HEAD", _) => call,
        (_, 0) => call.body(noise(200 * KIB)).chunked(),
        _ => call.body(pick(rng, BODIES)),
    }
}

fn reply(rng: &mut Rng, has_body: bool) -> Reply {
    let code = pick(rng, &[200, 200, 200, 201, 400, 401, 409, 429, 500, 503]);
    let pause = |rng: &mut Rng| wait(Duration::from_secs(pick(rng, &[0, 0, 3, 4000])));
    let mut head = match rng.u8(..if has_body { 8 } else { 2 }) {
        0 => return pause(rng).then(close()),
        1 => status(code),
        2 => twilio_error(code, 21211),
        3 => status(code).header("content-encoding", "gzip").body(gzip(noise(100 * KIB))),
        4 => {
            let head = format!("HTTP/1.1 {code} Cut\r\ncontent-length: 99\r\n\r\n{{\"id\":");
            return raw(head).then(pause(rng)).then(close());
        }
        _ => {
            let kind = pick(rng, &["text/event-stream", "text/event-stream", "application/json"]);
            let mut reply = chunked(code).header("content-type", kind);
            for _ in 0..rng.u8(..5) {
                reply = reply.then(pause(rng)).then(chunk(pick(rng, PIECES)));
            }
            reply.then(pause(rng)).then(if rng.bool() { end() } else { close() })
        }
    };
    for (name, value) in
        [("retry-after", "7"), ("x-should-retry", "true"), ("x-correlation-id", "theirs")]
    {
        if rng.bool() {
            head = head.header(name, value);
        }
    }
    pause(rng).then(head)
}

/// Less those that belong to one connection, or that a server adds.
fn end_to_end(headers: &HeaderMap, framing: &[&str]) -> Fields {
    let kept = headers.iter().filter(|(name, _)| !framing.contains(&name.as_str()));
    let mut fields =
        Vec::from_iter(kept.map(|(name, it)| (name.to_string(), it.to_str().unwrap().into())));
    fields.sort();
    fields
}

async fn receive(call: Call) -> Received {
    let (began, mut wire) = (Instant::now(), call.connect().await);
    let mut received = Received { head: None, body: BTreeMap::new(), is_whole: false };
    call.write(&mut wire).await.unwrap();
    let Ok(head) = wire.answer_head_whenever(&call.method).await else { return received };
    // With no answer to pass on, seawall says so in an error of its own.
    if head.source() == Some("proxy") {
        assert_eq!((head.status, head.header("x-should-retry")), (502, None));
        return received;
    }
    let headers = end_to_end(&head.headers, &["date"]);
    received.head = Some((began.elapsed().as_millis(), head.status, headers));
    loop {
        match wire.piece().await {
            Ok(Some(piece)) => {
                received.body.entry(began.elapsed().as_millis()).or_default().extend(piece)
            }
            end => return Received { is_whole: end.is_ok(), ..received },
        }
    }
}

fn requests(upstream: &Upstream) -> Vec<(String, String, Fields, Bytes)> {
    let framing = ["host", "content-length", "transfer-encoding"];
    let seen = upstream.seen().into_iter();
    seen.map(|it| (it.method, it.target, end_to_end(&it.headers, &framing), it.body)).collect()
}

#[tokio::test(start_paused = true)]
async fn observing_changes_no_byte_no_time_and_no_count_of_sends() {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let [direct, behind] = [(); 2].map(|()| Upstream::always(ok("")));
        let policy = policy(rng, &behind);
        let seawall = InProcess::start(&policy, &behind);
        for number in 0..CALLS {
            let kind = 8 * seed + rng.u64(..8);
            let (plain, observed) = (call(kind, &direct, ""), call(kind, &seawall, "/api"));
            let reply = reply(rng, plain.method != "HEAD");
            direct.now([reply.clone()]);
            behind.now([reply]);
            let (observed, plain) = (receive(observed).await, receive(plain).await);
            assert_eq!(observed, plain, "call {number} of seed {seed}, under\n{}", policy.yaml());
        }
        sleep(Duration::from_secs(3600)).await;
        assert_eq!(behind.count(), CALLS, "seed {seed}");
        assert_eq!(requests(&behind), requests(&direct), "seed {seed}");
    }
}
