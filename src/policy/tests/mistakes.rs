//! What people write from habit, and what they are told.

use super::*;

#[test]
fn names_from_other_tools_lead_to_ours() {
    for (keys, advice) in [
        ("retries: 3", "did you mean `retry`?"),
        ("base_url: 'http://a.test'", "did you mean `url`?"),
        ("code_from: error.code", "as in json.error.code"),
        ("fallback: { upstream: spare }", "add it under `upstreams`"),
    ] {
        let found = problems(&api(keys));
        assert!(found.contains(advice), "{found}");
    }
}

#[test]
fn a_preset_in_place_of_a_policy_is_one_problem() {
    for name in preset::names() {
        let found = problems(preset::find(name).unwrap().yaml);
        assert!(found.contains("as in a preset") && !found.contains('\n'), "{found}");
    }
}

#[test]
fn a_variable_without_braces_is_noted_but_not_quoted() {
    let notes = |keys| inspect(&api(keys)).unwrap().notes();
    assert_eq!(
        notes("headers: { Authorization: Bearer $API_KEY }"),
        ["api: the header authorization is sent with its `$`; a variable is ${NAME}"]
    );
    assert!(notes("headers: { a: '${SECRET}', b: $5, c: $2y$10$ABC }").is_empty());
}

#[test]
fn a_url_that_ends_in_the_sdks_path_is_noted() {
    let notes = |url| {
        let yaml = format!("upstreams: {{ a: {{ provider: openai, url: '{url}' }} }}");
        inspect(&yaml).unwrap().notes()
    };
    assert_eq!(
        notes("http://a.test/openai/v1/"),
        ["a: callers add /v1 themselves, so take it off the end of `url`"]
    );
    assert!(notes("http://a.test/openai").is_empty());
}
