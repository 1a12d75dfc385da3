//! Mistakes in a `lookup`.

use super::*;

#[test]
fn a_lookup_that_could_prove_nothing_or_anything_is_refused() {
    let content = "id: json.id, created: json.at";
    for (keys, advice) in [
        ("list: /a".into(), "add `match` or `marker`"),
        ("list: /a, match: { json.a: '{json.a}' }, id: json.id".into(), "add the key `created`"),
        (format!("list: /a, match: {{ json.a: fixed }}, {content}"), "the request's own fields"),
        (format!("list: /a, match: {{ a: '{{json.a}}' }}, {content}"), "such as json.id"),
        (format!("list: /a, match: {{ json.a: '{{jsn.a}}' }}, {content}"), "did you mean `json`"),
        (format!("list: a, match: {{ json.a: '{{json.a}}' }}, {content}"), "begin with /"),
        (
            format!("list: '/{{path.a}}', match: {{ json.a: '{{json.a}}' }}, {content}"),
            "no `match` here",
        ),
        ("list: '/{a', marker: { in: json.a, found_in: json.a }".into(), "not closed"),
        ("list: /a, marker: { in: json.a, value: a, found_in: json.a }".into(), "put {marker}"),
        ("list: /a, marker: { in: header.a, found_in: json.a }".into(), "json.a.b or form.NAME"),
    ] {
        let told = problems(&api(&format!("lookup: {{ {keys} }}")));
        assert!(told.contains(advice), "{keys}: {told}");
    }
}
