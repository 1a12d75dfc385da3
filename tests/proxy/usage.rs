//! Tokens: how they are read from answers, labelled, and charged to limits.

use crate::{old_stores::redis_server, support::*};

const KINDS: [&str; 8] = [
    "input",
    "cache_read",
    "cache_write",
    "output",
    "reasoning",
    "other",
    "estimated_input",
    "estimated_output",
];
const DAILY: &str = "{ provider: openai, rate_limit: { tokens: 10000/d } }";

/// Waits until the upstream `api` has counted just these, in the order of [`KINDS`].
async fn assert_counted(seawall: &Seawall, expected: [u32; 8]) {
    let selector = |kind| format!("seawall_tokens_total{{upstream=\"api\",kind=\"{kind}\"}}");
    let total = "seawall_tokens_total{upstream=\"api\"}";
    eventually("tokens to be counted", async || seawall.metric(total).await > 0.0).await;
    let mut counted = [0; 8];
    for (count, kind) in counted.iter_mut().zip(KINDS) {
        *count = seawall.metric(&selector(kind)).await as u32;
    }
    assert_eq!(counted, expected);
}

fn used(input: u32, output: u32) -> Reply {
    ok("").json(json!({ "usage": { "prompt_tokens": input, "completion_tokens": output } }))
}

fn stream(events_: impl IntoIterator<Item = Value>) -> Reply {
    events_.into_iter().fold(events(), |all, event| all.then(chunk(format!("data: {event}\n\n"))))
}

fn delta(text: &str) -> Value {
    json!({ "choices": [{ "delta": { "content": text } }], "usage": null })
}

fn done() -> Reply {
    chunk("data: [DONE]\n\n").then(end())
}

async fn one_call(provider: &str, path: &str, reply: Reply) -> Seawall {
    let upstream = Upstream::always(reply);
    let seawall = Seawall::before(&upstream, &format!("provider: {provider}")).await;
    let call = seawall.post(&format!("/api{path}")).json(json!({ "model": "m", "input": "Hello" }));
    call.open().await.whatever_comes().await;
    seawall
}

#[tokio::test]
async fn each_providers_counts_become_kinds_that_do_not_overlap() {
    let chat = json!({ "usage": {
        "prompt_tokens": 100, "completion_tokens": 50, "total_tokens": 150,
        "prompt_tokens_details": { "cached_tokens": 60, "cache_write_tokens": 10 },
        "completion_tokens_details": { "reasoning_tokens": 20 },
    }});
    let reasoning_beside = json!({ "usage": {
        "prompt_tokens": 100, "completion_tokens": 5, "total_tokens": 125,
        "completion_tokens_details": { "reasoning_tokens": 20 },
    }});
    let response = json!({ "usage": {
        "input_tokens": 100, "output_tokens": 50, "total_tokens": 150,
        "input_tokens_details": { "cached_tokens": 60 },
        "output_tokens_details": { "reasoning_tokens": 20 },
    }});
    let embedding = json!({ "usage": { "prompt_tokens": 8, "total_tokens": 8 } });
    let message = json!({ "usage": {
        "input_tokens": 100, "output_tokens": 50, "output_tokens_details": { "thinking_tokens": 20 },
        "cache_read_input_tokens": 60, "cache_creation_input_tokens": 10,
    }});
    let generated = json!({ "usageMetadata": {
        "promptTokenCount": 100, "cachedContentTokenCount": 60, "candidatesTokenCount": 50,
        "thoughtsTokenCount": 20, "toolUsePromptTokenCount": 7, "totalTokenCount": 177,
    }});
    let conversed = json!({ "usage": {
        "inputTokens": 100, "outputTokens": 50, "totalTokens": 220,
        "cacheReadInputTokens": 60, "cacheWriteInputTokens": 10,
    }});
    let in_vertex = "/v1/projects/p/locations/l/publishers/anthropic/models/m";
    let (gemini, claude) =
        (format!("{in_vertex}:generateContent"), format!("{in_vertex}:rawPredict"));
    let cases = [
        ("openai", "/v1/chat/completions", &chat, [30, 60, 10, 30, 20, 0]),
        ("openai", "/v1/chat/completions", &reasoning_beside, [100, 0, 0, 5, 20, 0]),
        ("openai", "/v1/responses", &response, [40, 60, 0, 30, 20, 0]),
        ("openai", "/v1/embeddings", &embedding, [8, 0, 0, 0, 0, 0]),
        ("azure-openai", "/openai/deployments/m/chat/completions", &chat, [30, 60, 10, 30, 20, 0]),
        ("openrouter", "/api/v1/chat/completions", &chat, [30, 60, 10, 30, 20, 0]),
        ("anthropic", "/v1/messages", &message, [100, 60, 10, 30, 20, 0]),
        ("gemini", "/v1beta/models/m:generateContent", &generated, [40, 60, 0, 50, 20, 7]),
        ("vertex", &gemini, &generated, [40, 60, 0, 50, 20, 7]),
        ("vertex", &claude, &message, [100, 60, 10, 30, 20, 0]),
        ("bedrock", "/model/m/converse", &conversed, [100, 60, 10, 50, 0, 0]),
    ];
    for (provider, path, body, [a, b, c, d, e, f]) in cases {
        let seawall = one_call(provider, path, ok("").json(body.clone())).await;
        assert_counted(&seawall, [a, b, c, d, e, f, 0, 0]).await;
        assert!(seawall.metric("seawall_tokens_total{model=\"m\"}").await > 0.0, "{path}");
    }
}

#[tokio::test]
async fn streams_are_counted_by_their_reports() {
    let usage = json!({ "choices": [], "usage": { "prompt_tokens": 9, "completion_tokens": 2 } });
    let chat = stream([delta("Some words of text"), usage]).then(done());
    let seawall = one_call("openai", "/v1/chat/completions", chat).await;
    assert_counted(&seawall, [9, 0, 0, 2, 0, 0, 0, 0]).await;

    let opening = json!({ "input_tokens": 9, "cache_read_input_tokens": 70, "output_tokens": 1 });
    let message = stream([
        json!({ "type": "message_start", "message": { "usage": opening } }),
        json!({ "type": "content_block_delta", "delta": { "text": "word ".repeat(80) } }),
        json!({ "type": "message_delta", "usage": { "input_tokens": null, "output_tokens": 30 } }),
        json!({ "type": "message_stop" }),
    ]);
    let seawall = one_call("anthropic", "/v1/messages", message.then(end())).await;
    assert_counted(&seawall, [9, 70, 0, 30, 0, 0, 0, 0]).await;

    let pieces = [1, 2, 3].map(|so_far| {
        json!({
            "candidates": [{ "content": { "parts": [{ "text": "Hi" }] }, "finishReason": "STOP" }],
            "usageMetadata": { "promptTokenCount": 9, "candidatesTokenCount": so_far },
        })
    });
    let array = chunked(200).then(chunk(format!("{:#}", json!(pieces)))).then(wait(ms(20)));
    for reply in [stream(pieces), array] {
        let path = "/v1beta/models/m:streamGenerateContent";
        let seawall = one_call("gemini", path, reply.then(end())).await;
        assert_counted(&seawall, [9, 0, 0, 3, 0, 0, 0, 0]).await;
    }
}

#[tokio::test]
async fn a_stream_of_binary_frames_is_counted() {
    let frame = |name: &str, payload: Value| {
        let header = [b"\x0b:event-type\x07\0", &[name.len() as u8][..], name.as_bytes()].concat();
        let rest = [&header, payload.to_string().as_bytes()].concat();
        let lengths = [rest.len() + 16, header.len()].map(|it| (it as u32).to_be_bytes()).concat();
        let summed = |bytes: Vec<u8>| {
            let mut crc = flate2::Crc::new();
            crc.update(&bytes);
            [&bytes[..], &crc.sum().to_be_bytes()].concat()
        };
        chunk(summed([summed(lengths), rest].concat()))
    };
    let reply = chunked(200)
        .header("content-type", "application/vnd.amazon.eventstream")
        .then(frame("contentBlockDelta", json!({ "delta": { "text": "Some words of text" } })))
        .then(frame("metadata", json!({ "usage": { "inputTokens": 9, "outputTokens": 2 } })));
    let upstream = Upstream::always(reply.then(end()));
    let seawall = Seawall::before(&upstream, "provider: bedrock").await;
    seawall.post("/api/model/m/converse-stream").json(json!({})).await;
    assert_counted(&seawall, [9, 0, 0, 2, 0, 0, 0, 0]).await;
}

#[tokio::test]
async fn a_send_whose_caller_left_counts_its_prompt_and_adds_no_label() {
    let upstream = Upstream::always(hold());
    let seawall = Seawall::before(&upstream, OPENAI).await;
    let call = seawall.chat("m").spawn();
    let held = upstream.held().await;
    call.hang_up().await;
    let prompt = held.request.body.len().div_ceil(4) as u32;
    assert_counted(&seawall, [0, 0, 0, 0, 0, 0, prompt, 0]).await;
    assert_eq!(seawall.metric("seawall_tokens_total{model=\"other\"}").await, f64::from(prompt));
}

#[tokio::test]
async fn a_last_event_is_read_whatever_its_size() {
    for size in [1, 3 * MIB] {
        let usage = json!({ "input_tokens": 9, "output_tokens": 30 });
        let response = json!({ "output": [{ "result": "x".repeat(size) }], "usage": usage });
        let reply = stream([
            json!({ "type": "response.created", "response": { "usage": null } }),
            json!({ "type": "response.output_text.delta", "delta": "word ".repeat(80) }),
            json!({ "type": "response.completed", "response": response }),
        ]);
        let seawall = one_call("openai", "/v1/responses", reply.then(end())).await;
        assert_counted(&seawall, [9, 0, 0, 30, 0, 0, 0, 0]).await;
    }
}

#[tokio::test]
async fn what_is_not_reported_is_counted_as_an_estimate() {
    let text = "word ".repeat(80);
    let unreported = stream([delta(&text), delta(&text)]).then(done());
    let seawall = one_call("openai", "/v1/chat/completions", unreported).await;
    assert_counted(&seawall, [0, 0, 0, 0, 0, 0, 8, 200]).await;

    let opening = json!({ "input_tokens": 9, "output_tokens": 1 });
    let cut = stream([
        json!({ "type": "message_start", "message": { "usage": opening } }),
        json!({ "type": "content_block_delta", "delta": { "text": text } }),
    ]);
    let seawall = one_call("anthropic", "/v1/messages", cut.then(close())).await;
    assert_counted(&seawall, [9, 0, 0, 1, 0, 0, 0, 99]).await;

    let unreadable = ok(text).header("content-encoding", "unheard-of");
    let seawall = one_call("openai", "/v1/chat/completions", unreadable).await;
    assert_counted(&seawall, [0, 0, 0, 0, 0, 0, 8, 100]).await;
}

#[tokio::test]
async fn large_and_compressed_answers_are_counted_whatever_their_text_says() {
    let usage = r#""usage" : {"prompt_tokens": 9, "completion_tokens": 2}"#;
    let decoy = json!({ "usage": { "prompt_tokens": 5000 } });
    for size in [0, 3 * MIB] {
        let filler = hex::encode(noise(size / 2));
        let choices = json!([{ "content": format!("{filler}{decoy}\\"), "input": decoy }]);
        let after = json!({ "say \"usage": decoy["usage"], "tool": { "input": decoy } });
        let last = format!(r#"{{"choices":{choices},{usage},"more":{after}}}"#);
        let first = format!(r#"{{{usage},"choices":{choices}}}"#);
        let zipped = ok(gzip(&last)).header("content-encoding", "gzip");
        for reply in [ok(last), ok(first), zipped] {
            let upstream = Upstream::always(reply);
            let seawall = Seawall::before(&upstream, OPENAI).await;
            assert_eq!(seawall.chat("m").await.status, 200);
            assert_counted(&seawall, [9, 0, 0, 2, 0, 0, 0, 0]).await;
        }
    }
}

#[tokio::test]
async fn replayed_stale_and_fetched_answers_spend_nothing() {
    let upstream = Upstream::always(used(5, 7));
    let settings = "{ provider: openai, retry: off, fallback: { stale: 1h } }";
    let seawall = Seawall::before(&upstream, settings).await;
    let write = seawall.post("/api/v1/responses").json(json!({ "conversation": "c" }));
    for _ in 0..2 {
        assert_eq!(write.clone().header("idempotency-key", "k").await.status, 200);
    }
    seawall.chat("m").await;
    seawall.get("/api/v1/responses/resp_1").await;
    assert_eq!(upstream.count(), 3);
    upstream.now([status(503)]);
    assert_eq!(seawall.chat("m").await.source(), Some("stale"));
    assert_counted(&seawall, [10, 0, 0, 14, 0, 0, 0, 0]).await;
}

#[tokio::test]
async fn labels_come_from_calls_that_succeeded() {
    let upstream = Upstream::in_turn([error(404, "model_not_found", "No"), used(5, 7)]);
    let settings = "{ provider: openai, usage: { by: [header.x-team] } }";
    let seawall = Seawall::before(&upstream, settings).await;
    seawall.chat("typo").header("x-team", "ghosts").await;
    seawall.chat("m").header("x-team", "search").await;
    let long = json!({ "input": [{ "model": "no", "text": "word ".repeat(999) }], "model": "m" });
    seawall.post("/api/v1/responses").json(long).await;

    for team in ["search", "none"] {
        let selector = format!("seawall_tokens_total{{model=\"m\",x_team=\"{team}\"}}");
        assert_eq!(seawall.metric(&selector).await, 12.0);
    }
    let metrics = seawall.metrics().await;
    assert!(!metrics.contains("typo") && !metrics.contains("ghosts"));
    let status = seawall.admin_call("GET", "/api/status").await.json();
    let shown = &status["upstreams"][0]["tokens"]["first"][0];
    assert_eq!((&shown["model"], &shown["by_kind"]["output"]), (&json!("m"), &json!(14)));
}

async fn stops_after_the_third(mut seawall: Seawall, upstream: &Upstream) {
    for _ in 0..3 {
        assert_eq!(seawall.chat("m").await.status, 200);
        seawall.signal("TERM").await;
        seawall.exited().await;
        seawall.restart().await;
    }
    for _ in 0..2 {
        let refused = seawall.chat("m").await;
        refused.assert_error(429, "rate_limited");
        // 2,015 tokens are owed.
        assert!((17_000..18_000).contains(&refused.retry_after()), "{refused:?}");
        seawall.restart().await;
    }
    assert_eq!(upstream.count(), 3);
}

#[tokio::test]
async fn a_daily_limit_counts_what_was_used_across_restarts() {
    let upstream = Upstream::always(used(5, 4000));
    let policy = Policy::api(&upstream, DAILY).set("shutdown: { drain: 100ms }");
    stops_after_the_third(policy.start().await, &upstream).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_daily_limit_in_redis_counts_what_was_used_across_restarts() {
    let folder = tempfile::tempdir().unwrap();
    let (_server, address) = redis_server(folder.path()).await;
    let upstream = Upstream::always(used(5, 4000));
    let policy = Policy::api(&upstream, DAILY).set("shutdown: { drain: 100ms }");
    let policy = policy.set(&format!("store: {{ redis: 'redis://{address}' }}"));
    let seawall = policy.env("SEAWALL_STORE_KEY", &"1".repeat(64)).start().await;
    stops_after_the_third(seawall, &upstream).await;
}

#[tokio::test]
async fn a_kill_does_not_refill_a_lasting_limit() {
    let upstream = Upstream::always(ok(""));
    let policy = Policy::api(&upstream, "rate_limit: { requests: 1/h, per: [credential] }");
    let mut seawall = policy.env("SEAWALL_STORE_KEY", &"1".repeat(64)).start().await;
    assert_eq!(seawall.get("/api/x").bearer("a").await.status, 200);
    let file = seawall.folder().join("state/seawall/limits.bin");
    eventually("the limit to be saved", async || file.exists()).await;
    seawall.restart().await;
    seawall.get("/api/x").bearer("a").await.assert_error(429, "rate_limited");
    assert_eq!(seawall.get("/api/x").bearer("b").await.status, 200);

    seawall.kill().await;
    std::fs::write(file, "damaged").unwrap();
    seawall.restart().await;
    assert_eq!(seawall.get("/api/x").bearer("a").await.status, 200);
}

#[tokio::test]
async fn tokens_that_were_reserved_and_not_used_go_back() {
    let upstream = Upstream::in_turn([error(400, "invalid", "No"), used(5, 7)]);
    let seawall = Seawall::before(&upstream, DAILY).await;
    let body = json!({ "model": "m", "max_tokens": 9000 });
    for expected in [400, 200, 200, 200] {
        let answer = seawall.post("/api/v1/chat/completions").json(body.clone()).await;
        assert_eq!(answer.status, expected);
    }
}

#[tokio::test]
async fn a_pools_limit_and_labels_apply_to_what_its_members_used() {
    let usage = json!({ "usage": { "prompt_tokens": 5, "completion_tokens": 4000 } });
    let upstream = Upstream::always(stream([delta("Hi"), usage]).then(done()));
    let pool = "upstreams: { api: { provider: openai, pool: [a, b], \
                rate_limit: { tokens: 10000/d }, usage: { by: [header.x-team] } } }";
    let policy = Policy::new().upstream("a", &upstream, OPENAI).upstream("b", &upstream, OPENAI);
    let seawall = policy.set(pool).start().await;
    for expected in [200, 200, 200, 429] {
        assert_eq!(seawall.chat("m").header("x-team", "search").await.status, expected);
    }
    assert_eq!(seawall.metric("seawall_tokens_total{x_team=\"search\"}").await, 12_015.0);
    assert_eq!(seawall.metric("seawall_tokens_total").await, 12_015.0);
}
