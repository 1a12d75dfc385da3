//! Pieces of the JSON Schema, with which each type that is read describes itself.

use serde_json::{Map, Value as Json, json};

/// The named parts of the schema.
pub type Definitions = Map<String, Json>;

pub(super) fn reference(name: &str) -> Json {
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
