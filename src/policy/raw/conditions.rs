//! Reads selectors, and the conditions of a rule that are built from them.

use std::ops::RangeInclusive;

use serde_json::{Value as Json, json};

use super::{
    read::{FromYaml, Scalar, entries, keys, one_of, read_field},
    reader::Reader,
    scalars::text_or_number,
    schema::{Definitions, define},
};
use crate::policy::{
    model::{Selector, Test, When},
    problem::suggest,
    yaml::tree::{Node, NodeKind},
};

fn selector(text: &str) -> Result<Selector, String> {
    text.trim().parse().map_err(|why| format!("{{value}} is not a selector: {why}"))
}

/// A part of a request.
impl FromYaml for Selector {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        match selector(&reader.text(node, "a selector such as header.x-tenant or json.model")?) {
            Err(message) => reader.refuse(node, message),
            Ok(Self::Xml(_)) => reader.refuse(node, "XML is read in answers only, not in requests"),
            Ok(selector) => {
                if let Self::PathPart(name) = &selector {
                    reader.path_parts.insert(node.id, vec![name.clone()]);
                }
                Some(selector)
            }
        }
    }

    fn schema(_: &mut Definitions) -> Json {
        ResponseSelector::json_schema()
    }
}

/// A part of an answer.
#[derive(Clone)]
pub struct ResponseSelector(pub Selector);

impl Scalar for ResponseSelector {
    const EXPECTED: &str = "a part of the answer: header.NAME, json.a.b or xml.A.B";

    fn parse(text: &str) -> Result<Self, String> {
        match selector(text)? {
            selector @ (Selector::Header(_) | Selector::Json(_) | Selector::Xml(_)) => {
                Ok(Self(selector))
            }
            _ => Err(Self::unexpected()),
        }
    }
}

keys! {
    struct TestKeys {
        /// Some value holds one of these, in any letter case.
        contains: Vec<String>,
        /// Some value equals one of these.
        is: Vec<String>,
        /// There is a value, and it is none of these.
        not: Vec<String>,
        present: bool,
    }
}

impl Scalar for RangeInclusive<u16> {
    const EXPECTED: &str = "a status such as 429, 5xx or 400-404";

    fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase();
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        let bound = |text: &str, digit| {
            let fixed = text.trim().trim_end_matches('x');
            let status = format!("{fixed}{}", text.trim()[fixed.len()..].replace('x', digit));
            status.parse().ok().filter(|status| (100..600).contains(status))
        };
        let range = bound(first, "0").zip(bound(last, "9")).map(|(first, last)| first..=last);
        range.filter(|range| !range.is_empty()).ok_or_else(Self::unexpected)
    }

    fn json_schema() -> Json {
        text_or_number()
    }
}

/// A condition that was left empty would make its rule match more than was meant, or nothing.
const EMPTY_CONDITION: &str = "give a value to compare with, or remove this condition";

impl FromYaml for When {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let mut when = Self::default();
        let expected = "a block with status, code, message, header.NAME, json.a.b or xml.A.B";
        for (name, key, value) in entries(node, expected, reader)? {
            match name.to_ascii_lowercase().as_str() {
                "status" => {
                    when.status = read_field(value, reader).unwrap_or_default();
                    if when.status.is_empty() && !reader.has_skipped(value) {
                        reader.report(value.id, EMPTY_CONDITION);
                    }
                }
                "code" => when.code = test(value, Test::Is, reader),
                "message" => when.message = test(value, contains, reader),
                kind @ ("header" | "headers" | "json" | "xml") => {
                    let kind = kind.trim_end_matches('s');
                    let fields = entries(value, "a block of fields and values", reader);
                    for (name, key, value) in fields.unwrap_or_default() {
                        when.fields.extend(field(&format!("{kind}.{name}"), key, value, reader));
                    }
                }
                _ if name.contains('.') => when.fields.extend(field(name, key, value, reader)),
                _ => {
                    let known = ["status", "code", "message", "header.NAME", "json.a.b", "xml.A.B"];
                    reader.refuse::<()>(key, format!("unknown key; {}", suggest(name, known)));
                }
            }
        }
        (!reader.has_skipped(node)).then_some(when)
    }

    fn schema(definitions: &mut Definitions) -> Json {
        let test = define(
            "Condition",
            definitions,
            |definitions| json!({ "anyOf": [Vec::<String>::schema(definitions), TestKeys::schema(definitions)] }),
        );
        let fields = json!({ "type": "object", "additionalProperties": test });
        let status = Vec::<RangeInclusive<u16>>::schema(definitions);
        json!({
            "type": "object",
            "properties": { "status": status, "code": test, "message": test, "header": fields },
            "patternProperties": { "^(header|json|xml)\\.": test, "^(json|xml)$": fields },
            "additionalProperties": false,
        })
    }
}

fn field(name: &str, key: &Node, value: &Node, reader: &mut Reader) -> Option<(Selector, Test)> {
    match ResponseSelector::parse(name) {
        Ok(ResponseSelector(selector)) => Some((selector, test(value, Test::Is, reader)?)),
        Err(message) => reader.refuse(key, message),
    }
}

fn contains(texts: Vec<String>) -> Test {
    Test::Contains(texts.iter().map(|text| text.to_lowercase()).collect())
}

fn test(node: &Node, plain: fn(Vec<String>) -> Test, reader: &mut Reader) -> Option<Test> {
    let test = if matches!(node.kind, NodeKind::Map(_)) {
        let TestKeys { contains: within, is, not, present } = FromYaml::read(node, reader)?;
        let tests = [
            within.map(contains),
            is.map(Test::Is),
            not.map(Test::Not),
            present.map(Test::Present),
        ];
        one_of(tests, "contains, is, not and present", node, reader)?
    } else {
        plain(read_field(node, reader).unwrap_or_default())
    };
    match &test {
        Test::Is(texts) | Test::Contains(texts) | Test::Not(texts)
            if texts.is_empty() && !reader.has_skipped(node) =>
        {
            reader.refuse(node, EMPTY_CONDITION)
        }
        _ => Some(test),
    }
}
