//! Route patterns, such as `POST /v1/teams/{team}/search`.

use http::Method;
use percent_encoding::{CONTROLS, utf8_percent_encode};

use super::read::Scalar;

const MAX_SEGMENTS: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Pattern {
    /// Empty, any method.
    pub(super) methods: Box<[Method]>,
    pub(super) segments: Box<[Segment]>,
    /// The name in a last `{*rest}`.
    pub(super) rest: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Segment {
    Literal(String),
    Part { name: String, frame: Frame },
}

/// The text around a `{name}`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frame {
    pub prefix: String,
    pub suffix: String,
}

impl Frame {
    pub fn inside<'p>(&self, segment: &'p str) -> Option<&'p str> {
        segment.strip_prefix(&self.prefix)?.strip_suffix(&self.suffix).filter(|s| !s.is_empty())
    }
}

/// What is left of a path. One slash at its end makes no difference.
#[derive(Clone, Copy)]
pub struct Remainder<'p>(Option<&'p str>);

impl<'p> Remainder<'p> {
    pub fn of(path: &'p str) -> Self {
        let path = path.strip_suffix('/').unwrap_or(path);
        Self((!path.is_empty()).then(|| path.strip_prefix('/').unwrap_or(path)))
    }
}

impl<'p> Iterator for Remainder<'p> {
    type Item = &'p str;

    fn next(&mut self) -> Option<&'p str> {
        let path = self.0.take()?;
        let Some(slash) = path.bytes().position(|b| b == b'/') else { return Some(path) };
        self.0 = Some(&path[slash + 1..]);
        Some(&path[..slash])
    }
}

impl Pattern {
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        let parts = self.segments.iter().filter_map(|segment| match segment {
            Segment::Part { name, .. } => Some(name.as_str()),
            Segment::Literal(_) => None,
        });
        parts.chain(self.rest.as_deref())
    }

    /// What `{wanted}` takes, if `path` fits this pattern.
    pub(super) fn part<'p>(&self, wanted: &str, path: &'p str) -> Option<&'p str> {
        let (mut remainder, mut found) = (Remainder::of(path), None);
        for segment in &self.segments {
            let text = remainder.next()?;
            match segment {
                Segment::Literal(literal) if literal == text => {}
                Segment::Literal(_) => return None,
                Segment::Part { name, frame } => {
                    let inside = frame.inside(text)?;
                    found = found.or((name == wanted).then_some(inside));
                }
            }
        }
        match &self.rest {
            Some(name) if name == wanted => Some(remainder.0.unwrap_or_default()),
            Some(_) => found,
            None => found.filter(|_| remainder.0.is_none()),
        }
    }

    /// Whether some call fits both.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let (short, long) =
            if self.segments.len() <= other.segments.len() { (self, other) } else { (other, self) };
        let share_a_method = short.methods.is_empty()
            || long.methods.is_empty()
            || short.methods.iter().any(|method| long.methods.contains(method));
        share_a_method
            && (short.rest.is_some() || short.segments.len() == long.segments.len())
            && short.segments.iter().zip(&long.segments).all(|(a, b)| a.overlaps(b))
    }
}

impl Segment {
    fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Literal(a), Self::Literal(b)) => a == b,
            (Self::Literal(text), Self::Part { frame, .. })
            | (Self::Part { frame, .. }, Self::Literal(text)) => frame.inside(text).is_some(),
            (Self::Part { frame: a, .. }, Self::Part { frame: b, .. }) => {
                (a.prefix.starts_with(&b.prefix) || b.prefix.starts_with(&a.prefix))
                    && (a.suffix.ends_with(&b.suffix) || b.suffix.ends_with(&a.suffix))
            }
        }
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        let literal = |text: &str| {
            if text.contains(['{', '}']) {
                Err("a segment holds at most one {name}")
            } else if text.contains('*') {
                Err("write {name} for one segment, or a last {*rest} for all that remain")
            } else {
                Ok(utf8_percent_encode(text, CONTROLS).to_string())
            }
        };
        if text.starts_with(':') {
            return Err("write {name} in place of :name");
        }
        if matches!(text, "" | "." | "..") {
            return Err("a segment is empty, . or ..");
        }
        let Some((prefix, after)) = text.split_once('{') else {
            return literal(text).map(Self::Literal);
        };
        let (name, suffix) = after.split_once('}').ok_or("a { is not closed")?;
        let frame = Frame { prefix: literal(prefix)?, suffix: literal(suffix)? };
        Ok(Self::Part { name: part_name(name)?, frame })
    }
}

fn part_name(name: &str) -> Result<String, &'static str> {
    if name.starts_with('*') {
        return Err("{*rest} must be the whole of the last segment");
    }
    let fits = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b));
    if name.is_empty() || !fits {
        return Err("a {name} is letters, digits, _ and -");
    }
    Ok(name.into())
}

impl Scalar for Pattern {
    const EXPECTED: &str = "a pattern such as `POST /v1/teams/{team}` or `/v1/{*rest}`";

    fn parse(text: &str) -> Result<Self, String> {
        let because = |why: &str| format!("{{value}} is not a pattern: {why}");
        let (methods, path) = text.split_at(text.find('/').ok_or_else(Self::unexpected)?);
        if methods.ends_with(|c: char| !c.is_whitespace()) {
            return Err(because("its path begins with /, and has no scheme or host"));
        }
        if path.contains(['?', '#']) || path.contains(char::is_whitespace) {
            return Err(because("its path has no query and no spaces"));
        }
        let methods = methods.split(['|', ',', ' ', '\t']).filter(|m| !matches!(*m, "" | "*"));
        let methods = methods.map(Method::parse).collect::<Result<_, _>>()?;
        let mut texts: Vec<_> = Remainder::of(path).collect();
        if texts.len() > MAX_SEGMENTS {
            return Err(because(&format!("it has over {MAX_SEGMENTS} segments")));
        }
        let rest = texts.last().and_then(|last| last.strip_prefix("{*")?.strip_suffix('}'));
        texts.pop_if(|_| rest.is_some());
        let rest = rest.map(part_name).transpose().map_err(because)?;
        let segments = texts.into_iter().map(Segment::parse).collect::<Result<_, _>>();
        let pattern = Self { methods, segments: segments.map_err(because)?, rest };
        if pattern.names().enumerate().any(|(i, a)| pattern.names().take(i).any(|b| a == b)) {
            return Err(because("it has the same {name} twice"));
        }
        Ok(pattern)
    }
}
