//! Markers, and the reading of lists.

use http::{HeaderMap, Method};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{route, seeded};
use crate::classify::{Expected, RequestView, TemplateValues, marked, records};

const LOOKUP: &str = "settle: { marker: on }, lookup: { list: /a, match: { json.a: '{json.a}' }, \
                      id: json.id, created: json.at, marker: { in: json.b.c, found_in: json.b.c } }";

fn with_request<T>(body: &[u8], read: impl FnOnce(&RequestView, &crate::policy::Lookup) -> T) -> T {
    let (route, target, headers) = (route(LOOKUP, "/"), "/".parse().unwrap(), HeaderMap::new());
    let lookup = &route.settle.as_ref().unwrap().lookup;
    read(&RequestView::new(&route, &Method::POST, &target, &headers, Some(body)), lookup)
}

#[test]
fn a_record_is_dated_in_any_of_three_forms() {
    with_request(br#"{"a":1}"#, |request, lookup| {
        let content = lookup.content.as_ref().unwrap();
        let expected = Expected::of(content, &TemplateValues::of(request)).unwrap();
        let is_met = |at: &Value| {
            expected.is_met_by(
                content,
                json!({ "a": 1, "at": at }).to_string().as_bytes(),
                &(60..=60),
            )
        };
        let times = [
            json!(60),
            json!("60.5"),
            json!("1970-01-01T01:01:00.9+01:00"),
            json!("Thu, 01 Jan 1970 00:01:00 +0000"),
        ];
        assert!(times.iter().all(is_met));
        assert!(![json!(59), json!(61), json!(null), json!("soon")].iter().any(is_met));
    });
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_marker_changes_nothing_else(fields in prop::collection::btree_map("[a\"\\\\é]{0,3}", ".{0,9}", 0..5)) {
        let mut body = json!(fields);
        let text = with_request(body.to_string().as_bytes(), |request, lookup| {
            marked(request, lookup.marker.as_ref().unwrap(), "m").unwrap()
        });
        body["b"] = json!({ "c": "m" });
        prop_assert_eq!(serde_json::from_slice::<Value>(&text).unwrap(), body);
    }

    #[test]
    fn what_is_no_json_is_neither_marked_nor_a_list(text in r#"[\[\]{}":,ab1\\]{0,12}[,:]"#) {
        with_request(text.as_bytes(), |request, lookup| {
            assert_eq!(marked(request, lookup.marker.as_ref().unwrap(), "m"), None);
            assert_eq!(records(lookup, &format!("[,{text}").into()), None);
        });
    }
}
