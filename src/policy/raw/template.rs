//! Reads templates: text such as `/orders?ref={json.ref}`, and JSON that holds such text.

use serde_json::{Value as Json, json};

use super::{
    read::{FromYaml, entries},
    reader::Reader,
    schema::Definitions,
};
use crate::policy::{
    model::{Field, JsonTemplate, Selector, TargetTemplate, Template, TemplatePart},
    yaml::tree::{Node, NodeKind},
};

fn field(name: &str) -> Result<Field, String> {
    let selector = |text: &str| text.parse().map_err(|why| format!("in {{value}}: {why}"));
    Ok(match (name, name.strip_prefix("record.")) {
        ("marker", _) => Field::Marker,
        ("since", _) => Field::Since,
        ("since_unix", _) => Field::SinceUnix,
        ("record", _) => Field::Record(Vec::new()),
        (_, Some(path)) => match selector(&format!("json.{path}"))? {
            Selector::Json(path) => Field::Record(path),
            _ => return Err("in {value}: name a field of the record".into()),
        },
        _ => match selector(name)? {
            Selector::Credential | Selector::Xml(_) => {
                return Err("in {value}: credential and xml cannot be filled in".into());
            }
            selector => Field::Request(selector),
        },
    })
}

fn parse(text: &str) -> Result<Template, String> {
    let mut pieces = text.split('{');
    let mut parts = vec![TemplatePart::Text(pieces.next().unwrap_or_default().into())];
    for piece in pieces {
        let (hole, after) = piece.split_once('}').ok_or("a { is not closed")?;
        let names = hole.strip_suffix('?').unwrap_or(hole).split('|');
        let fields = names.map(|name| field(name.trim())).collect::<Result<_, _>>()?;
        parts.push(TemplatePart::Hole { fields, is_optional: hole.ends_with('?') });
        parts.push(TemplatePart::Text(after.into()));
    }
    parts.retain(|part| !matches!(part, TemplatePart::Text(text) if text.is_empty()));
    Ok(Template(parts))
}

/// Parses all or part of a node's text, and notes the `{path.NAME}`s that it uses.
fn template(text: &str, node: &Node, reader: &mut Reader) -> Option<Template> {
    let template = parse(text).map_or_else(|message| reader.refuse(node, message), Some)?;
    for field in template.fields() {
        if let Field::Request(Selector::PathPart(name)) = field {
            reader.path_parts.entry(node.id).or_default().push(name.clone());
        }
    }
    Some(template)
}

impl FromYaml for Template {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        template(&reader.text(node, "text, in quotes if it begins with {")?, node, reader)
    }

    fn schema(definitions: &mut Definitions) -> Json {
        String::schema(definitions)
    }
}

impl FromYaml for TargetTemplate {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let text = reader.text(node, "a path and query, in quotes if it begins with {")?;
        let is_path = text.starts_with('/') || text.starts_with("{path}");
        if !is_path || text.contains(|c: char| !c.is_ascii_graphic() || c == '#') {
            return reader.refuse(node, "begin with / or {path}, and write no spaces or #");
        }
        // A `?` that closes a hole makes it optional, and starts no query.
        let mut marks = text.match_indices('?').map(|(at, _)| text.split_at(at));
        let (path, query) = marks.find(|(_, rest)| !rest.starts_with("?}")).unwrap_or((&text, "?"));
        let parameters = query[1..].split('&').filter(|parameter| !parameter.is_empty());
        let parameters = parameters.map(|text| template(text, node, reader));
        let parameters = parameters.collect::<Option<_>>()?;
        Some(Self { path: template(path, node, reader)?, parameters })
    }

    fn schema(_: &mut Definitions) -> Json {
        json!({ "type": "string" })
    }
}

impl FromYaml for JsonTemplate {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        Some(match &node.kind {
            NodeKind::Null | NodeKind::Literal(_) => Self::Fixed(Json::read(node, reader)?),
            NodeKind::Text(_) => Self::Text(Template::read(node, reader)?),
            NodeKind::List(items) => {
                Self::List(items.iter().filter_map(|item| Self::read(item, reader)).collect())
            }
            NodeKind::Map(_) => {
                let members = entries(node, "a block", reader)?.into_iter();
                let read = |(name, _, value): (&str, _, _)| {
                    Some((name.to_owned(), Self::read(value, reader)?))
                };
                Self::Object(members.filter_map(read).collect())
            }
        })
    }

    fn schema(_: &mut Definitions) -> Json {
        json!({})
    }
}
