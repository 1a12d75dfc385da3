//! From nodes to typed values.
//!
//! Reading goes on after an error, so that one pass finds them all. The trait that reads a type
//! also gives its JSON Schema, so that the two stay in step.

use std::{collections::HashMap, ops::Deref, rc::Rc, sync::Arc};

use serde_json::{Map, Value as Json, json};

use super::{
    reader::Reader,
    schema::{Definitions, or_words},
};
use crate::policy::yaml::tree::{Node, NodeKind};

pub(super) const OFF: &[&str] = &["off", "false", "no"];
pub(super) const ON: &[&str] = &["on", "true", "yes"];

pub trait FromYaml: Sized {
    /// `None` when the node has been reported or skipped.
    fn read(node: &Node, reader: &mut Reader) -> Option<Self>;

    /// Reads a key with no value, which by default counts as not written.
    fn read_blank(_: &Node, _: &mut Reader) -> Option<Self> {
        None
    }

    fn schema(definitions: &mut Definitions) -> Json;
}

/// A value that is one piece of text.
pub trait Scalar: Sized {
    /// Completes the message "expected …".
    const EXPECTED: &str;

    fn parse(text: &str) -> Result<Self, String>;

    fn json_schema() -> Json {
        json!({ "type": "string" })
    }

    fn unexpected() -> String {
        format!("expected {}, found {{value}}", Self::EXPECTED)
    }
}

impl<T: Scalar> FromYaml for T {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let text = reader.text(node, T::EXPECTED)?;
        T::parse(text.trim()).map_or_else(|message| reader.refuse(node, message), Some)
    }

    fn schema(_: &mut Definitions) -> Json {
        T::json_schema()
    }
}

/// A block with fixed keys. The macro [`keys`] implements it.
pub trait Keys: Default {
    fn names() -> Vec<&'static str>;

    /// The key's proper name, if it is one of this block's.
    fn set(&mut self, key: &str, value: &Node, reader: &mut Reader) -> Option<&'static str>;

    fn properties(definitions: &mut Definitions) -> Map<String, Json>;
}

/// The entries of a block whose keys are the user's to choose. An empty block has none.
pub fn entries<'n>(
    node: &'n Node,
    expected: &str,
    reader: &mut Reader,
) -> Option<Vec<(&'n str, &'n Node, &'n Node)>> {
    if !matches!(node.kind, NodeKind::Map(_) | NodeKind::Null) {
        return reader.mismatch(node, expected);
    }
    let mut seen = HashMap::new();
    let named = node.entries().iter().filter_map(|(key, value)| {
        let name = key.written().or_else(|| reader.mismatch(key, "a name"))?.trim();
        if let Some(first) = seen.insert(name, key) {
            reader.conflict(key, first, TWICE);
            return None;
        }
        Some((name, key, value))
    });
    Some(named.collect())
}

pub const TWICE: &str = "this is also written at {other}; keep one";

pub(super) fn read_keys<T: Keys>(node: &Node, reader: &mut Reader) -> Option<T> {
    if !matches!(node.kind, NodeKind::Map(_) | NodeKind::Null) {
        let some: Vec<_> = T::names().into_iter().take(7).collect();
        return reader.mismatch(node, &format!("a block with keys such as {}", some.join(", ")));
    }
    let mut keys = T::default();
    let mut seen: Vec<(&str, &Node)> = Vec::new();
    for (key, value) in node.entries() {
        let written = key.written().unwrap_or_default();
        match keys.set(written, value, reader) {
            Some(name) => match seen.iter().find(|(earlier, _)| *earlier == name) {
                Some((_, first)) => reader.conflict(key, first, TWICE),
                None => seen.push((name, key)),
            },
            // As in Compose files, top-level `x-` keys are ignored, to hold YAML anchors.
            None if written.starts_with("x-") && reader.is_root(node) => {}
            None => reader.unknown_key(key, &T::names()),
        }
    }
    Some(keys)
}

/// Declares a block: a struct of optional fields, how it is read, and its schema, in which the doc
/// comments are what an editor shows. `..name: Type` flattens the keys of another block into it.
macro_rules! keys {
    ($(
        $(#[doc = $about:literal])*
        struct $name:ident {$(
            $(..$group:ident: $group_type:ident)?
            $($(#[doc = $doc:literal])* $field:ident: $type:ty)?,
        )*}
    )*) => {$(
        $(#[doc = $about])*
        #[derive(Clone, Default)]
        pub struct $name {$(
            $(pub $group: $group_type,)?
            $($(#[doc = $doc])* pub $field: Option<$type>,)?
        )*}

        const _: () = {
            use serde_json::{Map, Value as Json, json};
            use $crate::policy::{
                raw::{
                    read::{Keys, FromYaml, key_name, read_field, read_keys},
                    reader::Reader,
                    schema::{Definitions, define, described},
                },
                yaml::tree::{Node, same_key},
            };

            impl Keys for $name {
                fn names() -> Vec<&'static str> {
                    [$($($group_type::names())? $(vec![key_name!($field)])?),*].concat()
                }

                fn set(&mut self, key: &str, value: &Node, reader: &mut Reader) -> Option<&'static str> {
                    $(
                        $(if let Some(name) = self.$group.set(key, value, reader) {
                            return Some(name);
                        })?
                        $(if same_key(key, key_name!($field)) {
                            self.$field = read_field(value, reader);
                            return Some(key_name!($field));
                        })?
                    )*
                    None
                }

                fn properties(definitions: &mut Definitions) -> Map<String, Json> {
                    let mut properties = Map::new();
                    $(
                        $(properties.extend($group_type::properties(definitions));)?
                        $(properties.insert(
                            key_name!($field).to_owned(),
                            described(<$type>::schema(definitions), &[$($doc),*]),
                        );)?
                    )*
                    properties
                }
            }

            impl FromYaml for $name {
                fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
                    read_keys(node, reader)
                }

                fn schema(definitions: &mut Definitions) -> Json {
                    define(stringify!($name).trim_end_matches("Keys"), definitions, |definitions| {
                        let properties = Self::properties(definitions);
                        json!({ "type": ["object", "null"], "properties": properties, "additionalProperties": false })
                    })
                }
            }
        };
    )*};
}
pub(super) use keys;

macro_rules! key_name {
    ($field:ident) => {
        stringify!($field).trim_start_matches("r#")
    };
}
pub(super) use key_name;

pub(super) fn read_field<T: FromYaml>(node: &Node, reader: &mut Reader) -> Option<T> {
    if reader.is_blank(node) { T::read_blank(node, reader) } else { T::read(node, reader) }
}

/// Requires exactly one of several mutually exclusive keys, and returns its value.
pub(super) fn one_of<T, const N: usize>(
    choices: [Option<T>; N],
    keys: &str,
    node: &Node,
    reader: &mut Reader,
) -> Option<T> {
    let mut written = choices.into_iter().flatten();
    match (written.next(), written.next()) {
        (Some(only), None) => Some(only),
        (None, _) if reader.has_skipped(node) => None,
        (None, _) => reader.refuse(node, format!("add one of the keys {keys}")),
        _ => reader.refuse(node, format!("only one of {keys} goes here; make each its own entry")),
    }
}

/// A value with the node that it was read from, for errors and for `check --print`.
#[derive(Clone)]
pub struct Spanned<T> {
    pub value: T,
    pub node: Node,
    pub by_user: bool,
}

impl<T> Deref for Spanned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: FromYaml> FromYaml for Spanned<T> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let value = T::read(node, reader)?;
        Some(Self { value, node: node.clone(), by_user: reader.is_in_user_file(node) })
    }

    fn schema(definitions: &mut Definitions) -> Json {
        T::schema(definitions)
    }
}

pub fn value<T: Clone>(key: &Option<Spanned<T>>) -> Option<T> {
    key.as_ref().map(|at| at.value.clone())
}

impl<T: FromYaml> FromYaml for Arc<T> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        T::read(node, reader).map(Self::new)
    }

    fn schema(definitions: &mut Definitions) -> Json {
        T::schema(definitions)
    }
}

/// A single item is read as a list of one.
impl<T: FromYaml> FromYaml for Vec<T> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        match &node.kind {
            NodeKind::List(items) => {
                let mut list = Self::with_capacity(items.len());
                list.extend(items.iter().filter_map(|item| read_field(item, reader)));
                Some(list)
            }
            _ => Some(vec![T::read(node, reader)?]),
        }
    }

    fn schema(definitions: &mut Definitions) -> Json {
        let item = T::schema(definitions);
        json!({ "anyOf": [{ "type": "array", "items": item }, item] })
    }
}

/// A list that `off` empties, and that is cheap to clone when layers merge.
#[derive(Clone)]
pub struct SharedList<T>(Rc<[T]>);

impl<T> Default for SharedList<T> {
    fn default() -> Self {
        Self(Rc::default())
    }
}

impl<T> Deref for SharedList<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: FromYaml> FromYaml for SharedList<T> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        Some(Self(OrOff::<Vec<T>>::read(node, reader)?.0.unwrap_or_default().into()))
    }

    fn schema(definitions: &mut Definitions) -> Json {
        OrOff::<Vec<T>>::schema(definitions)
    }
}

/// The items of a list that may not have been written.
pub fn items<T>(key: &Option<Spanned<SharedList<T>>>) -> &[T] {
    key.as_ref().map_or(&[], |list| list)
}

macro_rules! or_word {
    ($(#[$about:meta])* $name:ident, $words:expr, $in_schema:tt) => {
        $(#[$about])*
        #[derive(Clone, Copy)]
        pub struct $name<T>(pub Option<T>);

        impl<T: FromYaml> FromYaml for $name<T> {
            fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
                if reader.is_one_of(node, $words) {
                    return Some(Self(None));
                }
                Some(Self(Some(T::read(node, reader)?)))
            }

            fn schema(definitions: &mut Definitions) -> Json {
                or_words(Some(T::schema(definitions)), json!($in_schema))
            }
        }
    };
}

or_word!(
    #[doc = "`None` is `off`."]
    OrOff,
    OFF,
    ["off", false]
);
or_word!(
    #[doc = "`None` is `auto`."]
    OrAuto,
    &["auto"],
    ["auto"]
);

/// The value of an optional key that is neither unset nor `off`.
pub fn unless_off<T: Clone>(key: &Option<Spanned<OrOff<T>>>) -> Option<T> {
    key.as_ref()?.value.0.clone()
}
