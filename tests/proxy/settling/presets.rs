//! Each preset's lookup, and one that a user writes.

use super::*;

/// Loses the reply to a write, and answers each look from that write's body.
async fn settle(
    settings: &str,
    write: impl FnOnce(&InProcess) -> Call,
    listed: impl Fn(&Value, &Seen) -> Value + Send + 'static,
) -> (Answer, Vec<Seen>) {
    let mut written = Value::Null;
    let upstream = Upstream::with(move |request| {
        if request.method == "GET" {
            return status(200).json(listed(&written, request));
        }
        let form = || form_urlencoded::parse(&request.body).into_owned().collect();
        written = serde_json::from_slice(&request.body).unwrap_or_else(|_| form());
        reset()
    });
    let seawall = InProcess::before(&upstream, settings);
    (write(&seawall).await, upstream.seen())
}

#[track_caller]
fn record(answer: &Answer, status: u16) -> Value {
    assert_eq!((answer.status, answer.source()), (status, Some("settled")), "{answer:?}");
    assert_eq!(answer.header("content-type"), Some("application/json"));
    answer.json()
}

#[tokio::test(start_paused = true)]
async fn postmark_is_searched_by_a_marker_and_its_record_is_reshaped() {
    let mail =
        r#"{"To": "a@b.test", "MessageStream": "news", "Size": 1.10, "Metadata": {"own": "1"}}"#;
    let (answer, seen) = settle(
        "{ provider: postmark, settle: { marker: on } }",
        |seawall| seawall.post("/api/email").body(mail).chunked(),
        |mail, _| {
            let found =
                json!({ "MessageID": "m1", "ReceivedAt": "then", "Metadata": mail["Metadata"] });
            json!({ "Messages": [{ "MessageID": "m0", "Metadata": {} }, found] })
        },
    )
    .await;
    let marker = seen[0].json()["Metadata"]["seawall"].as_str().unwrap().to_owned();
    let kept = r#"{"To":"a@b.test","MessageStream":"news","Size":1.10,"Metadata":{"own":"1","#;
    assert_eq!(seen[0].text(), format!(r#"{kept}"seawall":"{marker}"}}}}"#));
    let query = format!("count=10&offset=0&metadata_seawall={marker}&messagestream=news");
    assert_eq!(seen[1].target, format!("/messages/outbound?{query}"));
    let sent = json!({ "To": "a@b.test", "SubmittedAt": "then", "MessageID": "m1", "ErrorCode": 0, "Message": "OK" });
    assert_eq!(record(&answer, 200), sent);
}

#[tokio::test(start_paused = true)]
async fn a_mail_with_a_large_attachment_is_settled_too() {
    let mail = json!({ "Attachments": [{ "Content": "a".repeat(4 * MIB) }], "To": "a@b.test" });
    let (answer, _) = settle(
        "{ provider: postmark, settle: { marker: on } }",
        |seawall| seawall.post("/api/email").json(mail),
        |mail, _| json!({ "Messages": [{ "Metadata": mail["Metadata"] }] }),
    )
    .await;
    assert_eq!(record(&answer, 200)["To"], "a@b.test");
}

#[tokio::test(start_paused = true)]
async fn a_request_is_left_as_it_is_unless_markers_are_on_and_it_has_room() {
    let full: Value = (0..10).map(|number| (format!("key{number}"), "")).collect();
    for (provider, marker, path, body) in [
        ("postmark", "off", "/email", json!({ "To": "a@b.test" })),
        ("postmark", "on", "/email", json!({ "metadata": full })),
        ("postmark", "on", "/email", json!(["no object"])),
        (
            "slack",
            "on",
            "/api/chat.postMessage",
            json!({ "channel": "C1", "metadata": { "event_type": "own" } }),
        ),
        ("slack", "on", "/api/chat.postEphemeral", json!({ "channel": "C1" })),
        ("openai", "off", "/v1/fine_tuning/jobs", json!({ "model": "m" })),
    ] {
        let settings = format!("{{ provider: {provider}, settle: {{ marker: {marker} }} }}");
        let write = |seawall: &InProcess| seawall.post(&format!("/api{path}")).json(body.clone());
        let (answer, seen) = settle(&settings, write, |_, _| json!([])).await;
        assert_unknown(&answer);
        assert_eq!((seen.len(), seen[0].text()), (1, &*body.to_string()));
    }
}

#[tokio::test(start_paused = true)]
async fn an_observed_write_is_neither_marked_nor_looked_for() {
    let upstream = Upstream::always(reset());
    let settings = "{ provider: github, mode: observe, settle: { marker: on } }";
    let seawall = InProcess::before(&upstream, settings);
    seawall.post("/api/repos/a/b/issues").json(json!({ "title": "Bug" })).await;
    sleep(ms(60_000)).await;
    assert_eq!((upstream.count(), upstream.last().json()), (1, json!({ "title": "Bug" })));
}

#[tokio::test(start_paused = true)]
async fn slack_is_searched_in_the_channel_or_the_thread() {
    let settings = "{ provider: slack, settle: { marker: on } }";
    let history = |post: &Value, _: &Seen| {
        let metadata =
            post["metadata"].as_str().map_or(post["metadata"].clone(), |it| it.parse().unwrap());
        json!({ "ok": true, "messages": [{ "ts": "2.0" }, { "ts": "1.5", "metadata": metadata }] })
    };
    let post = |seawall: &InProcess| seawall.post("/api/api/chat.postMessage");
    let (answer, seen) =
        settle(settings, |it| post(it).json(json!({ "channel": "C1" })), history).await;
    assert!(seen[1].target.starts_with("/api/conversations.history?channel=C1&oldest="));
    let message = json!({ "ts": "1.5", "metadata": seen[0].json()["metadata"] });
    assert_eq!(
        record(&answer, 200),
        json!({ "ok": true, "channel": "C1", "ts": "1.5", "message": message })
    );

    let reply = [("channel", "C1"), ("thread_ts", "1.0")];
    let (answer, seen) = settle(settings, |it| post(it).form(&reply), history).await;
    assert!(seen[1].target.starts_with("/api/conversations.replies?channel=C1&ts=1.0&oldest="));
    assert_eq!(record(&answer, 200)["ts"], "1.5");
}

#[tokio::test(start_paused = true)]
async fn github_issues_and_comments_are_found_by_content_or_by_a_hidden_marker() {
    let issues = |issue: &Value, _: &Seen| {
        let listed = |id, at| json!({ "id": id, "title": issue["title"], "body": issue["body"], "created_at": at });
        let mut pull_request = listed(3, Timestamp::now());
        pull_request["pull_request"] = json!({});
        json!([listed(2, Timestamp::now()), pull_request, listed(1, Timestamp::UNIX_EPOCH)])
    };
    let open = |it: &InProcess| it.post("/api/repos/a/b/issues").json(json!({ "title": "Bug" }));
    let (answer, seen) = settle("provider: github", open, issues).await;
    assert_eq!(
        (record(&answer, 201)["id"].as_u64(), seen[0].text()),
        (Some(2), r#"{"title":"Bug"}"#)
    );

    for (marker, end) in [("off", "LGTM"), ("on", " -->")] {
        let (answer, seen) = settle(
            &format!("{{ provider: github, settle: {{ marker: {marker} }} }}"),
            |it| it.post("/api/repos/a/b/issues/7/comments").json(json!({ "body": "LGTM" })),
            |comment, _| json!([{ "id": 5, "body": comment["body"], "created_at": Timestamp::now() }]),
        )
        .await;
        let body = record(&answer, 201)["body"].as_str().unwrap().to_owned();
        assert!(body.starts_with("LGTM") && body.ends_with(end), "{body}");
        assert!(seen[1].target.starts_with("/repos/a/b/issues/7/comments?since=2"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_pull_request_is_found_by_its_branches_and_then_fetched_whole() {
    for head in ["fix", "fork:fix"] {
        let (answer, _) = settle(
            "provider: github",
            |it| {
                it.post("/api/repos/a/b/pulls")
                    .json(json!({ "head": head, "base": "main", "issue": 4 }))
            },
            |_, look| match &*look.target {
                "/repos/a/b/pulls/4" => json!({ "number": 4, "commits": 2 }),
                _ => json!([{
                    "id": 9, "number": 4, "created_at": Timestamp::now(),
                    "head": { "ref": "fix", "label": "fork:fix" }, "base": { "ref": "main" },
                }]),
            },
        )
        .await;
        assert_eq!(record(&answer, 201)["commits"], 2);
    }
}

#[tokio::test(start_paused = true)]
async fn openai_batches_are_found_by_content_and_fine_tuning_jobs_by_a_marker() {
    let listed = |made: &Value, _: &Seen| {
        let mut made = made.clone();
        (made["id"], made["created_at"]) = ("made".into(), Timestamp::now().as_second().into());
        json!({ "data": [made, { "id": "other", "created_at": Timestamp::now().as_second() }] })
    };
    let batch = json!({ "input_file_id": "file-1", "endpoint": "/v1/responses" });
    let (answer, _) =
        settle("provider: openai", |it| it.post("/api/v1/batches").json(batch), listed).await;
    assert_eq!(record(&answer, 200)["id"], "made");

    let tune =
        |it: &InProcess| it.post("/api/v1/fine_tuning/jobs").json(json!({ "metadata": null }));
    let (answer, seen) = settle("{ provider: openai, settle: { marker: on } }", tune, listed).await;
    let marker = record(&answer, 200)["metadata"]["seawall"].as_str().unwrap().to_owned();
    assert_eq!(seen[1].target, format!("/v1/fine_tuning/jobs?metadata%5Bseawall%5D={marker}"));
}

#[tokio::test(start_paused = true)]
async fn a_users_own_lookup_escapes_what_it_fills_in() {
    let settings = r#"
        routes:
          - name: order
            match: POST /shops/{shop}/orders
            lookup:
              list: /shops/{path.shop}/by/{json.ref}?note={json.note?}
              match: { json.ref: "{json.ref}" }
              id: json.id
              created: json.at
    "#;
    let listed =
        |order: &Value, _: &Seen| json!([{ "id": 1, "ref": order["ref"], "at": Timestamp::now() }]);
    let order = |reference: &'static str| {
        move |it: &InProcess| {
            it.post("/api/shops/s%201/orders?api_key=k").json(json!({ "ref": reference }))
        }
    };
    let (answer, seen) = settle(settings, order("a/b?c&d"), listed).await;
    assert_eq!(record(&answer, 200)["id"], 1);
    assert_eq!(seen[1].target, "/shops/s%201/by/a%2Fb%3Fc%26d?api_key=k");

    let (answer, seen) = settle(settings, order(".."), listed).await;
    assert_unknown(&answer);
    assert_eq!(seen.len(), 1);
}
