//! OTLP's `ExportTraceServiceRequest`, described once and written in either of its encodings.
//!
//! Names and numbers are those of `opentelemetry/proto/trace/v1/trace.proto`.

use std::time::{SystemTime, UNIX_EPOCH};

use indexmap::IndexMap;
use serde::{Serialize, Serializer};

use super::{Attribute, Span};

const STATUS_ERROR: u32 = 2;

#[derive(Clone, Copy)]
pub(super) enum Encoding {
    Protobuf,
    Json,
}

/// Each field has its number for protobuf and its name for JSON.
struct ProtoMessage<'a>(Vec<(u64, &'static str, ProtoField<'a>)>);

enum ProtoField<'a> {
    Text(&'a str),
    Id(Vec<u8>),
    Enum(u32),
    Int64(u32),
    Flag(bool),
    Nanos(u64),
    One(ProtoMessage<'a>),
    Many(Vec<ProtoMessage<'a>>),
}

impl Encoding {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Protobuf => "application/x-protobuf",
            Self::Json => "application/json",
        }
    }

    pub fn request(self, resource: &IndexMap<String, String>, spans: &[Span]) -> Vec<u8> {
        let request = request(resource, spans);
        match self {
            Self::Protobuf => request.protobuf(),
            Self::Json => serde_json::to_vec(&request).unwrap_or_default(),
        }
    }
}

fn request<'a>(resource: &'a IndexMap<String, String>, spans: &'a [Span]) -> ProtoMessage<'a> {
    let attributes =
        resource.iter().map(|(key, text)| pair(key, (1, "stringValue", ProtoField::Text(text))));
    let scope = ProtoMessage(vec![
        (1, "name", ProtoField::Text("seawall")),
        (2, "version", ProtoField::Text(env!("CARGO_PKG_VERSION"))),
    ]);
    let scope_spans = ProtoMessage(vec![
        (1, "scope", ProtoField::One(scope)),
        (2, "spans", ProtoField::Many(spans.iter().map(span).collect())),
    ]);
    let resource = ProtoMessage(vec![(1, "attributes", ProtoField::Many(attributes.collect()))]);
    let resource_spans = ProtoMessage(vec![
        (1, "resource", ProtoField::One(resource)),
        (2, "scopeSpans", ProtoField::Many(vec![scope_spans])),
    ]);
    ProtoMessage(vec![(1, "resourceSpans", ProtoField::Many(vec![resource_spans]))])
}

fn span(span: &Span) -> ProtoMessage<'_> {
    let nanos = |time: SystemTime| {
        ProtoField::Nanos(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64)
    };
    let attributes = span.attributes.iter().map(|(key, value)| match value {
        Attribute::Text(text) => pair(key, (1, "stringValue", ProtoField::Text(text))),
        Attribute::Flag(flag) => pair(key, (2, "boolValue", ProtoField::Flag(*flag))),
        Attribute::Number(number) => pair(key, (3, "intValue", ProtoField::Int64(*number))),
    });
    let failure =
        || ProtoField::One(ProtoMessage(vec![(3, "code", ProtoField::Enum(STATUS_ERROR))]));
    let fields = [
        Some((1, "traceId", ProtoField::Id(span.context.trace.to_be_bytes().into()))),
        Some((2, "spanId", ProtoField::Id(span.context.span.to_be_bytes().into()))),
        span.state.as_deref().map(|state| (3, "traceState", ProtoField::Text(state))),
        span.parent.map(|id| (4, "parentSpanId", ProtoField::Id(id.to_be_bytes().into()))),
        Some((5, "name", ProtoField::Text(&span.name))),
        Some((6, "kind", ProtoField::Enum(span.kind as u32))),
        Some((7, "startTimeUnixNano", nanos(span.start))),
        span.end.map(|end| (8, "endTimeUnixNano", nanos(end))),
        Some((9, "attributes", ProtoField::Many(attributes.collect()))),
        span.failed.then(|| (15, "status", failure())),
    ];
    ProtoMessage(fields.into_iter().flatten().collect())
}

fn pair<'a>(key: &'a str, value: (u64, &'static str, ProtoField<'a>)) -> ProtoMessage<'a> {
    ProtoMessage(vec![
        (1, "key", ProtoField::Text(key)),
        (2, "value", ProtoField::One(ProtoMessage(vec![value]))),
    ])
}

impl ProtoMessage<'_> {
    fn protobuf(&self) -> Vec<u8> {
        const VARINT: u64 = 0;
        const FIXED_64: u64 = 1;
        const SIZED: u64 = 2;
        let mut out = Vec::new();
        for (number, _, field) in &self.0 {
            let mut put = |wire_type: u64, varint: Option<u64>, bytes: &[u8]| {
                [number << 3 | wire_type]
                    .into_iter()
                    .chain(varint)
                    .for_each(|it| push(&mut out, it));
                out.extend_from_slice(bytes);
            };
            let mut sized = |bytes: &[u8]| put(SIZED, Some(bytes.len() as u64), bytes);
            match field {
                ProtoField::Text(text) => sized(text.as_bytes()),
                ProtoField::Id(id) => sized(id),
                ProtoField::One(message) => sized(&message.protobuf()),
                ProtoField::Many(messages) => messages.iter().for_each(|it| sized(&it.protobuf())),
                ProtoField::Enum(value) | ProtoField::Int64(value) => {
                    put(VARINT, Some((*value).into()), &[])
                }
                ProtoField::Flag(flag) => put(VARINT, Some((*flag).into()), &[]),
                ProtoField::Nanos(nanos) => put(FIXED_64, None, &nanos.to_le_bytes()),
            }
        }
        out
    }
}

fn push(out: &mut Vec<u8>, mut varint: u64) {
    while varint >= 0x80 {
        out.push(varint as u8 | 0x80);
        varint >>= 7;
    }
    out.push(varint as u8);
}

impl Serialize for ProtoMessage<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0.iter().map(|(_, name, field)| (name, field)))
    }
}

/// Unlike protobuf's usual JSON, OTLP has ids in hexadecimal and enums as numbers.
impl Serialize for ProtoField<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Text(text) => out.serialize_str(text),
            Self::Id(id) => out.serialize_str(&hex::encode(id)),
            Self::Enum(value) => out.serialize_u32(*value),
            Self::Int64(value) => out.collect_str(value),
            Self::Flag(flag) => out.serialize_bool(*flag),
            Self::Nanos(nanos) => out.collect_str(nanos),
            Self::One(message) => message.serialize(out),
            Self::Many(messages) => messages.serialize(out),
        }
    }
}
