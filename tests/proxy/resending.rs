//! One rule says whether a call goes again, and where: live, queued or failed over.

use crate::{
    queue::{enqueue, reaches},
    support::*,
};

const ROUNDS: &str = "
    retry: off
    breaker: off
    throttle: off
    queue: { base_delay: 10ms, max_delay: 10ms }
";
const HONOURS_KEYS: &str = "idempotency: { handled_by: upstream }";

async fn with_spare(main: &Upstream, spare: &Upstream, keys: [&str; 2]) -> Seawall {
    Policy::api(main, ROUNDS)
        .upstream("api", main, keys[0])
        .upstream("api", main, "fallback: { upstream: spare }")
        .upstream("spare", spare, ROUNDS)
        .upstream("spare", spare, keys[1])
        .start()
        .await
}

fn keys_seen(upstream: &Upstream) -> Vec<String> {
    upstream.seen().iter().map(|seen| seen.header("idempotency-key").unwrap().into()).collect()
}

#[tokio::test]
async fn a_queued_write_that_may_have_happened_stays_off_the_spare_in_later_rounds() {
    let main = Upstream::in_turn([close(), status(429), ok("made")]);
    let spare = Upstream::always(ok("made again"));
    let seawall = with_spare(&main, &spare, [HONOURS_KEYS, ""]).await;
    let location = enqueue(seawall.post("/api/orders")).await;
    assert_eq!(reaches(seawall.get(&location), "done").await["response"]["body"], "made");
    assert_eq!((keys_seen(&main), spare.count()), (vec![keys_seen(&main)[0].clone(); 3], 0));
}

#[tokio::test]
async fn a_write_that_the_spare_may_have_made_never_goes_back() {
    let main = Upstream::in_turn([status(429), ok("made again")]);
    let spare = Upstream::always(close());
    let seawall = with_spare(&main, &spare, [HONOURS_KEYS, ""]).await;
    let location = enqueue(seawall.post("/api/orders")).await;
    assert_eq!(reaches(seawall.get(&location), "dead").await["reason"], "outcome_unknown");
    assert_eq!((main.count(), spare.count()), (1, 1));
}

#[tokio::test]
async fn a_spare_that_honours_keys_gets_the_repeat_under_the_key_that_was_made_for_it() {
    let main = Upstream::in_turn([status(429), ok("made again")]);
    let spare = Upstream::in_turn([close(), status(429), ok("made")]);
    let seawall = with_spare(&main, &spare, ["", HONOURS_KEYS]).await;
    let location = enqueue(seawall.post("/api/orders")).await;
    assert_eq!(reaches(seawall.get(&location), "done").await["response"]["body"], "made");
    assert_eq!((main.count(), keys_seen(&spare)), (1, vec![keys_seen(&spare)[0].clone(); 3]));
}

#[tokio::test]
async fn a_write_whose_answer_breaks_off_at_the_spare_is_done() {
    let main = Upstream::in_turn([status(429), ok("made again")]);
    let spare = Upstream::always(chunked(200).then(chunk("ma")).then(wait(ms(50))).then(close()));
    let seawall = with_spare(&main, &spare, [HONOURS_KEYS, ""]).await;
    let location = enqueue(seawall.post("/api/orders")).await;
    let has_ended = async || seawall.get(&location).await.json()["history"][0]["attempts"] == 2;
    eventually("the end of the round", has_ended).await;
    assert_ne!(seawall.get(&location).await.json()["state"], "queued");
    assert_eq!((main.count(), spare.count()), (1, 1));
}

#[tokio::test]
async fn a_refusal_under_the_same_key_settles_a_lost_reply_whether_live_or_queued() {
    let upstream = Upstream::in_turn([close(), status(400), close(), status(400)]);
    let live = Policy::api(&upstream, HONOURS_KEYS).start().await;
    let answer = live.post("/api/orders").await;
    assert_eq!((answer.status, answer.is_outcome_unknown()), (400, false));

    let queued = Policy::api(&upstream, HONOURS_KEYS).upstream("api", &upstream, ROUNDS);
    let queued = queued.start().await;
    let location = enqueue(queued.post("/api/orders")).await;
    assert_eq!(reaches(queued.get(&location), "dead").await["reason"], "refused");
    assert_eq!(upstream.count(), 4);
}

#[tokio::test]
async fn explain_and_the_proxy_agree_on_a_wait() {
    for (wait, resent) in [(1, true), (60, false)] {
        let upstream = Upstream::in_turn([status(429).header("retry-after", wait), ok("")]);
        let seawall = Seawall::before(&upstream, "").await;
        assert_eq!(seawall.post("/api/").await.attempts(), 1 + u32::from(resent));

        let saved = seawall.folder().join("saved");
        std::fs::write(&saved, format!("HTTP/2 429\nretry-after: {wait}\n\n")).unwrap();
        let mut explain = std::process::Command::new(env!("CARGO_BIN_EXE_seawall"));
        explain.arg("explain").arg(seawall.folder().join(POLICY_FILE)).arg("api").arg(saved);
        let said = explain.arg("--json").output().unwrap().stdout;
        assert_eq!(serde_json::from_slice::<Value>(&said).unwrap()["resend"], resent);
    }
}
