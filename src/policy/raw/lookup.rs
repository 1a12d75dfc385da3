//! Reads a `lookup`. No layer changes one, so it is resolved as it is read.

use http::{StatusCode, uri::PathAndQuery};
use serde_json::{Value as Json, json};

use super::{
    read::{FromYaml, Scalar, Spanned, entries, keys},
    reader::Reader,
    scalars::BoundedCount,
    schema::Definitions,
};
use crate::policy::{
    model::{
        Condition, ContentMatch, Field, JsonPath, JsonTemplate, Lookup, Marker, MarkerPlace,
        Selector, Step, TargetTemplate, Template,
    },
    yaml::tree::Node,
};

keys! {
    struct LookupKeys {
        /// The paths that it is for, if not all of its route's.
        only_for: Vec<PathAndQuery>,
        /// The path and query that list records, such as "/orders?ref={json.ref}". Of several,
        /// the first that can be filled in is used.
        list: Vec<TargetTemplate>,
        /// Where that answer holds the records. Unset, it is the list itself.
        items: JsonField,
        /// Fields of a record, and what each must equal for it to be the write's.
        r#match: Conditions,
        /// Where a record, and the answer to a write, hold its id. Needed with `match`.
        id: JsonField,
        /// Where a record holds when it was made. Needed with `match`.
        created: JsonField,
        /// How a request is marked under `settle.marker`, so that its record is known for sure.
        marker: Spanned<MarkerKeys>,
        /// The path of the whole record, if the list has only part of it.
        fetch: TargetTemplate,
        /// The status of the answer that stands in for the lost one. 200 if unset.
        status: StatusCode,
        /// Its body, in which {record} and {record.FIELD} are filled in. Unset, the record.
        answer: JsonTemplate,
    }

    struct MarkerKeys {
        /// The field of the request, as json.a.b or form.NAME. Of several, the first that suits.
        r#in: Vec<MarkerPlace>,
        /// What is put there. "{marker}" if unset.
        value: Spanned<JsonTemplate>,
        /// Add it to the end of the text that is there. Otherwise a field in use is left unmarked.
        append: bool,
        /// The most keys that the object around it may have, or characters that the text may.
        limit: BoundedCount,
        /// Where a record holds the marker.
        found_in: JsonField,
    }
}

#[derive(Clone)]
pub struct JsonField(JsonPath);

impl Scalar for JsonField {
    const EXPECTED: &str = "a field such as json.id";

    fn parse(text: &str) -> Result<Self, String> {
        match text.trim().parse() {
            Ok(Selector::Json(path)) => Ok(Self(path)),
            _ => Err(Self::unexpected()),
        }
    }
}

impl Scalar for MarkerPlace {
    const EXPECTED: &str = "one field of the request, as json.a.b or form.NAME";

    fn parse(text: &str) -> Result<Self, String> {
        let key = |step| match step {
            Step::Key(name) => Some(name),
            Step::Each => None,
        };
        let place = match text.parse() {
            Ok(Selector::Form(name)) => Some(Self::Form(name)),
            Ok(Selector::Json(path)) => {
                path.into_iter().map(key).collect::<Option<_>>().map(Self::Json)
            }
            _ => None,
        };
        place.ok_or_else(Self::unexpected)
    }
}

#[derive(Clone)]
pub struct Conditions(Vec<Condition>);

impl FromYaml for Conditions {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let mut conditions = Vec::new();
        for (names, key, value) in entries(node, "a block of fields and values", reader)? {
            let fields = names.split('|').map(|name| JsonField::parse(name).map(|it| it.0));
            let fields = fields.collect::<Result<_, _>>();
            let fields = fields.map_or_else(|message| reader.refuse(key, message), Some);
            let values = Vec::<Template>::read(value, reader);
            conditions
                .extend(fields.zip(values).map(|(fields, values)| Condition { fields, values }));
        }
        let used = || conditions.iter().flat_map(|it| &it.values).flat_map(Template::fields);
        let is_of_request = |field: &Field| matches!(field, Field::Request(_));
        if reader.has_skipped(node) {
            None
        } else if conditions.len() > ContentMatch::MAX_CONDITIONS {
            reader.refuse(node, format!("compare at most {} fields", ContentMatch::MAX_CONDITIONS))
        } else if used().next().is_none() || !used().all(is_of_request) {
            reader
                .refuse(node, "compare with the request's own fields, as in json.to: \"{form.To}\"")
        } else {
            Some(Self(conditions))
        }
    }

    fn schema(definitions: &mut Definitions) -> Json {
        json!({ "type": "object", "additionalProperties": Vec::<Template>::schema(definitions) })
    }
}

impl FromYaml for Lookup {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let keys = LookupKeys::read(node, reader)?;
        let lists = reader.require(node, "list", keys.list);
        if keys.r#match.is_none() && keys.marker.is_none() && !reader.has_skipped(node) {
            return reader
                .refuse(node, "add `match` or `marker`, to say which record is the write's");
        }
        let content = keys.r#match.and_then(|Conditions(conditions)| {
            let id = reader.require(node, "id", keys.id);
            let created = reader.require(node, "created", keys.created);
            Some(ContentMatch { id: id?.0, created: created?.0, conditions })
        });
        Some(Self {
            only_for: keys.only_for.iter().flatten().map(|it| it.path().to_owned()).collect(),
            items: keys.items.map(|items| items.0).unwrap_or_default(),
            content,
            marker: keys.marker.and_then(|keys| marker(keys, reader)),
            fetch: keys.fetch,
            status: keys.status.unwrap_or_default(),
            answer: keys.answer,
            lists: lists?,
        })
    }

    fn schema(definitions: &mut Definitions) -> Json {
        LookupKeys::schema(definitions)
    }
}

fn marker(keys: Spanned<MarkerKeys>, reader: &mut Reader) -> Option<Marker> {
    let Spanned { value: keys, node, .. } = keys;
    let places = reader.require(&node, "in", keys.r#in);
    let found_in = reader.require(&node, "found_in", keys.found_in);
    let value = match keys.value {
        None => JsonTemplate::Text(Template::of(Field::Marker)),
        Some(value) if value.has_field(&|field| *field == Field::Marker) => value.value,
        Some(value) => return reader.refuse(&value.node, "put {marker} somewhere in it"),
    };
    Some(Marker {
        places: places?,
        value,
        appends: keys.append.unwrap_or(false),
        limit: keys.limit.map_or(usize::MAX, |limit| limit.0 as usize),
        found_in: found_in?.0,
    })
}
