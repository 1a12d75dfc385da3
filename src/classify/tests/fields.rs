//! The field finders, with serde_json as the reference for JSON.

use proptest::prelude::*;
use serde_json::Value;

use super::*;
use crate::policy::Step;

const KEY: &str = r#"[ab01"\\é]{0,2}"#;

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i32>().prop_map(Value::from),
        r#"[a"\\{}\[\],: \né😀]{0,8}"#.prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 60, 8, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((KEY, inner), 0..12).prop_map(Value::from_iter),
        ]
    })
}

fn any_path() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![Just(Step::Each), r#"[ab01"\\é]"#.prop_map(Step::Key)];
    prop::collection::vec(step, 1..4)
}

fn expected(value: &Value, path: &[Step]) -> Vec<Vec<u8>> {
    let Some((step, rest)) = path.split_first() else {
        return match value {
            Value::Null => vec![],
            Value::String(text) => vec![text.clone().into_bytes()],
            other => vec![other.to_string().into_bytes()],
        };
    };
    let children: Vec<&Value> = match (step, value) {
        (Step::Each, Value::Array(items)) => items.iter().collect(),
        (Step::Each, Value::Object(members)) => members.values().collect(),
        (Step::Each, _) => vec![],
        (Step::Key(name), Value::Array(items)) => {
            name.parse().ok().and_then(|index: usize| items.get(index)).into_iter().collect()
        }
        (Step::Key(name), _) => value.get(name).into_iter().collect(),
    };
    children.into_iter().flat_map(|child| expected(child, rest)).collect()
}

fn found(text: &[u8], path: &[Step]) -> (Vec<Vec<u8>>, bool) {
    let mut values = Vec::new();
    let finished = json::find(text, path, &mut |value| values.push(value.into_owned()));
    (values, finished)
}

fn keys(path: &str) -> Vec<Step> {
    path.split('.').map(|name| Step::Key(name.into())).collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn json_agrees_with_serde(value in any_json(), paths in prop::collection::vec(any_path(), 20)) {
        let (text, pretty) = (value.to_string(), format!("{value:#}"));
        let outline = json::Outline::default();
        for path in paths {
            let expected = expected(&value, &path);
            prop_assert_eq!(&found(text.as_bytes(), &path).0, &expected);
            prop_assert_eq!(found(pretty.as_bytes(), &path).0.len(), expected.len());
            let mut remembered = Vec::new();
            outline.find(text.as_bytes(), &path, &mut |value| remembered.push(value.into_owned()));
            prop_assert_eq!(remembered, expected);
        }
    }

    #[test]
    fn cut_json_gives_some_true_values_and_owns_up(value in any_json(), path in any_path()) {
        let (text, expected) = (value.to_string(), expected(&value, &path));
        for cut in 0..text.len() {
            let (values, finished) = found(&text.as_bytes()[..cut], &path);
            prop_assert!(expected.starts_with(&values));
            prop_assert!(!finished || values == expected);
        }
    }

    #[test]
    fn long_values_end_where_they_should_however_they_fall_across_blocks(
        text in r#"(["\\{\]]{1,4}|a{1,140}|\\{60,70}){1,9}"#,
    ) {
        for value in [Value::from(&*text), serde_json::json!([{ &text: [text] }, text, {}])] {
            let written = value.to_string();
            for offset in 0..64 {
                let padded = written.replacen('"', &format!("\"{}", "x".repeat(offset)), 1);
                let document = format!(r#"{{"a":{padded},"b":1,"c":{written}}}"#);
                prop_assert_eq!(found(document.as_bytes(), &keys("b")).0, [b"1"]);
            }
        }
    }

    #[test]
    fn junk_never_panics(junk in r#"[ab01"\\{}\[\],:<>/&;=% ]{0,40}"#, path in any_path()) {
        let mut longest = 0;
        let mut note = |value: std::borrow::Cow<[u8]>| longest = longest.max(value.len());
        json::find(junk.as_bytes(), &path, &mut note);
        json::Outline::default().find(junk.as_bytes(), &path, &mut note);
        xml::find(format!("<a>{junk}").as_bytes(), &path, &mut note);
        form::in_pairs(junk.as_bytes(), "a", &mut note);
        prop_assert!(longest <= junk.len());
    }
}

#[test]
fn an_escaped_key_is_the_same_key() {
    assert_eq!(found(br#"{"m\u006fdel":"a"}"#, &keys("model")).0, [b"a"]);
}

#[test]
fn a_document_with_many_keys_still_finds_the_last() {
    let text = Value::from_iter((0..200).map(|key| (format!("k{key}"), key))).to_string();
    let outline = json::Outline::default();
    let mut values = Vec::new();
    for key in ["k199", "none", "k3"] {
        outline.find(text.as_bytes(), &keys(key), &mut |value| values.push(value.into_owned()));
    }
    assert_eq!(values, [&b"199"[..], b"3"]);
}

#[test]
fn xml_text_is_found_by_its_whole_path() {
    let text = r#"<?xml version="1.0"?><!-- <B>no</B> --><s:A xmlns:s="x">
        <C><B>deeper</B></C><B id="1"> a &amp; &#98; </B><B/><B><![CDATA[<c>]]></B></s:A>"#;
    let mut values = Vec::new();
    assert!(xml::find(text.as_bytes(), &keys("A.B"), &mut |it| values.push(it.into_owned())));
    assert_eq!(values, [&b"a & b"[..], b"", b"<c>"]);
}
