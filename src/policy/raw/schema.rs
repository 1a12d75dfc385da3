//! The JSON Schema of a policy file, gathered from the types that read it.

use serde_json::{Map, Value as Json, json};

use super::{
    read::Keys,
    written::{Layer, PolicyKeys},
};

/// The named parts of the schema.
pub type Definitions = Map<String, Json>;

pub fn schema() -> String {
    let mut definitions = Definitions::new();
    definitions.insert("Variable".into(), json!({ "type": "string", "pattern": "\\$\\{" }));
    let properties = PolicyKeys::properties(&mut definitions);
    for name in ["Upstream", "Route"] {
        for key in Layer::names() {
            definitions[name]["properties"][key] = reference(&format!("Layer/properties/{key}"));
        }
    }
    let schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "seawall policy",
        "type": ["object", "null"],
        "properties": properties,
        "patternProperties": { "^x-": { "description": "Ignored: a home for YAML anchors." } },
        "additionalProperties": false,
        "definitions": definitions,
    });
    format!("{schema:#}\n")
}

fn reference(name: &str) -> Json {
    json!({ "$ref": format!("#/definitions/{name}") })
}

/// Defines a named part of the schema once, and refers to it.
pub(super) fn define(
    name: &str,
    definitions: &mut Definitions,
    schema: impl FnOnce(&mut Definitions) -> Json,
) -> Json {
    if !definitions.contains_key(name) {
        let schema = schema(definitions);
        definitions.insert(name.into(), schema);
    }
    reference(name)
}

/// A schema that also takes these words, or a variable that may hold one.
pub(super) fn or_words(schema: Option<Json>, words: Json) -> Json {
    let words = [json!({ "enum": words }), reference("Variable")];
    json!({ "anyOf": schema.into_iter().chain(words).collect::<Vec<_>>() })
}

pub(super) fn described(mut schema: Json, lines: &[&str]) -> Json {
    if !lines.is_empty() {
        // Draft 7 ignores what stands beside a `$ref`.
        if schema.get("$ref").is_some() {
            schema = json!({ "allOf": [schema] });
        }
        schema["description"] = lines.concat().trim().into();
    }
    schema
}
