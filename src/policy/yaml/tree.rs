//! YAML text as a tree, with aliases and `<<` expanded.
//!
//! The YAML library gives positions only with errors, and numbers only as numbers. So nodes are
//! numbered in the order of one fixed walk, which is repeated to learn a node's line (by failing
//! there) and to read numbers as they were typed (`1.10` and `+1555` must stay as they are).

use std::{collections::HashSet, fmt, ops::Range, rc::Rc};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

const MAX_NODES: u32 = 2_000_000;
const MAX_OPEN_BRACKETS: usize = 1000;
const MAX_TEXT_BYTES: usize = 64 << 20;

/// Identifies a node. Ids sort by file, then by position in the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId {
    pub file: u32,
    ordinal: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub id: NodeId,
    /// The ordinal after the last descendant's.
    end: u32,
    pub kind: NodeKind,
}

#[derive(Clone, Debug, Default)]
pub enum NodeKind {
    #[default]
    Null,
    Text(Rc<str>),
    /// A number or a boolean.
    Literal(Rc<str>),
    List(Rc<[Node]>),
    Map(Rc<[(Node, Node)]>),
}

impl Node {
    /// A value that is in no file.
    pub fn literal(text: impl ToString) -> Self {
        Self { kind: NodeKind::Literal(text.to_string().into()), ..Self::default() }
    }

    /// A scalar as it was typed, variables and all.
    pub fn written(&self) -> Option<&str> {
        match &self.kind {
            NodeKind::Text(text) | NodeKind::Literal(text) => Some(text),
            _ => None,
        }
    }

    pub fn entries(&self) -> &[(Node, Node)] {
        match &self.kind {
            NodeKind::Map(entries) => entries,
            _ => &[],
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.kind, NodeKind::Null)
    }

    /// The ids of this node and of all its descendants.
    pub fn extent(&self) -> Range<NodeId> {
        self.id..NodeId { ordinal: self.end, ..self.id }
    }

    /// The key path from here to `id`, the node there, and the node whose line an error shows.
    pub fn find(&self, id: NodeId) -> (String, &Node, NodeId) {
        let (mut path, mut node, mut line) = (String::new(), self, self.id);
        while node.id != id {
            let holds = |child: &Node| child.extent().contains(&id);
            if let NodeKind::List(items) = &node.kind
                && let Some(index) = items.iter().position(holds)
            {
                node = &items[index];
                line = node.id;
                path += &format!("[{index}]");
            } else if let Some((key, value)) =
                node.entries().iter().find(|(key, value)| holds(key) || holds(value))
            {
                node = if holds(key) { key } else { value };
                line = key.id;
                path += if path.is_empty() { "" } else { "." };
                // With no space, `{ token:secret }` is all key. Keep the secret out of the path.
                path += key.written().and_then(|key| key.split(':').next()).unwrap_or("?");
            } else {
                break;
            }
        }
        (path, node, line)
    }
}

/// `base_delay`, `Base-Delay` and `baseDelay` are one key.
pub fn same_key(a: &str, b: &str) -> bool {
    fn letters(key: &str) -> impl Iterator<Item = u8> {
        key.bytes().filter(|b| !matches!(b, b'_' | b'-' | b' ')).map(|b| b.to_ascii_lowercase())
    }
    letters(a).eq(letters(b))
}

pub fn parse(text: &str, file: u32) -> Result<Node, serde_yaml::Error> {
    if has_runaway_brackets(text) {
        return Err(de::Error::custom(format_args!(
            "over {MAX_OPEN_BRACKETS} brackets are open at once"
        )));
    }
    let mut first = TreeBuilder { file, ..TreeBuilder::default() };
    let root = first.document(text)?;
    if first.literals.is_empty() {
        return Ok(root);
    }
    drop(root);
    TreeBuilder { file, literals: first.literals, ..TreeBuilder::default() }.document(text)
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
        open > MAX_OPEN_BRACKETS
    })
}

pub fn line_of(text: &str, id: NodeId) -> Option<usize> {
    let error =
        TreeBuilder { stop_at: Some(id.ordinal), ..TreeBuilder::default() }.document(text).err()?;
    Some(error.location()?.line())
}

#[derive(Default)]
struct TreeBuilder {
    file: u32,
    next: u32,
    text_bytes: usize,
    /// The ordinals of numbers and booleans, ascending.
    literals: Vec<u32>,
    stop_at: Option<u32>,
}

impl TreeBuilder {
    fn document(&mut self, text: &str) -> Result<Node, serde_yaml::Error> {
        let mut root = Node { id: NodeId { file: self.file, ordinal: 0 }, ..Node::default() };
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
        read: impl FnOnce(&mut Self) -> Result<NodeKind, E>,
    ) -> Result<Node, E> {
        let id = NodeId { file: self.file, ordinal: self.next };
        if self.stop_at == Some(self.next) {
            return Err(E::custom("found"));
        }
        if self.next >= MAX_NODES || self.text_bytes > MAX_TEXT_BYTES {
            return Err(E::custom(format_args!(
                "with its aliases expanded, the file is over {MAX_NODES} values or {} MiB",
                MAX_TEXT_BYTES >> 20
            )));
        }
        self.next += 1;
        let kind = read(self)?;
        Ok(Node { id, end: self.next, kind })
    }

    fn at_literal(&self) -> bool {
        self.literals.binary_search(&self.next).is_ok()
    }

    fn literal<E: de::Error>(&mut self) -> Result<Node, E> {
        self.literals.push(self.next);
        self.node(|_| Ok(NodeKind::Literal(Rc::default())))
    }
}

impl<'de> DeserializeSeed<'de> for &mut TreeBuilder {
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

impl<'de> Visitor<'de> for &mut TreeBuilder {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value without a tag; put quotes around text that begins with `!`")
    }

    visit_literals!(visit_bool(bool), visit_f64(f64), visit_i64(i64), visit_u64(u64));
    visit_literals!(visit_i128(i128), visit_u128(u128));

    fn visit_unit<E: de::Error>(self) -> Result<Node, E> {
        self.node(|_| Ok(NodeKind::Null))
    }

    fn visit_none<E: de::Error>(self) -> Result<Node, E> {
        self.visit_unit()
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Node, E> {
        let kind = if self.at_literal() { NodeKind::Literal } else { NodeKind::Text };
        self.text_bytes += text.len();
        self.node(|_| Ok(kind(text.into())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        self.node(|walk| {
            let mut items = Vec::new();
            while let Some(item) = list.next_element_seed(&mut *walk)? {
                items.push(item);
            }
            Ok(NodeKind::List(items.into()))
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        self.node(|walk| {
            let (mut entries, mut merged) = (Vec::new(), Vec::new());
            while let Some(key) = map.next_key_seed(&mut *walk)? {
                let value = map.next_value_seed(&mut *walk)?;
                match &value.kind {
                    NodeKind::Map(_) if key.written() == Some("<<") => merged.push(value),
                    NodeKind::List(maps) if key.written() == Some("<<") => {
                        merged.extend_from_slice(maps)
                    }
                    _ => entries.push((key, value)),
                }
            }
            if merged.iter().any(|map| !matches!(map.kind, NodeKind::Map(_))) {
                return Err(de::Error::custom("`<<` takes a block, or a list of blocks"));
            }
            if !merged.is_empty() {
                let name = |key: &Node| key.written().map(str::to_lowercase);
                let mut taken: HashSet<_> = entries.iter().map(|(key, _)| name(key)).collect();
                let inherited = merged.iter().flat_map(Node::entries);
                entries.extend(inherited.filter(|(key, _)| taken.insert(name(key))).cloned());
            }
            Ok(NodeKind::Map(entries.into()))
        })
    }
}
