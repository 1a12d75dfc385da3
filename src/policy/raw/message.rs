//! The parts of an HTTP message, as a policy writes them.

use std::rc::Rc;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header::CONTENT_TYPE, uri::PathAndQuery,
};
use serde_json::{Value as Json, json};

use super::{
    merge::Layered,
    print,
    read::{FromYaml, OFF, OrOff, Scalar, TWICE, entries, keys, read_field},
    reader::Reader,
    scalars::text_or_number,
    schema::Definitions,
};
use crate::policy::{
    model::Canned,
    problem::suggest,
    yaml::tree::{Node, NodeKind},
};

/// With or without `header.` in front.
impl Scalar for HeaderName {
    const EXPECTED: &str = "the name of a header";

    fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase();
        let name = text.strip_prefix("header.").unwrap_or(&text);
        name.parse().ok().filter(|_| !name.contains('.')).ok_or_else(Self::unexpected)
    }
}

impl Scalar for HeaderValue {
    const EXPECTED: &str = "text";

    fn parse(text: &str) -> Result<Self, String> {
        Self::from_bytes(text.as_bytes())
            .map_err(|_| "a header's value is one line, with no control characters".into())
    }

    fn json_schema() -> Json {
        String::json_schema()
    }
}

impl Scalar for Method {
    const EXPECTED: &str = "a method such as GET or POST";

    fn parse(text: &str) -> Result<Self, String> {
        const KNOWN: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY SEARCH PURGE \
                             PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT MERGE LIST";
        let name = text.to_ascii_uppercase();
        let known = name.parse().ok().filter(|_| KNOWN.split(' ').any(|known| known == name));
        known.ok_or_else(|| {
            format!("unknown method in {{value}}; {}", suggest(text, KNOWN.split(' ')))
        })
    }
}

impl Scalar for StatusCode {
    const EXPECTED: &str = "a status from 200 to 599";

    fn parse(text: &str) -> Result<Self, String> {
        let status = text.parse::<Self>().ok();
        status.filter(|status| (200..600).contains(&status.as_u16())).ok_or_else(Self::unexpected)
    }

    fn json_schema() -> Json {
        text_or_number()
    }
}

impl Scalar for PathAndQuery {
    const EXPECTED: &str = "a path that begins with / and has no spaces";

    fn parse(text: &str) -> Result<Self, String> {
        let path = text.parse().ok().filter(|_| text.starts_with('/') && !text.contains('#'));
        path.ok_or_else(|| format!("expected {}", Self::EXPECTED))
    }
}

/// Hop-by-hop, framing and `seawall-*` headers, which a policy may not set.
fn is_reserved(name: &HeaderName) -> bool {
    let of_the_hop = matches!(
        name.as_str(),
        "connection"
            | "content-length"
            | "keep-alive"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    );
    of_the_hop || name.as_str().starts_with("seawall-")
}

fn read_headers(node: &Node, reader: &mut Reader, are_sent: bool) -> Option<HeaderMap> {
    const MAX_HEADERS: usize = 100;
    let written = entries(node, "a block of header names and values", reader)?;
    if written.len() > MAX_HEADERS {
        return reader.refuse(node, format!("at most {MAX_HEADERS} headers can be written here"));
    }
    let mut headers = HeaderMap::new();
    for (index, &(name, key, value)) in written.iter().enumerate() {
        let earlier = written[..index].iter().find(|(other, ..)| other.eq_ignore_ascii_case(name));
        match (name.parse::<HeaderName>(), earlier) {
            (Err(_), _) => reader.report(key.id, "this is not the name of a header"),
            (_, Some((_, first, _))) => reader.conflict(key, first, TWICE),
            (Ok(name), _) if are_sent && is_reserved(&name) => reader.report(
                key.id,
                "headers of the connection and `seawall-*` cannot be set; remove this one",
            ),
            (Ok(name), _) => {
                for value in read_field::<Vec<HeaderValue>>(value, reader).unwrap_or_default() {
                    if headers.try_append(&name, value).is_err() {
                        return reader.refuse(node, "there are too many headers");
                    }
                }
            }
        }
    }
    Some(headers)
}

/// The headers of an example, where reserved names are allowed.
impl FromYaml for HeaderMap {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        read_headers(node, reader, false)
    }

    fn schema(definitions: &mut Definitions) -> Json {
        let value = Vec::<HeaderValue>::schema(definitions);
        json!({ "type": "object", "additionalProperties": value })
    }
}

/// Headers to set on a call. They merge by name, and `off` drops the weaker layers'.
#[derive(Clone, Default)]
pub struct OutboundHeaders {
    pub map: Rc<HeaderMap>,
    is_off: bool,
}

impl FromYaml for OutboundHeaders {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        if reader.is_one_of(node, OFF) {
            return Some(Self { is_off: true, ..Self::default() });
        }
        let mut map = read_headers(node, reader, true)?;
        map.values_mut().for_each(|value| value.set_sensitive(true));
        Some(Self { map: map.into(), is_off: false })
    }

    fn schema(definitions: &mut Definitions) -> Json {
        OrOff::<HeaderMap>::schema(definitions)
    }
}

impl Layered for OutboundHeaders {
    fn overlay(&mut self, stronger: &Self) {
        if stronger.is_off {
            self.map = Rc::default();
        }
        Rc::make_mut(&mut self.map).extend(HeaderMap::clone(&stronger.map));
    }

    fn to_yaml(&self) -> serde_yaml::Value {
        print::block(self.map.keys().map(|name| (name.as_str(), print::MASK.into())))
    }
}

/// Any YAML, as the JSON that it stands for.
impl FromYaml for Json {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        Some(match &node.kind {
            NodeKind::Null => Self::Null,
            NodeKind::Text(_) => reader.text(node, "")?.into(),
            NodeKind::Literal(text) => {
                serde_json::from_str(&text.to_lowercase()).unwrap_or_else(|_| text.as_ref().into())
            }
            NodeKind::List(items) => {
                items.iter().filter_map(|item| Self::read(item, reader)).collect()
            }
            NodeKind::Map(_) => Self::Object(FromYaml::read(node, reader)?),
        })
    }

    fn schema(_: &mut Definitions) -> Json {
        json!({})
    }
}

impl FromYaml for serde_json::Map<String, Json> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let fields = entries(node, "a block", reader)?.into_iter();
        Some(
            fields.filter_map(|(name, _, v)| Some((name.into(), Json::read(v, reader)?))).collect(),
        )
    }

    fn schema(_: &mut Definitions) -> Json {
        json!({ "type": "object" })
    }
}

/// Text, or YAML that becomes JSON.
#[derive(Clone, Default)]
pub struct InlineBody {
    bytes: Bytes,
    is_json: bool,
}

impl InlineBody {
    pub fn into_bytes(self, headers: &mut HeaderMap) -> Bytes {
        if self.is_json {
            headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        }
        self.bytes
    }
}

impl FromYaml for InlineBody {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        Some(match Json::read(node, reader)? {
            Json::String(text) => Self { bytes: text.into(), is_json: false },
            json => Self { bytes: json.to_string().into(), is_json: true },
        })
    }

    fn schema(_: &mut Definitions) -> Json {
        json!({})
    }
}

keys! {
    struct AnswerKeys {
        /// 200 if unset.
        status: StatusCode,
        headers: HeaderMap,
        /// Text, or YAML that is sent as JSON.
        body: InlineBody,
    }
}

impl FromYaml for Canned {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let keys = AnswerKeys::read(node, reader)?;
        let mut headers = keys.headers.unwrap_or_default();
        // These may be pasted from a real answer, but would misframe this one.
        for name in headers.keys().filter(|name| is_reserved(name)).cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
        let body = keys.body.unwrap_or_default().into_bytes(&mut headers);
        Some(Self { status: keys.status.unwrap_or_default(), headers, body })
    }

    fn schema(definitions: &mut Definitions) -> Json {
        AnswerKeys::schema(definitions)
    }
}
