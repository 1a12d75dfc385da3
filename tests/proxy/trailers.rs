//! A request's trailers stay with it when it is stored or goes to another upstream.

use crate::{
    queue::{QUEUED, later},
    support::*,
};

async fn with_trailer(call: Call) -> Answer {
    let call = call.header("content-type", "application/json").chunked();
    let body = encode_chunk(br#"{"model":"theirs"}"#);
    let mut wire = call.connect().await;
    wire.write([call.head().as_bytes(), &body, b"0\r\nx-sum: 7\r\n\r\n"].concat()).await.unwrap();
    wire.answer("POST").await.unwrap()
}

async fn assert_each_has_it(upstream: &Upstream, sends: usize) {
    upstream.has_seen(sends).await;
    for seen in upstream.seen() {
        assert_eq!(only(&seen.trailers, "x-sum"), Some("7"));
    }
}

#[tokio::test]
async fn a_queued_call_keeps_them() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, QUEUED).await;
    assert_eq!(with_trailer(later(seawall.post("/api/x"))).await.status, 202);
    assert_each_has_it(&upstream, 1).await;
}

#[tokio::test]
async fn a_dead_letter_is_replayed_with_them() {
    let upstream = Upstream::in_turn([status(400), ok("")]);
    let seawall = Seawall::before(&upstream, "dead_letter: true").await;
    assert_eq!(with_trailer(seawall.post("/api/x")).await.status, 400);
    seawall.metric_reaches("seawall_dead_letters", 1).await;
    seawall.command("dlq replay --upstream api").await.unwrap();
    assert_each_has_it(&upstream, 2).await;
}

#[tokio::test]
async fn a_spare_gets_them_whether_or_not_the_model_is_mapped() {
    for (models, model) in [("", "theirs"), ("models: { theirs: ours }", "ours")] {
        let (first, spare) = (Upstream::down(), Upstream::always(ok("")));
        let settings = format!("{{ retry: off, fallback: {{ upstream: spare, {models} }} }}");
        let seawall = Policy::api(&first, &settings).upstream("spare", &spare, "").start().await;
        assert_eq!(with_trailer(seawall.post("/api/x")).await.source(), Some("failover"));
        assert_each_has_it(&spare, 1).await;
        assert_eq!(spare.last().json()["model"], model);
    }
}
