//! The state of one load: the files read, and all that was found wrong in them.
//!
//! A message never contains a value. It says `{value}`, which is filled from the text as written,
//! so that what a variable held cannot reach an error.

use std::{
    borrow::Cow,
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::policy::{
    problem::{Problem, Problems, suggest},
    yaml::{
        file_cache::{FileCache, Unreadable},
        tree::{self, Node, NodeId, NodeKind, same_key},
        variables::{self, EnvLookup, ExpandError},
    },
};

/// Given an unknown key and the keys that are known there, says where it belongs.
pub type MisplacedKeyHint = fn(&str, &[&str]) -> Option<String>;

/// Whose values a file holds. Those of a preset or of seawall itself give way to the user's.
#[derive(Clone, Copy, PartialEq)]
pub enum FileOrigin {
    /// The defaults, and the presets that come with seawall.
    BuiltIn,
    Preset,
    User,
}

struct SourceFile {
    name: String,
    folder: PathBuf,
    text: Cow<'static, str>,
    root: Node,
    origin: FileOrigin,
}

pub struct Reader<'a> {
    variables: EnvLookup<'a>,
    without_secrets: bool,
    /// Passed in, since it needs all the blocks of keys, and they need the reader.
    misplaced_key_hint: MisplacedKeyHint,
    files: Vec<SourceFile>,
    unreadable: Vec<Problem>,
    /// The node at fault, the message, and the node that the message calls `{other}`.
    faults: BTreeSet<(NodeId, Cow<'static, str>, Option<NodeId>)>,
    /// The nodes that gave no value, whether or not that was a fault.
    skipped: BTreeSet<NodeId>,
    /// The variables and files that were missing in a check without secrets.
    pub absent_secrets: BTreeSet<String>,
    /// The `{name}`s that each node refers to, to be checked once the routes are known.
    pub path_parts: BTreeMap<NodeId, Vec<String>>,
    pub cache: RefCell<FileCache>,
}

impl<'a> Reader<'a> {
    pub fn new(
        variables: EnvLookup<'a>,
        without_secrets: bool,
        misplaced_key_hint: MisplacedKeyHint,
    ) -> Self {
        Self {
            variables,
            without_secrets,
            misplaced_key_hint,
            files: Vec::new(),
            unreadable: Vec::new(),
            faults: BTreeSet::new(),
            skipped: BTreeSet::new(),
            absent_secrets: BTreeSet::new(),
            path_parts: BTreeMap::new(),
            cache: RefCell::default(),
        }
    }

    pub fn open(&mut self, path: &Path) -> Option<Node> {
        let text = self
            .cache
            .get_mut()
            .document(path)
            .map_err(|error| self.unreadable.push(Problem::in_file(path.display(), error)));
        self.parse(path, text.ok()?.to_string().into(), FileOrigin::User)
    }

    pub fn parse(
        &mut self,
        path: &Path,
        text: Cow<'static, str>,
        origin: FileOrigin,
    ) -> Option<Node> {
        let name = path.display().to_string();
        let root = tree::parse(&text, self.files.len() as u32)
            .map_err(|error| self.unreadable.push(syntax_problem(&name, &text, &error)))
            .ok()?;
        let folder = path.parent().unwrap_or(path).into();
        self.files.push(SourceFile { name, folder, text, root: root.clone(), origin });
        Some(root)
    }

    fn file(&self, id: NodeId) -> &SourceFile {
        &self.files[id.file as usize]
    }

    pub fn is_in_user_file(&self, node: &Node) -> bool {
        self.file(node.id).origin == FileOrigin::User
    }

    pub fn is_built_in(&self, node: &Node) -> bool {
        self.file(node.id).origin == FileOrigin::BuiltIn
    }

    pub fn is_root(&self, node: &Node) -> bool {
        self.file(node.id).root.id == node.id
    }

    /// A relative path counts from the file that holds it.
    pub fn path(&self, node: &Node, text: &str) -> PathBuf {
        match text.strip_prefix("~/").zip(dirs::home_dir()) {
            Some((rest, home)) => home.join(rest),
            None => self.file(node.id).folder.join(text.strip_prefix("./").unwrap_or(text)),
        }
    }

    fn secret(&self, node: &Node, path: &str) -> Result<Arc<str>, Unreadable> {
        let (key, ..) = self.file(node.id).root.find(node.id);
        let depth =
            if same_key(key.split('.').next().unwrap_or_default(), "upstreams") { 2 } else { 1 };
        let user = Vec::from_iter(key.split('.').take(depth)).join(".");
        self.cache.borrow_mut().secret_for(user, &self.path(node, path))
    }

    fn expand<'n>(&self, node: &Node, written: &'n str) -> Result<Cow<'n, str>, ExpandError> {
        variables::expand(written, self.variables, &|path| self.secret(node, path))
    }

    /// A scalar, with its variables filled in.
    pub fn text<'n>(&mut self, node: &'n Node, expected: &str) -> Option<Cow<'n, str>> {
        let Some(written) = node.written() else {
            return self.mismatch(node, expected);
        };
        match self.expand(node, written) {
            Ok(text) => Some(text),
            Err(ExpandError::Unset(names)) if self.without_secrets => {
                self.absent_secrets.extend(names);
                self.skip(node)
            }
            Err(ExpandError::File { path, .. }) if self.without_secrets => {
                self.absent_secrets.insert(path);
                self.skip(node)
            }
            Err(error) => self.refuse(node, error.to_string()),
        }
    }

    /// Whether the node is one of these words, in any letter case.
    pub fn is_one_of(&self, node: &Node, words: &[&str]) -> bool {
        let text = node.written().and_then(|text| self.expand(node, text).ok());
        text.is_some_and(|text| words.iter().any(|word| text.trim().eq_ignore_ascii_case(word)))
    }

    /// True of a key with no value, and of one that is just an unset `${NAME:-}`.
    pub fn is_blank(&self, node: &Node) -> bool {
        let has_variable = node.written().is_some_and(|text| text.contains("${"));
        node.is_null() || has_variable && self.is_one_of(node, &[""])
    }

    /// The text of a file that holds a certificate or a key.
    pub fn secret_file(&mut self, node: &Node) -> Option<String> {
        let name = self.text(node, "the path of a file")?;
        match self.secret(node, name.trim()) {
            Ok(text) => Some(text.to_string()),
            Err(_) if self.without_secrets => {
                self.absent_secrets.extend(node.written().map(String::from));
                self.skip(node)
            }
            Err(error) => self.refuse(
                node,
                format!(
                    "cannot read the file: {error}; a relative path counts from this file's \
                     folder (`seawall check --without-secrets` checks all else)"
                ),
            ),
        }
    }

    fn skip<T>(&mut self, node: &Node) -> Option<T> {
        self.skipped.insert(node.id);
        None
    }

    pub fn report(&mut self, id: NodeId, message: impl Into<Cow<'static, str>>) {
        self.faults.insert((id, message.into(), None));
    }

    /// Reports a node that can give no value.
    pub fn refuse<T>(&mut self, node: &Node, message: impl Into<Cow<'static, str>>) -> Option<T> {
        self.report(node.id, message);
        self.skip(node)
    }

    pub fn mismatch<T>(&mut self, node: &Node, expected: &str) -> Option<T> {
        let found = match node.kind {
            NodeKind::Null => "nothing",
            NodeKind::Text(_) | NodeKind::Literal(_) => "a single value",
            NodeKind::List(_) => "a list",
            NodeKind::Map(_) => "a block",
        };
        self.refuse(node, format!("expected {expected}, found {found}"))
    }

    pub fn unknown_key(&mut self, key: &Node, known: &[&str]) {
        let written = key.written().unwrap_or_default();
        let advice = (self.misplaced_key_hint)(written, known)
            .unwrap_or_else(|| suggest(written, known.iter().copied()));
        self.refuse::<()>(key, format!("unknown key; {advice}"));
    }

    /// Reports `node`. In the message, `{other}` becomes the file and line of `other`.
    pub fn conflict(&mut self, node: &Node, other: &Node, message: impl Into<Cow<'static, str>>) {
        self.faults.insert((node.id, message.into(), Some(other.id)));
    }

    /// Whether this node, or any below it, gave no value.
    pub fn has_skipped(&self, node: &Node) -> bool {
        self.skipped.range(node.extent()).next().is_some()
    }

    /// Whether one of these keys may have been written in `block` but failed to read. Reporting it
    /// as missing would then be a second error for one mistake.
    pub fn failed_to_read(&self, block: &Node, keys: &[&str]) -> bool {
        block.entries().iter().any(|(key, value)| {
            let wanted = || keys.iter().any(|name| same_key(key.written().unwrap_or(""), name));
            self.has_skipped(key) || wanted() && self.has_skipped(value)
        })
    }

    pub fn require<T>(&mut self, block: &Node, key: &str, value: Option<T>) -> Option<T> {
        if value.is_none() && !self.failed_to_read(block, &[key]) {
            return self.refuse(block, format!("add the key `{key}`"));
        }
        value
    }

    pub fn check_path_parts(&mut self, id: NodeId, known: &BTreeSet<&str>) {
        let mut used = self.path_parts.get(&id).into_iter().flatten();
        if let Some(name) = used.find(|name| !known.contains(name.as_str())) {
            let advice = suggest(name, known.iter().copied());
            self.report(id, format!("this names a {{part}} that no `match` here has; {advice}"));
        }
    }

    pub fn has_unreadable_files(&self) -> bool {
        !self.unreadable.is_empty()
    }

    /// Costs a parse of the file, to find the line.
    fn describe(&self, id: NodeId, message: &str) -> Problem {
        const MAX_QUOTED: usize = 80;
        let shorten = |text: &str, max| match text.char_indices().nth(max) {
            Some((end, _)) => format!("{}…", &text[..end]),
            None => text.into(),
        };
        let file = self.file(id);
        let (key, node, line) = file.root.find(id);
        let value = format!("`{}`", shorten(node.written().unwrap_or_default(), MAX_QUOTED));
        let line = tree::line_of(&file.text, line);
        let hint = no_break_hint(&file.text, line).unwrap_or_default();
        Problem {
            file: file.name.clone(),
            line,
            key: shorten(&key, 3 * MAX_QUOTED),
            message: message.replace("{value}", &value) + hint,
        }
    }

    pub fn problems(&self) -> Option<Problems> {
        let faults = self.faults.iter().map(|(id, message, other)| match other {
            Some(other) => {
                let other = self.describe(*other, "").place();
                self.describe(*id, &message.replace("{other}", &other))
            }
            None => self.describe(*id, message),
        });
        let all = self.unreadable.iter().cloned().chain(faults);
        let list: Vec<_> = all.take(Problems::MAX_LISTED).collect();
        let unlisted = self.unreadable.len() + self.faults.len() - list.len();
        (!list.is_empty()).then_some(Problems { list, unlisted })
    }
}

/// Text pasted from a web page has no-break spaces, which YAML takes for letters.
fn no_break_hint(text: &str, line: Option<usize>) -> Option<&'static str> {
    let mut nearby = text.lines().skip(line?.saturating_sub(2)).take(3);
    let hint = "; on or next to this line is a no-break space (U+00A0), so type the spaces again";
    nearby.any(|line| line.contains('\u{a0}')).then_some(hint)
}

fn syntax_problem(file: &str, text: &str, error: &serde_yaml::Error) -> Problem {
    let line = error.location().map(|location| location.line());
    let source = line.and_then(|line| text.lines().nth(line.saturating_sub(1))).unwrap_or_default();
    let hint = if source.trim_start_matches(' ').starts_with('\t') {
        "; indent with spaces, not tabs"
    } else if source.starts_with("```") {
        "; remove the ``` lines around the policy"
    } else if let Some(hint) = no_break_hint(text, line) {
        hint
    } else if source.contains("${") || source.contains("/{") {
        "; inside { } or [ ], put quotes around a value that holds braces"
    } else if source.contains("*.") {
        "; put quotes around a value that begins with *"
    } else {
        ""
    };
    Problem { line, ..Problem::in_file(file, format_args!("bad YAML: {error}{hint}")) }
}
