use super::*;

fn names(keys: &str) -> String {
    policy(&format!("upstreams: {{ api: {{ {keys} }} }}")).intercepted_names().join(" ")
}

#[test]
fn nothing_is_intercepted_unless_the_upstream_asks() {
    assert_eq!(load(None).unwrap().intercepted_names(), [""; 0]);
    assert_eq!(names("provider: twilio, intercept: off"), "");
    let folder = folder(&[
        ("policy.yaml", "upstreams: { api: { provider: ./preset.yml } }"),
        ("preset.yml", "{ url: 'https://api.invalid', intercept: true }"),
    ]);
    let problems = load(Some(&folder.path().join("policy.yaml"))).unwrap_err().to_string();
    assert!(problems.contains("belongs on an upstream"), "{problems}");
}

#[test]
fn an_upstreams_own_hosts_are_the_presets_unless_its_url_names_another_service() {
    for (keys, expected) in [
        ("provider: postmark", "api.postmarkapp.com"),
        ("provider: twilio, url: 'http://127.0.0.1:9'", "*.twilio.com api.twilio.com"),
        ("provider: openai, url: 'https://llm.invalid'", "llm.invalid"),
        ("url: 'https://A.invalid', hosts: ['*.b.invalid']", "*.b.invalid a.invalid"),
        ("url: 'http://users:8080'", "users"),
    ] {
        assert_eq!(names(&format!("{keys}, intercept: true")), expected);
    }
}

#[test]
fn what_cannot_be_intercepted_is_refused() {
    let many = Vec::from_iter((0..257).map(|n| format!("h{n}.invalid"))).join(", ");
    let two = "upstreams:\n  a: { url: 'https://x.a.invalid', intercept: true }\n  \
               b: { url: 'https://b.invalid', intercept: '*.a.invalid' }";
    for (yaml, cause) in [
        (api("intercept: [10.0.0.1]"), "not IP addresses"),
        (api("intercept: ['*']"), "expected a host"),
        (api(&format!("intercept: [{many}]")), "at most 256 names"),
        (two.into(), "also intercepted at policy:2"),
    ] {
        assert!(problems(&yaml).contains(cause), "{}", problems(&yaml));
    }
}

#[test]
fn only_a_listed_path_gets_its_first_segment_back() {
    let policy = policy(&api("sdk_short_paths: [/v1/messages, /v2, /]"));
    let prefix = |path| policy.upstreams[0].sdk.missing_prefix(path);
    assert_eq!(["/messages", "/messages?x", "/messages/1"].map(prefix), [Some("/v1"); 3]);
    assert_eq!(["/v1/messages", "/messages2", "/", ""].map(prefix), [None; 4]);
}
