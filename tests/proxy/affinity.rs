//! A call that names something which one upstream made goes to that upstream.

use std::collections::BTreeSet;

use crate::{
    pools::{member, members, pool_policy},
    support::*,
};

const OPENAI: &str = "provider: openai";

/// Makes responses whose ids end in the member's number, and knows only its own.
fn stateful(request: &Seen) -> Reply {
    let body = serde_json::from_slice::<Value>(&request.body).unwrap_or_default();
    let own = format!("_{}", member(request));
    let in_path = request.target.strip_prefix("/v1/responses/");
    let named = body["previous_response_id"].as_str().or(body["input"][0]["id"].as_str());
    let made = json!({ "id": format!("resp_{}{own}", fastrand::u64(..)) });
    match (in_path, named) {
        (Some(id), _) if !id.ends_with(&own) => status(404),
        (_, Some(id)) if !id.ends_with(&own) => error(400, "not_found", &format!("No {id} here")),
        _ if body["temperature"] == 9 => error(400, "too_hot", "Too hot"),
        _ if body["stream"] == true => events()
            .then(chunk(format!(
                "data: {}\n\n",
                json!({ "type": "response.created", "response": made })
            )))
            .then(chunk("data: {\"type\":\"response.output_text.delta\",\"delta\":\"Hi\"}\n\n"))
            .then(chunk("data: {\"type\":\"response.completed\"}\n\n"))
            .then(end()),
        _ => status(200).header("content-encoding", "gzip").body(gzip(made.to_string())),
    }
}

fn id_of(answer: &Answer) -> String {
    let text = match answer.header("content-encoding") {
        Some(_) => std::io::read_to_string(flate2::read::GzDecoder::new(&answer.body[..])).unwrap(),
        None => answer.text().into(),
    };
    text.split('"').find(|word| word.starts_with("resp_")).unwrap().into()
}

fn respond(seawall: &InProcess, body: Value) -> Call {
    seawall.post("/api/v1/responses").json(body)
}

fn following(seawall: &InProcess, id: &str) -> Call {
    respond(seawall, json!({ "model": "m", "previous_response_id": id }))
}

fn pool(upstream: &Upstream) -> InProcess {
    InProcess::start(&pool_policy(upstream, 3, "", OPENAI), upstream)
}

/// `api` is the member 0, and its spare the member 1.
fn with_spare(upstream: &Upstream) -> InProcess {
    let own = "{ provider: openai, retry: off, fallback: { upstream: spare }, headers: { authorization: '0' } }";
    let spare = "{ provider: openai, headers: { authorization: '1' } }";
    InProcess::start(&Policy::api(upstream, own).upstream("spare", upstream, spare), upstream)
}

#[tokio::test(start_paused = true)]
async fn a_conversation_stays_with_the_member_that_began_it() {
    fastrand::seed(0);
    let upstream = Upstream::with(stateful);
    let seawall = pool(&upstream);
    for stream in [false, true].repeat(10) {
        let first = respond(&seawall, json!({ "model": "m", "stream": stream })).await;
        let second = following(&seawall, &id_of(&first)).await;
        let read = seawall.get(&format!("/api/v1/responses/{}", id_of(&second))).await;
        assert_eq!(read.status, 200);
    }
    assert_eq!((upstream.count(), BTreeSet::from_iter(members(&upstream)).len()), (60, 3));
}

#[tokio::test(start_paused = true)]
async fn a_process_that_knows_nothing_finds_the_holder_and_remembers_it() {
    let upstream = Upstream::with(stateful);
    let seawall = pool(&upstream);
    let reasoning =
        json!({ "input": [{ "type": "reasoning", "id": "rs_1", "encrypted_content": "x" }] });
    for _ in 0..2 {
        assert_eq!(following(&seawall, "resp_2").await.status, 200);
        assert_eq!(respond(&seawall, reasoning.clone()).await.status, 200);
    }
    assert_eq!(members(&upstream), [0, 1, 2, 0, 1, 2, 1]);
}

#[tokio::test(start_paused = true)]
async fn the_caller_hears_what_the_holder_said() {
    let upstream = Upstream::with(stateful);
    let seawall = pool(&upstream);
    let too_hot = json!({ "previous_response_id": "resp_1", "temperature": 9 });
    assert_eq!(respond(&seawall, too_hot).await.json()["error"]["code"], "too_hot");
    assert_eq!(following(&seawall, "resp_9").await.json()["error"]["code"], "not_found");

    upstream.script(|it| if member(it) == 0 { status(503) } else { stateful(it) });
    assert_eq!(following(&seawall, "resp_0").await.status, 503);
    assert_eq!(following(&seawall, "resp_2").await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn no_other_member_is_tried_when_the_maker_is_down() {
    let upstream = Upstream::with(stateful);
    let seawall = pool(&upstream);
    let id = id_of(&respond(&seawall, json!({})).await);
    upstream.now([status(503)]);
    assert_eq!(following(&seawall, &id).await.status, 503);
    assert_eq!((upstream.count(), BTreeSet::from_iter(members(&upstream)).len()), (4, 1));
}

#[tokio::test(start_paused = true)]
async fn files_are_made_and_listed_at_the_first_member() {
    let upstream = Upstream::always(ok("{}"));
    let seawall = pool(&upstream);
    together((0..10).flat_map(|_| [seawall.post("/api/v1/files"), seawall.get("/api/v1/files")]))
        .await;
    assert_eq!(members(&upstream), [0; 20]);
}

#[tokio::test(start_paused = true)]
async fn a_model_in_the_path_of_a_computation_binds_nothing() {
    fastrand::seed(0);
    let upstream = Upstream::always(ok("{}"));
    let own = "routes: [{ name: rank, match: 'POST /rank/{model}', effect: none }]";
    let seawall = InProcess::start(&pool_policy(&upstream, 3, own, OPENAI), &upstream);
    together((0..30).map(|_| seawall.post("/api/rank/model-4"))).await;
    assert_eq!(BTreeSet::from_iter(members(&upstream)).len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_call_does_not_fail_over_to_a_spare_that_lacks_what_it_names() {
    let upstream = Upstream::with(|it| if member(it) == 0 { status(503) } else { stateful(it) });
    assert_eq!(following(&with_spare(&upstream), "resp_0").await.status, 503);
    assert_eq!(members(&upstream), [0]);
}

#[tokio::test(start_paused = true)]
async fn what_a_spare_made_in_an_outage_is_found_there_afterwards() {
    let upstream = Upstream::with(|it| if member(it) == 0 { status(503) } else { stateful(it) });
    let seawall = with_spare(&upstream);
    let id = id_of(&respond(&seawall, json!({})).await);
    upstream.script(stateful);

    let restarted = with_spare(&upstream);
    for seawall in [&seawall, &restarted] {
        let answer = following(seawall, &id).await;
        assert_eq!((answer.status, answer.header("seawall-upstream")), (200, Some("spare")));
    }
    assert_eq!(members(&upstream), [0, 1, 1, 0, 1]);
}
