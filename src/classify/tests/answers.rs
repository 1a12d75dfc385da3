use proptest::prelude::*;

use super::*;

const BROKE: &str = "rules: [{ name: broke, when: { code: broke }, class: critical }]";
const START: &[u8] = br#"{"code":"broke","pad":""#;

fn class_when_encoded(route: &Route, encoding: &str, body: &[u8]) -> Class {
    judge(route, 429, &[("content-encoding", encoding)], body).class
}

#[test]
fn with_no_rule_the_status_decides() {
    let route = route("", "/");
    let classes = [
        (Class::Success, &[101, 200, 204, 304, 307][..]),
        (Class::Throttled, &[429]),
        (Class::Transient, &[408, 500, 502, 503, 504, 529]),
        (Class::Permanent, &[400, 401, 404, 409, 501, 505]),
    ];
    for (class, statuses) in classes {
        for &status in statuses {
            assert_eq!(judge(&route, status, &[], "").class, class, "{status}");
        }
    }
}

#[test]
fn a_success_is_read_only_where_errors_hide() {
    let needs = |keys: &str| needs_body(&route(keys, "/"), StatusCode::OK);
    assert!(!needs(BROKE));
    assert!(needs(&format!("errors_in_success: true, {BROKE}")));
    assert!(needs("rules: [{ name: a, when: { status: 2xx, json.ok: false }, class: permanent }]"));
    assert!(!needs("rules: [{ name: a, when: { status: 200, header.ok: 0 }, class: permanent }]"));
    assert_eq!(judge(&route(BROKE, "/"), 200, &[], r#"{"code":"broke"}"#).class, Class::Success);
}

#[test]
fn only_a_business_error_keeps_its_message() {
    let route = route("provider: stripe", "/v1/charges");
    let body = r#"{"error":{"message":"Carte refus\u00e9e."}}"#;
    assert_eq!(judge(&route, 402, &[], body).message.as_deref(), Some("Carte refusée."));
    assert_eq!(judge(&route, 401, &[], body).message, None);
}

#[test]
fn a_rules_wait_stands_in_for_a_missing_hint() {
    let route = route("provider: github", "/");
    assert_eq!(judge(&route, 429, &[], "").wait, Some(Duration::from_secs(60)));
    assert_eq!(judge(&route, 429, &[("retry-after", "2")], "").wait, Some(Duration::from_secs(2)));
}

#[test]
fn a_full_batch_is_read_to_its_end_and_a_cut_one_is_never_a_refusal() {
    let route = route("provider: postmark", "/email/batch");
    let refused = format!(r#"{{"ErrorCode":406,"Message":"{}"}},"#, "x".repeat(1000)).repeat(499);
    let class = |last: &str| judge(&route, 200, &[], format!("[{refused}{last}")).class;
    assert_eq!(class(r#"{"ErrorCode":406}]"#), Class::Permanent);
    assert_eq!(class(r#"{"ErrorCode":0}]"#), Class::Success);
    assert_eq!(class(r#"{"ErrorCo"#), Class::Success);
}

#[test]
fn fields_before_a_cut_count_and_a_cut_number_does_not() {
    let route = route("provider: twilio", "/");
    assert_eq!(judge(&route, 429, &[], r#"{"code":63038,"messa"#).class, Class::Critical);
    assert_eq!(judge(&route, 429, &[], r#"{"code":63038"#).class, Class::Throttled);
    let xml = "<TwilioResponse><RestException><Code>63038</Code><Mess";
    assert_eq!(judge(&route, 429, &[], xml).class, Class::Critical);
}

#[test]
fn a_bomb_is_read_only_as_far_as_the_limit() {
    let route = route(BROKE, "/");
    let padding = vec![b' '; 2 * MAX_BODY];
    // After `START`, 64 MiB of spaces.
    let brotli = "cfffff7f00846872a4ed38a0376b6b9e97927072602252ea75e27b30a2f7ffdacd8ac2ffff7f0024\
                  00e2b00074effff9ffff0f8004401c1680eefd3fffffff01900088c302d0bdff0f0b0000120041440001";
    let mut bombs = vec![("br", hex::decode(brotli).unwrap())];
    for encoding in ["gzip", "deflate", "zstd"] {
        bombs.push((encoding, compress(encoding, &[START, &padding].concat())));
        let late = compress(encoding, &[&padding, START].concat());
        assert_eq!(class_when_encoded(&route, encoding, &late), Class::Throttled);
    }
    for (encoding, bomb) in bombs {
        let decoded = decode::body(&headers(&[("content-encoding", encoding)]), &bomb);
        assert_eq!(decoded.len(), MAX_BODY, "{encoding}");
        assert_eq!(class_when_encoded(&route, encoding, &bomb), Class::Critical, "{encoding}");
    }
}

#[test]
fn a_huge_window_is_refused() {
    let route = route(BROKE, "/");
    let brotli = "115ee8010010a2c991b6e380deacad795e4ac20980892091e275e27b305dbb595100";
    assert_eq!(class_when_encoded(&route, "br", &hex::decode(brotli).unwrap()), Class::Throttled);

    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(24).and_then(|()| encoder.write_all(START)).unwrap();
    assert_eq!(class_when_encoded(&route, "zstd", &encoder.finish().unwrap()), Class::Throttled);
}

#[test]
fn an_unreadable_body_leaves_it_to_the_status() {
    let route = route(BROKE, "/");
    assert_eq!(class_when_encoded(&route, "identity", START), Class::Critical);
    for encoding in ENCODINGS.into_iter().chain(["compress", "gzip, br"]) {
        assert_eq!(class_when_encoded(&route, encoding, START), Class::Throttled, "{encoding}");
    }
}

#[test]
fn depth_costs_no_stack() {
    let route = route("provider: twilio", "/");
    let deep = format!(r#"{{"a":{}{},"code":63038}}"#, "[".repeat(400_000), "]".repeat(400_000));
    assert_eq!(judge(&route, 429, &[], deep).class, Class::Critical);
    assert_eq!(judge(&route, 429, &[], "<a>".repeat(300_000)).class, Class::Throttled);
}

#[test]
fn a_damaged_body_gives_its_own_class_or_that_of_its_status() {
    let route = route(BROKE, "/");
    let damage = (0..ENCODINGS.len(), any::<prop::sample::Index>(), any::<u8>(), any::<bool>());
    proptest!(seeded(), |((encoding, at, byte, cut) in damage)| {
        let mut body = compress(ENCODINGS[encoding], &[START, &[b'x'; 200]].concat());
        let at = at.index(body.len());
        body[at] = byte;
        body.truncate(if cut { at } else { usize::MAX });
        let class = class_when_encoded(&route, ENCODINGS[encoding], &body);
        prop_assert!(matches!(class, Class::Critical | Class::Throttled));
    });
}
