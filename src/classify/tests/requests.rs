use super::*;
use crate::{policy::Selector, util::Digest};

const CHAT: &str = "/v1/chat/completions";

fn with_view<T>(
    route: &Route,
    target: &str,
    pairs: &[(&str, &str)],
    body: &str,
    read: impl FnOnce(&RequestView) -> T,
) -> T {
    let (target, headers) = (target.parse().unwrap(), headers(pairs));
    read(&RequestView::new(route, &Method::POST, &target, &headers, Some(body.as_bytes())))
}

fn selector(text: &str) -> Selector {
    text.parse().unwrap()
}

fn get(route: &Route, target: &str, content_type: &str, body: &str, field: &str) -> Option<String> {
    with_view(route, target, &[("content-type", content_type)], body, |view| {
        view.get(&selector(field)).map(|value| String::from_utf8(value.into_owned()).unwrap())
    })
}

#[test]
fn digests_never_change() {
    let route = route("identity: [header.a, header.b]", "/");
    let credential = with_view(&route, "/", &[("b", "key")], "", |view| view.credential());
    let digests = [Digest::of([&b"a"[..], b"bc"]), Digest(1).and(b"a"), credential];
    let pinned = [
        0xbca1af1f8d802e77c8a3b470153aa77c,
        0x91971a5486defb8369ee823a086b79a4,
        0x1e92ec2c9fcb9b026e56b08671c23124,
    ];
    assert_eq!(digests, pinned.map(Digest));
    assert_ne!(digests[0], Digest::of([&b"ab"[..], b"c"]));
}

#[test]
fn a_credential_is_all_that_names_the_caller_and_nothing_else() {
    let credential =
        |keys, pairs| with_view(&route(keys, "/"), "/", pairs, "", |it| it.credential());
    let (stripe, key) = ("provider: stripe", ("authorization", "Bearer a"));
    let (alone, traced) = ([key], [key, ("x-trace", "1")]);
    let (connected, twice) = ([key, ("stripe-account", "acct_1")], [key, key]);
    assert_eq!(credential(stripe, &alone), credential(stripe, &traced));
    assert_ne!(credential(stripe, &alone), credential(stripe, &connected));
    assert_ne!(credential(stripe, &alone), credential(stripe, &twice));

    let overlaid = "provider: stripe, headers: { authorization: Bearer a }";
    assert_eq!(credential(overlaid, &[("authorization", "dummy")]), credential(stripe, &alone));
}

#[test]
fn absent_empty_repeated_and_swapped_fields_all_differ() {
    let route = route("", "/");
    let by = [selector("form.a"), selector("form.b")];
    let bodies = ["", "a=", "b=", "a=1", "b=1", "a=1&a=1", "a=1&b=1", "a=11", "a=%ff", "a=%fe"];
    let digests = bodies.map(|body| with_view(&route, "/", &[], body, |view| view.digest(&by)));
    assert_eq!(std::collections::HashSet::from(digests).len(), bodies.len());
}

#[test]
fn a_form_field_is_read_from_a_form_of_either_kind_or_from_the_query() {
    let route = route("", "/");
    let to = |target, content_type, body| get(&route, target, content_type, body, "form.To");
    let encoded = "application/x-www-form-urlencoded; charset=utf-8";
    let parts = "--x\r\nContent-Disposition: form-data; name=\"a\"; filename=\"To\"\r\n\r\nno\r\n\
                 --x\r\nContent-Disposition: form-data; name=\"To\"\r\n\r\n+1 2\r\n--x--\r\n";
    assert_eq!(to("/", encoded, "NotTo=0&%54o=%2B1+2").unwrap(), "+1 2");
    assert_eq!(to("/", "multipart/form-data; boundary=\"x\"", parts).unwrap(), "+1 2");
    assert_eq!(to("/?To=%2B1+2", "application/json", "{}").unwrap(), "+1 2");
    assert_eq!(to("/", "application/json", r#"{"text":"&To=1&"}"#), None);
    assert_eq!(to("/", "multipart/form-data; boundary=x", &parts[..parts.len() - 10]), None);
}

#[test]
fn every_2010_path_names_its_account() {
    let upstream = upstream("provider: twilio");
    for rest in [".json", "", "/Messages.json", "/Calls", "/Calls/CA1/Payments.json", "/Keys/K1"] {
        let path = format!("/2010-04-01/Accounts/AC1{rest}");
        let route = &upstream.routes[upstream.route_index(&Method::POST, &path)];
        assert_eq!(get(route, &path, "", "", "path.account").as_deref(), Some("AC1"), "{path}");
    }
}

#[test]
fn a_field_is_found_behind_megabytes_that_mention_it() {
    let prompt = r#"\"model\": \"decoy\" \\"#.repeat(100_000);
    let body = format!(r#"{{"messages":[{{"model":"inner","text":"{prompt}"}}],"model":"real"}}"#);
    assert_eq!(get(&route("", "/"), "/", "", &body, "json.model").unwrap(), "real");
}

#[test]
fn tokens_are_a_quarter_of_the_text_or_what_is_reserved() {
    let tokens = |provider, body: String| {
        with_view(&route(provider, CHAT), CHAT, &[], &body, |view| view.estimated_tokens())
    };
    let (openai, anthropic) = ("provider: openai", "provider: anthropic");
    let prompt = |text: &str| format!(r#"{{"max_tokens":3000,"content":"{text}"}}"#);
    let near = |tokens: u32, expected: u32| (expected..expected + 20).contains(&tokens);
    assert_eq!(tokens(openai, prompt("hello")), 3000);
    assert!(near(tokens(anthropic, prompt("hello")), 1));
    assert!(near(tokens(openai, prompt(&"x".repeat(40_000))), 10_000));
    assert!(near(tokens(anthropic, prompt(&r"\u4e2d".repeat(4000))), 3000));

    let base64 = "QUJD".repeat(100_000);
    assert!(near(tokens(anthropic, prompt(&format!("data:image/png;base64,{base64}"))), 1000));
    assert!(near(tokens(anthropic, format!(r#"[{{"data": "{base64}"}}]"#)), 1000));
    assert!(near(tokens(anthropic, format!(r#"{{"data":"{}"}}"#, "one ".repeat(5000))), 5000));
    // Long texts are sampled, wherever in them a medium falls.
    let (prose, small) = ("one ".repeat(20_000), &base64[..4000]);
    for shift in (0..4000).step_by(20) {
        let before = &prose[..shift];
        let body = format!(
            r#"["{before}",{{"type":"image","source":{{"data":"{small}{small}"}}}},"{prose}"]"#
        );
        assert!(near(tokens(anthropic, body), 21_000 + shift as u32 / 4), "{shift}");
    }
    let escaped = tokens(anthropic, prompt(&r"\u4e2d".repeat(400_000)));
    assert!((280_000..320_000).contains(&escaped), "{escaped}");
    assert_eq!(tokens(openai, base64), 0);
}
