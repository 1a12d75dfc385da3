//! YAML text as a tree, with aliases and `<<` expanded.
//!
//! The YAML library gives positions only with errors, and numbers only as numbers. So nodes are
//! numbered in the order of one fixed walk, which is repeated to learn a node's line (by failing
//! there) and to read numbers as they were typed (`1.10` and `+1555` must stay as they are).

use std::{collections::HashSet, fmt, ops::Range, rc::Rc};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

const MAX_NODES: u32 = 2_000_000;
const MAX_OPEN: usize = 1000;
const MAX_TEXT: usize = 64 << 20;

/// A node's identity, ordered as the files are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mark {
    pub file: u32,
    ordinal: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub mark: Mark,
    /// The ordinal after the last descendant's.
    end: u32,
    pub kind: Kind,
}

#[derive(Clone, Debug, Default)]
pub enum Kind {
    #[default]
    Null,
    Text(Rc<str>),
    /// A number or a boolean.
    Literal(Rc<str>),
    List(Rc<[Node]>),
    Map(Rc<[(Node, Node)]>),
}

impl Node {
    /// A scalar as it was typed, variables and all.
    pub fn written(&self) -> Option<&str> {
        match &self.kind {
            Kind::Text(text) | Kind::Literal(text) => Some(text),
            _ => None,
        }
    }

    pub fn entries(&self) -> &[(Node, Node)] {
        match &self.kind {
            Kind::Map(entries) => entries,
            _ => &[],
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.kind, Kind::Null)
    }

    /// The marks of this node and of all below it.
    pub fn extent(&self) -> Range<Mark> {
        self.mark..Mark { ordinal: self.end, ..self.mark }
    }

    /// The key path from here to `mark`, the node there, and the mark whose line stands for it.
    pub fn find(&self, mark: Mark) -> (String, &Node, Mark) {
        let (mut path, mut node, mut line) = (String::new(), self, self.mark);
        while node.mark != mark {
            let holds = |child: &Node| child.extent().contains(&mark);
            if let Kind::List(items) = &node.kind
                && let Some(index) = items.iter().position(holds)
            {
                node = &items[index];
                line = node.mark;
                path += &format!("[{index}]");
            } else if let Some((key, value)) =
                node.entries().iter().find(|(key, value)| holds(key) || holds(value))
            {
                node = if holds(key) { key } else { value };
                line = key.mark;
                path += if path.is_empty() { "" } else { "." };
                // In `{ token:secret }`, the value has become part of the key.
                path += key.written().and_then(|key| key.split(':').next()).unwrap_or("?");
            } else {
                break;
            }
        }
        (path, node, line)
    }
}

pub fn parse(text: &str, file: u32) -> Result<Node, serde_yaml::Error> {
    if has_runaway_brackets(text) {
        return Err(de::Error::custom(format_args!("over {MAX_OPEN} brackets are open at once")));
    }
    let mut first = Walk { file, ..Walk::default() };
    let root = first.document(text)?;
    if first.literals.is_empty() {
        return Ok(root);
    }
    drop(root);
    Walk { file, literals: first.literals, ..Walk::default() }.document(text)
}

/// The library refuses deep nesting too, but only after a scan that is quadratic in the depth.
fn has_runaway_brackets(text: &str) -> bool {
    let mut open = 0_usize;
    text.bytes().any(|byte| {
        match byte {
            b'[' | b'{' => open += 1,
            b']' | b'}' => open = open.saturating_sub(1),
            _ => {}
        }
        open > MAX_OPEN
    })
}

pub fn line_of(text: &str, mark: Mark) -> Option<usize> {
    let error = Walk { stop_at: Some(mark.ordinal), ..Walk::default() }.document(text).err()?;
    Some(error.location()?.line())
}

#[derive(Default)]
struct Walk {
    file: u32,
    next: u32,
    text_bytes: usize,
    /// The ordinals of numbers and booleans, ascending.
    literals: Vec<u32>,
    stop_at: Option<u32>,
}

impl Walk {
    fn document(&mut self, text: &str) -> Result<Node, serde_yaml::Error> {
        let mut root = Node { mark: Mark { file: self.file, ordinal: 0 }, ..Node::default() };
        for document in serde_yaml::Deserializer::from_str(text) {
            let node = self.deserialize(document)?;
            if root.is_null() {
                root = node;
            } else if !node.is_null() {
                return Err(de::Error::custom(
                    "a file holds one document; put what follows `---` in a file of its own",
                ));
            }
        }
        Ok(root)
    }

    fn node<E: de::Error>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<Kind, E>,
    ) -> Result<Node, E> {
        let mark = Mark { file: self.file, ordinal: self.next };
        if self.stop_at == Some(self.next) {
            return Err(E::custom("found"));
        }
        if self.next >= MAX_NODES || self.text_bytes > MAX_TEXT {
            return Err(E::custom(format_args!(
                "with its aliases expanded, the file is over {MAX_NODES} values or {} MiB",
                MAX_TEXT >> 20
            )));
        }
        self.next += 1;
        let kind = read(self)?;
        Ok(Node { mark, end: self.next, kind })
    }

    fn at_literal(&self) -> bool {
        self.literals.binary_search(&self.next).is_ok()
    }

    fn literal<E: de::Error>(&mut self) -> Result<Node, E> {
        self.literals.push(self.next);
        self.node(|_| Ok(Kind::Literal(Rc::default())))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Walk {
    type Value = Node;

    fn deserialize<D: de::Deserializer<'de>>(self, yaml: D) -> Result<Node, D::Error> {
        if self.at_literal() { yaml.deserialize_str(self) } else { yaml.deserialize_any(self) }
    }
}

macro_rules! visit_literals {
    ($($method:ident($type:ty)),*) => {
        $(fn $method<E: de::Error>(self, _: $type) -> Result<Node, E> {
            self.literal()
        })*
    };
}

impl<'de> Visitor<'de> for &mut Walk {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value without a tag; put quotes around text that begins with `!`")
    }

    visit_literals!(visit_bool(bool), visit_f64(f64), visit_i64(i64), visit_u64(u64));
    visit_literals!(visit_i128(i128), visit_u128(u128));

    fn visit_unit<E: de::Error>(self) -> Result<Node, E> {
        self.node(|_| Ok(Kind::Null))
    }

    fn visit_none<E: de::Error>(self) -> Result<Node, E> {
        self.visit_unit()
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Node, E> {
        let kind = if self.at_literal() { Kind::Literal } else { Kind::Text };
        self.text_bytes += text.len();
        self.node(|_| Ok(kind(text.into())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        self.node(|walk| {
            let mut items = Vec::new();
            while let Some(item) = list.next_element_seed(&mut *walk)? {
                items.push(item);
            }
            Ok(Kind::List(items.into()))
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        self.node(|walk| {
            let (mut entries, mut merged) = (Vec::new(), Vec::new());
            while let Some(key) = map.next_key_seed(&mut *walk)? {
                let value = map.next_value_seed(&mut *walk)?;
                match &value.kind {
                    Kind::Map(_) if key.written() == Some("<<") => merged.push(value),
                    Kind::List(maps) if key.written() == Some("<<") => {
                        merged.extend_from_slice(maps)
                    }
                    _ => entries.push((key, value)),
                }
            }
            if merged.iter().any(|map| !matches!(map.kind, Kind::Map(_))) {
                return Err(de::Error::custom("`<<` takes a block, or a list of blocks"));
            }
            if !merged.is_empty() {
                let name = |key: &Node| key.written().map(str::to_lowercase);
                let mut taken: HashSet<_> = entries.iter().map(|(key, _)| name(key)).collect();
                let inherited = merged.iter().flat_map(Node::entries);
                entries.extend(inherited.filter(|(key, _)| taken.insert(name(key))).cloned());
            }
            Ok(Kind::Map(entries.into()))
        })
    }
}
