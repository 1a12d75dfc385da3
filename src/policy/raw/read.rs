//! From nodes to typed values.
//!
//! Reading goes on past a fault, so that one pass finds them all. A type also states its JSON
//! Schema here, so that editors and seawall cannot come to disagree.

use std::{collections::HashMap, ops::Deref, rc::Rc};

use serde_json::{Map, Value as Json, json};

use super::{
    problem::suggest,
    reader::Reader,
    schema::{Definitions, or_words},
    tree::{Kind, Node},
};

pub const OFF: &[&str] = &["off", "false", "no"];
pub const ON: &[&str] = &["on", "true", "yes"];

pub trait Read: Sized {
    /// `None` when the node has been reported or skipped.
    fn read(node: &Node, reader: &mut Reader) -> Option<Self>;

    /// A key with no value is as good as not written.
    fn read_blank(_: &Node, _: &mut Reader) -> Option<Self> {
        None
    }

    fn schema(definitions: &mut Definitions) -> Json;
}

/// A value that is one piece of text.
pub trait Scalar: Sized {
    /// Follows "expected".
    const EXPECTED: &str;

    fn parse(text: &str) -> Result<Self, String>;

    fn json_schema() -> Json {
        json!({ "type": "string" })
    }

    fn unexpected() -> String {
        format!("expected {}, found {{value}}", Self::EXPECTED)
    }
}

impl<T: Scalar> Read for T {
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

/// `base_delay`, `Base-Delay` and `baseDelay` are one key.
pub fn same_key(a: &str, b: &str) -> bool {
    fn letters(key: &str) -> impl Iterator<Item = u8> {
        key.bytes().filter(|b| !matches!(b, b'_' | b'-' | b' ')).map(|b| b.to_ascii_lowercase())
    }
    letters(a).eq(letters(b))
}

/// The entries of a block whose keys are the user's to choose. An empty block has none.
pub fn entries<'n>(
    node: &'n Node,
    expected: &str,
    reader: &mut Reader,
) -> Option<Vec<(&'n str, &'n Node, &'n Node)>> {
    if !matches!(node.kind, Kind::Map(_) | Kind::Null) {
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

pub fn read_keys<T: Keys>(node: &Node, reader: &mut Reader) -> Option<T> {
    if !matches!(node.kind, Kind::Map(_) | Kind::Null) {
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
            // As in Compose files, these are a home for anchors.
            None if written.starts_with("x-") && reader.is_root(node) => {}
            None => {
                let advice = super::written::advice(written, &T::names())
                    .unwrap_or_else(|| suggest(written, T::names()));
                reader.refuse::<()>(key, format!("unknown key; {advice}"));
            }
        }
    }
    Some(keys)
}

/// Declares a block: a struct of optional fields, how it is read, and its schema, in which the doc
/// comments are what an editor shows. `..name: Type` takes in the keys of another block.
macro_rules! keys {
    ($(
        $(#[doc = $about:literal])*
        struct $name:ident {
            $($(#[doc = $doc:literal])* $field:ident: $type:ty,)*
            $(..$rest:ident: $rest_type:ty)?
        }
    )*) => {$(
        $(#[doc = $about])*
        #[derive(Clone, Default)]
        pub struct $name {
            $($(#[doc = $doc])* pub $field: Option<$type>,)*
            $(pub $rest: $rest_type,)?
        }

        const _: () = {
            use serde_json::{Map, Value as Json, json};
            use $crate::policy::{read::*, reader::Reader, schema::*, tree::Node};

            impl Keys for $name {
                fn names() -> Vec<&'static str> {
                    [vec![$(key_name!($field)),*] $(, <$rest_type>::names())?].concat()
                }

                fn set(&mut self, key: &str, value: &Node, reader: &mut Reader) -> Option<&'static str> {
                    $(if same_key(key, key_name!($field)) {
                        self.$field = read_field(value, reader);
                        return Some(key_name!($field));
                    })*
                    None $(.or_else(|| self.$rest.set(key, value, reader)))?
                }

                fn properties(definitions: &mut Definitions) -> Map<String, Json> {
                    let own = [$((
                        key_name!($field).to_owned(),
                        described(<$type>::schema(definitions), &[$($doc),*]),
                    )),*];
                    own.into_iter()$(.chain(<$rest_type>::properties(definitions)))?.collect()
                }
            }

            impl Read for $name {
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

pub fn read_field<T: Read>(node: &Node, reader: &mut Reader) -> Option<T> {
    if reader.is_blank(node) { T::read_blank(node, reader) } else { T::read(node, reader) }
}

/// The value of the one key, of several that exclude each other, that was written.
pub fn one_of<T, const N: usize>(
    choices: [Option<T>; N],
    keys: &str,
    node: &Node,
    reader: &mut Reader,
) -> Option<T> {
    let mut written = choices.into_iter().flatten();
    match (written.next(), written.next()) {
        (Some(only), None) => Some(only),
        (None, _) if reader.is_damaged(node) => None,
        (None, _) => reader.refuse(node, format!("add one of the keys {keys}")),
        _ => reader.refuse(node, format!("only one of {keys} goes here; make each its own entry")),
    }
}

/// A value, and where it stands.
#[derive(Clone)]
pub struct At<T> {
    pub value: T,
    pub node: Node,
    pub by_user: bool,
}

impl<T> Deref for At<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Read> Read for At<T> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let value = T::read(node, reader)?;
        Some(Self { value, node: node.clone(), by_user: reader.is_users(node) })
    }

    fn schema(definitions: &mut Definitions) -> Json {
        T::schema(definitions)
    }
}

pub fn value<T: Clone>(key: &Option<At<T>>) -> Option<T> {
    key.as_ref().map(|at| at.value.clone())
}

/// One item alone will do for a list.
impl<T: Read> Read for Vec<T> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        match &node.kind {
            Kind::List(items) => {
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

/// A list that `off` empties, and that is cheap to hand down through the layers.
#[derive(Clone)]
pub struct List<T>(Rc<[T]>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Rc::default())
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: Read> Read for List<T> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        Some(Self(OrOff::<Vec<T>>::read(node, reader)?.0.unwrap_or_default().into()))
    }

    fn schema(definitions: &mut Definitions) -> Json {
        OrOff::<Vec<T>>::schema(definitions)
    }
}

/// The items of a list that may not have been written.
pub fn items<T>(key: &Option<At<List<T>>>) -> &[T] {
    key.as_ref().map_or(&[], |list| list)
}

macro_rules! or_word {
    ($(#[$about:meta])* $name:ident, $words:expr, $in_schema:tt) => {
        $(#[$about])*
        #[derive(Clone, Copy)]
        pub struct $name<T>(pub Option<T>);

        impl<T: Read> Read for $name<T> {
            fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
                if reader.says(node, $words) {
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
pub fn unless_off<T: Clone>(key: &Option<At<OrOff<T>>>) -> Option<T> {
    key.as_ref()?.value.0.clone()
}
