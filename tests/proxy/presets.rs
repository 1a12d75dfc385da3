//! What presets do across calls, which their examples cannot show.

use crate::support::*;

const PROJECT: &str = "/api/v1/projects/a/locations/global";

#[tokio::test]
async fn a_key_outlives_an_hourly_token_but_its_answer_goes_to_no_other() {
    let upstream = Upstream::always(ok("the job"));
    let seawall = Seawall::before(&upstream, "provider: vertex").await;
    let create = |project: &str, token| {
        let call = seawall.post(&format!("{project}/batchPredictionJobs")).json(json!({}));
        call.header("idempotency-key", "1").bearer(token)
    };

    assert_eq!(create(PROJECT, "first").await.source(), None);
    assert_eq!(create(PROJECT, "first").await.source(), Some("replay"));
    create(PROJECT, "second").await.assert_error(422, "idempotency_conflict");
    assert_eq!(upstream.count(), 1);
    assert_eq!(create("/api/v1/projects/b/locations/global", "second").await.source(), None);
}

#[tokio::test(start_paused = true)]
async fn a_refused_token_stops_no_other_token_of_its_project() {
    let refusal = status(401).json(json!({ "error": { "status": "UNAUTHENTICATED" } }));
    let upstream = Upstream::always(refusal);
    let seawall = InProcess::before(&upstream, "provider: vertex");
    let call = seawall.post(&format!("{PROJECT}/publishers/google/models/m:generateContent"));
    for source in [None, None, None, Some("memory")] {
        assert_eq!(call.clone().bearer("old").await.source(), source);
    }
    upstream.now([ok("{}")]);
    assert_eq!(call.bearer("new").await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_mail_is_resent_under_one_key_only_where_keys_are_honoured() {
    let upstream = Upstream::in_turn([reset(), ok("{}"), reset()]);
    let seawall = InProcess::before(&upstream, "provider: resend");
    assert_eq!(seawall.post("/api/emails").await.status, 200);
    let [first, second] = &upstream.seen()[..] else { panic!("not two sends") };
    assert_eq!(first.headers["idempotency-key"], second.headers["idempotency-key"]);

    let lost = seawall.post("/api/broadcasts/1/send").await;
    assert_eq!((lost.attempts(), lost.json()["name"].as_str()), (1, Some("outcome_unknown")));
}

#[tokio::test(start_paused = true)]
async fn an_empty_balance_refuses_no_cheaper_call() {
    let upstream = Upstream::always(status(402).json(json!({ "error": { "code": 402 } })));
    let seawall = InProcess::before(&upstream, "provider: openrouter");
    let chat = |tokens: u32| {
        seawall.post("/api/api/v1/chat/completions").json(json!({ "max_tokens": tokens }))
    };
    for source in [None, None, None, Some("memory")] {
        let answer = chat(9000).await;
        assert_eq!((answer.class(), answer.source()), ("critical", source));
    }
    upstream.now([ok("{}")]);
    assert_eq!(chat(10).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_graphql_query_is_resent_and_a_mutation_is_not() {
    for settings in ["", "provider: github"] {
        let upstream = Upstream::always(status(502));
        let seawall = InProcess::before(&upstream, settings);
        for (document, attempts) in [("query { a }", 3), ("mutation { a }", 1)] {
            let call = seawall.post("/api/graphql").json(json!({ "query": document }));
            assert_eq!(call.await.attempts(), attempts, "{settings} {document}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_only_a_limit_header_states_is_kept() {
    for (settings, name, value) in [
        ("", "ratelimit", r#""default";r=0;t=6"#),
        ("provider: azure-openai", "x-rate-limit-reset-tokens", "6"),
    ] {
        let upstream = Upstream::in_turn([status(429).header(name, value), ok("")]);
        assert_eq!(InProcess::before(&upstream, settings).get("/api/x").await.status, 200);
        assert!(upstream.gaps()[0] >= ms(6000), "{name}: {:?}", upstream.gaps());
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_the_model_had_to_break_off_is_asked_for_again() {
    let ending = |reason| status(200).json(json!({ "choices": [{ "finish_reason": reason }] }));
    let upstream = Upstream::in_turn(["insufficient_system_resource", "stop"].map(ending));
    let seawall = InProcess::before(&upstream, "provider: openai");
    let answer = seawall.post("/api/chat/completions").json(json!({ "model": "m" })).await;
    assert_eq!((answer.class(), answer.attempts()), ("success", 2));
}
