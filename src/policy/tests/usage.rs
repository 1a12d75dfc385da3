//! The labels of `usage.by`.

use super::inspect;

#[test]
fn a_label_is_never_a_credential_or_one_that_is_taken() {
    let loads = |by: &str| {
        let usage = format!("provider: openai, usage: {{ by: [{by}] }}");
        inspect(&format!("upstreams: {{ api: {{ {usage} }} }}")).is_ok()
    };
    assert!(loads("header.x-team, json.metadata.feature"));
    for refused in [
        "credential",
        "query",
        "body",
        "header.authorization",
        "header.openai-project",
        "query.api_key",
        "json.kind",
        "header.team, json.team",
        "json.0",
        "json.a, json.b, json.c, json.d, json.e",
    ] {
        assert!(!loads(refused), "{refused}");
    }
}
