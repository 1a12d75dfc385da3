//! The presets, against their own examples and against `exchanges.jsonl`: made-up exchanges that
//! follow the providers' documentation, model-labelled.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use super::*;
use crate::{
    policy::{Canned, ExampleRequest, preset},
    resend::explain,
    util::Digest,
};

fn presets() -> HashMap<&'static str, Arc<Upstream>> {
    preset::names().map(|name| (name, upstream(&format!("provider: {name}")))).collect()
}

/// Every exchange that `reshape` accepts must get its label. Returns how many it accepted.
fn check_exchanges(reshape: impl Fn(&mut Canned) -> bool) -> usize {
    let presets = presets();
    let (mut checked, mut wrong) = (0, Vec::new());
    for line in include_str!("exchanges.jsonl").lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let text = |pointer| case.pointer(pointer).and_then(Value::as_str).unwrap();
        let request = ExampleRequest {
            method: text("/request/method").parse().unwrap(),
            path: text("/request/path").parse().unwrap(),
            headers: HeaderMap::new(),
            body: Default::default(),
        };
        let fields = case["response"]["headers"].as_object().unwrap().iter();
        let fields: Vec<_> = fields.map(|(name, it)| (&**name, it.as_str().unwrap())).collect();
        let mut response = Canned {
            status: case["response"]["status"].to_string().parse().unwrap(),
            headers: headers(&fields),
            body: text("/response/body").to_owned().into(),
        };
        if !reshape(&mut response) {
            continue;
        }
        checked += 1;
        let found = explain(&presets[text("/provider")], &request, &response);
        let found =
            (found.class, found.resend.is_ok(), found.wait.map(|wait| wait.as_millis() as u64));
        let label =
            (text("/class").parse().unwrap(), case["resend"] == true, case["wait_ms"].as_u64());
        if found != label {
            wrong.push(format!("{}: {found:?}, not {label:?}", text("/id")));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    checked
}

#[test]
fn every_exchange_gets_its_class_resend_and_wait() {
    assert!(check_exchanges(|_| true) > 200);
}

#[test]
fn compression_changes_no_verdict() {
    for encoding in ENCODINGS {
        check_exchanges(|response| {
            response.headers.insert("content-encoding", encoding.parse().unwrap());
            response.body = compress(encoding, &response.body).into();
            true
        });
    }
}

#[test]
fn an_error_may_come_in_an_array_or_spread_over_lines() {
    let checked = check_exchanges(|response| {
        let Ok(error @ Value::Object(_)) = serde_json::from_slice(&response.body) else {
            return false;
        };
        response.body = format!("\u{feff}{:#}\n", Value::Array(vec![error])).into();
        !response.status.is_success()
    });
    assert!(checked > 100);
}

#[test]
fn a_code_in_either_header_or_body_is_enough() {
    const NAMES: [&str; 2] = ["x-twilio-error-code", "x-pm-apierrorcode"];
    let body_only =
        check_exchanges(|response| NAMES.iter().any(|it| response.headers.remove(*it).is_some()));
    let header_only = check_exchanges(|response| {
        response.body.clear();
        NAMES.iter().any(|name| response.headers.contains_key(*name))
    });
    assert!(body_only > 20 && header_only == body_only);
}

#[test]
fn examples_hold_and_cover_every_rule_and_route() {
    for (name, upstream) in presets() {
        let routes = upstream.routes.iter();
        let rules = routes.clone().flat_map(|route| &route.dialect.rules).map(|rule| &rule.name);
        let mut rules: BTreeSet<_> = rules.collect();
        let mut routes: BTreeSet<_> = routes.skip(1).map(|route| &route.name).collect();
        for example in &upstream.examples {
            let (found, expect) =
                (explain(&upstream, &example.request, &example.response), &example.expect);
            let rule = found.rule.as_ref().map(|rule| &rule.name);
            let holds = found.class == expect.class
                && expect.rule.as_deref().is_none_or(|it| rule.is_some_and(|rule| **rule == *it))
                && expect.resend.is_none_or(|resend| found.resend.is_ok() == resend)
                && expect.wait.is_none_or(|wait| found.wait == Some(wait));
            assert!(holds, "{name} {}: {} by {rule:?}", example.name, found.class);
            rules.retain(|name| Some(*name) != rule);
            routes.remove(&found.route.name);
        }
        assert!(rules.is_empty() && routes.is_empty(), "{name}: none for {rules:?} {routes:?}");
    }
}

/// The key under which the refusal in the example `name` is remembered for a request.
fn memory_key(upstream: &Upstream, name: &str, body: &str) -> Digest {
    let example = upstream.examples.iter().find(|example| *example.name == *name).unwrap();
    let ExampleRequest { method, path, headers, .. } = &example.request;
    let found = explain(upstream, &example.request, &example.response);
    RequestView::new(&found.route, method, path, headers, Some(body.as_bytes()))
        .digest(&found.rule.unwrap().remember.as_ref().unwrap().by)
}

#[test]
fn a_remembered_refusal_covers_a_repeat_but_no_call_that_could_work() {
    let presets = presets();
    let models = [r#"{"model":"a"}"#, r#"{"n":2,"model":"a"}"#, r#"{"model":"b"}"#];
    let senders = ["To=1&From=1&Body=a", "Body=b&From=1&To=1", "To=1&From=2&Body=a"];
    let scenes = [
        ("twilio", "invalid_number", senders),
        ("twilio", "opted_out", senders),
        ("twilio", "not_a_mobile", ["To=1&From=2", "To=1&From=3", "To=4&From=2"]),
        (
            "twilio",
            "verification_blocked",
            ["To=1&Channel=sms", "To=1&Channel=sms&Locale=fr", "To=1&Channel=call"],
        ),
        (
            "postmark",
            "inactive_recipient",
            [r#"{"To":"a"}"#, r#"{"To":"a","Tag":"b"}"#, r#"{"To":"a","MessageStream":"b"}"#],
        ),
        ("slack", "channel_closed", ["channel=1&text=a", "channel=1&text=b", "channel=2&text=a"]),
        ("openai", "no_credit", models),
        ("anthropic", "no_credit", models),
        ("gemini", "daily_quota", models),
    ];
    for (provider, example, bodies) in scenes {
        let [refused, repeat, other] = bodies.map(|it| memory_key(&presets[provider], example, it));
        assert!(refused == repeat && refused != other, "{provider} {example}");
    }
}

#[test]
fn only_what_cannot_be_reversed_is_remembered_at_once_or_for_long() {
    for upstream in presets().values() {
        for rule in upstream.routes.iter().flat_map(|route| &route.dialect.rules) {
            let Some(remember) = &rule.remember else { continue };
            let is_cautious = remember.after >= 3 && remember.lasts.is_none();
            let is_lasting = matches!(&*rule.name, "invalid_number" | "not_a_mobile");
            assert_ne!(is_cautious, is_lasting, "{}", rule.name);
        }
    }
}
