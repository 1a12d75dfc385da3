//! What is wrong with a policy, and where.

use std::fmt::{self, Write};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub file: String,
    pub line: Option<usize>,
    /// Such as `upstreams.users.routes[0].match`. Empty when the whole file is at fault.
    pub key: String,
    pub message: String,
}

impl Problem {
    pub fn in_file(file: impl fmt::Display, message: impl fmt::Display) -> Self {
        Self {
            file: file.to_string(),
            line: None,
            key: String::new(),
            message: message.to_string(),
        }
    }

    pub(super) fn place(&self) -> String {
        match self.line {
            Some(line) => format!("{}:{line}", self.file),
            None => self.file.clone(),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.key.is_empty() { "" } else { ": " };
        let text = format!("{}{separator}{}: {}", self.place(), self.key, self.message);
        // Keys and values are quoted from the file, and must not drive a terminal.
        text.chars().try_for_each(|c| {
            if c.is_control() { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
        })
    }
}

/// Every problem of a policy, one to a line.
#[derive(Clone, PartialEq, Eq)]
pub struct Problems {
    pub list: Vec<Problem>,
    /// How many more there are than [`Problems::MAX_LISTED`].
    pub unlisted: usize,
}

impl Problems {
    pub const MAX_LISTED: usize = 50;
}

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self { list: vec![problem], unlisted: 0 }
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.list.iter().map(Problem::to_string).collect();
        f.write_str(&lines.join("\n"))?;
        if self.unlisted > 0 {
            write!(f, "\nand {} more", self.unlisted)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Problems {}

/// The end of a message about an unknown name: the likely one, or else the choices.
pub fn suggest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const MAX_CHOICES: usize = 40;
    let known: Vec<_> = known.into_iter().collect();
    match (closest(unknown, &known), known.len()) {
        (Some(name), _) => format!("did you mean `{name}`?"),
        (None, 0) => "there are none".into(),
        (None, ..=MAX_CHOICES) => format!("choose from {}", known.join(", ")),
        (None, _) => format!("choose from {} and others", known[..MAX_CHOICES].join(", ")),
    }
}

/// The known name that was probably meant, if one is like enough.
pub fn closest<'a>(unknown: &str, known: &[&'a str]) -> Option<&'a str> {
    let unknown: String = unknown.to_lowercase().chars().take(64).collect();
    let likeness = |name: &str| {
        let name = name.to_lowercase();
        let within = name.len().min(unknown.len()) > 3
            && (unknown.contains(&name) || name.contains(&unknown));
        // `base_url` for `url`, and `retries` for `retry`.
        let akin = unknown.split(['_', '-']).any(|word| word.replace("ies", "y") == name);
        let edits = strsim::normalized_damerau_levenshtein(&unknown, &name);
        if within || akin { edits.max(0.6) } else { edits }
    };
    let best = known.iter().rev().map(|name| (likeness(name), name));
    best.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(score, _)| *score >= 0.6).map(|(_, it)| *it)
}
