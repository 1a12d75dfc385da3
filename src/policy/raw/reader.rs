//! The state of one load: the files read, and all that was found wrong in them.
//!
//! No message holds a value. It says `{value}`, which is filled from the text as written, so that
//! what a variable held cannot reach an error.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use super::{
    Problem, Problems, files,
    problem::suggest,
    read::same_key,
    tree::{self, Kind, Mark, Node},
    variables,
};

pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Whose values a file holds. Those of a preset or of seawall itself give way to the user's.
#[derive(Clone, Copy, PartialEq)]
pub enum Author {
    User,
    Preset,
}

struct File {
    name: String,
    folder: PathBuf,
    text: Cow<'static, str>,
    root: Node,
    author: Author,
}

pub struct Reader<'a> {
    variables: Variables<'a>,
    without_secrets: bool,
    files: Vec<File>,
    unreadable: Vec<Problem>,
    /// Each with another node that the message names as `{other}`.
    faults: BTreeSet<(Mark, Cow<'static, str>, Option<Mark>)>,
    /// The nodes that gave no value, whether or not that was a fault.
    skipped: BTreeSet<Mark>,
    /// The variables and files that a check without secrets went without.
    pub absent_secrets: BTreeSet<String>,
    /// Each use of a name from a route's pattern.
    pub path_parts: BTreeMap<Mark, Vec<String>>,
    pub referenced_files: BTreeSet<PathBuf>,
}

impl<'a> Reader<'a> {
    pub fn new(variables: Variables<'a>, without_secrets: bool) -> Self {
        Self {
            variables,
            without_secrets,
            files: Vec::new(),
            unreadable: Vec::new(),
            faults: BTreeSet::new(),
            skipped: BTreeSet::new(),
            absent_secrets: BTreeSet::new(),
            path_parts: BTreeMap::new(),
            referenced_files: BTreeSet::new(),
        }
    }

    pub fn open(&mut self, path: &Path) -> Option<Node> {
        let text = files::read_text(path)
            .map_err(|error| self.unreadable.push(Problem::in_file(path.display(), error)));
        self.parse(path, text.ok()?.into(), Author::User)
    }

    pub fn parse(&mut self, path: &Path, text: Cow<'static, str>, author: Author) -> Option<Node> {
        let name = path.display().to_string();
        let root = tree::parse(&text, self.files.len() as u32)
            .map_err(|error| self.unreadable.push(syntax_problem(&name, &text, &error)))
            .ok()?;
        let folder = path.parent().unwrap_or(path).into();
        self.files.push(File { name, folder, text, root: root.clone(), author });
        Some(root)
    }

    fn file(&self, mark: Mark) -> &File {
        &self.files[mark.file as usize]
    }

    pub fn is_users(&self, node: &Node) -> bool {
        self.file(node.mark).author == Author::User
    }

    pub fn is_root(&self, node: &Node) -> bool {
        self.file(node.mark).root.mark == node.mark
    }

    /// A relative path counts from the file that holds it.
    pub fn path(&self, node: &Node, text: &str) -> PathBuf {
        match text.strip_prefix("~/").zip(dirs::home_dir()) {
            Some((rest, home)) => home.join(rest),
            None => self.file(node.mark).folder.join(text.strip_prefix("./").unwrap_or(text)),
        }
    }

    /// A scalar, with its variables filled in.
    pub fn text<'n>(&mut self, node: &'n Node, expected: &str) -> Option<Cow<'n, str>> {
        let Some(written) = node.written() else {
            return self.mismatch(node, expected);
        };
        match variables::expand(written, self.variables) {
            Ok(text) => Some(text),
            Err(variables::Error::Unset(names)) if self.without_secrets => {
                self.absent_secrets.extend(names);
                self.skip(node)
            }
            Err(error) => self.refuse(node, error.to_string()),
        }
    }

    /// Whether the node is one of these words, in any letter case.
    pub fn says(&self, node: &Node, words: &[&str]) -> bool {
        let text = node.written().and_then(|text| variables::expand(text, self.variables).ok());
        text.is_some_and(|text| words.iter().any(|word| text.trim().eq_ignore_ascii_case(word)))
    }

    /// True of a key with no value, and of one that is just an unset `${NAME:-}`.
    pub fn is_blank(&self, node: &Node) -> bool {
        let has_variable = node.written().is_some_and(|text| text.contains("${"));
        node.is_null() || has_variable && self.says(node, &[""])
    }

    /// The text of a file that holds a certificate or a key.
    pub fn secret_file(&mut self, node: &Node) -> Option<String> {
        let name = self.text(node, "the path of a file")?;
        let path = self.path(node, name.trim());
        let text = files::read_text(&path);
        self.referenced_files.insert(path);
        match text {
            Ok(text) => Some(text),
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
        self.skipped.insert(node.mark);
        None
    }

    pub fn report(&mut self, mark: Mark, message: impl Into<Cow<'static, str>>) {
        self.faults.insert((mark, message.into(), None));
    }

    /// Reports a node that can give no value.
    pub fn refuse<T>(&mut self, node: &Node, message: impl Into<Cow<'static, str>>) -> Option<T> {
        self.report(node.mark, message);
        self.skip(node)
    }

    pub fn mismatch<T>(&mut self, node: &Node, expected: &str) -> Option<T> {
        let found = match node.kind {
            Kind::Null => "nothing",
            Kind::Text(_) | Kind::Literal(_) => "a single value",
            Kind::List(_) => "a list",
            Kind::Map(_) => "a block",
        };
        self.refuse(node, format!("expected {expected}, found {found}"))
    }

    pub fn conflict(&mut self, node: &Node, other: &Node, message: impl Into<Cow<'static, str>>) {
        self.faults.insert((node.mark, message.into(), Some(other.mark)));
    }

    pub fn is_damaged(&self, node: &Node) -> bool {
        self.skipped.range(node.extent()).next().is_some()
    }

    /// Whether one of these keys may have been written in `block` and not understood. That it is
    /// missing is then no news.
    pub fn lost(&self, block: &Node, keys: &[&str]) -> bool {
        block.entries().iter().any(|(key, value)| {
            let wanted = || keys.iter().any(|name| same_key(key.written().unwrap_or(""), name));
            self.is_damaged(key) || wanted() && self.is_damaged(value)
        })
    }

    pub fn require<T>(&mut self, block: &Node, key: &str, value: Option<T>) -> Option<T> {
        if value.is_none() && !self.lost(block, &[key]) {
            return self.refuse(block, format!("add the key `{key}`"));
        }
        value
    }

    pub fn check_path_parts(&mut self, mark: Mark, known: &BTreeSet<&str>) {
        let mut used = self.path_parts.get(&mark).into_iter().flatten();
        if let Some(name) = used.find(|name| !known.contains(name.as_str())) {
            let advice = suggest(name, known.iter().copied());
            self.report(mark, format!("this names a {{part}} that no `match` here has; {advice}"));
        }
    }

    pub fn has_unreadable_files(&self) -> bool {
        !self.unreadable.is_empty()
    }

    /// Costs a parse of the file, to find the line.
    pub fn describe(&self, mark: Mark, message: &str) -> Problem {
        const MAX_QUOTED: usize = 80;
        let shorten = |text: &str, most| match text.char_indices().nth(most) {
            Some((end, _)) => format!("{}…", &text[..end]),
            None => text.into(),
        };
        let file = self.file(mark);
        let (key, node, line) = file.root.find(mark);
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
        let faults = self.faults.iter().map(|(mark, message, other)| match other {
            Some(other) => {
                let other = self.describe(*other, "").place();
                self.describe(*mark, &message.replace("{other}", &other))
            }
            None => self.describe(*mark, message),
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
