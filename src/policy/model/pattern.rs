//! Route patterns, such as `POST /v1/teams/{team}/search`.

use http::Method;

#[derive(Clone, Debug, PartialEq)]
pub struct Pattern {
    /// Empty, any method.
    pub methods: Box<[Method]>,
    pub segments: Box<[Segment]>,
    /// The name in a last `{*rest}`.
    pub rest: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Segment {
    Literal(String),
    Part { name: String, affixes: Affixes },
}

/// The text around a `{name}`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Affixes {
    pub prefix: String,
    pub suffix: String,
}

impl Affixes {
    pub fn inside<'p>(&self, segment: &'p str) -> Option<&'p str> {
        segment.strip_prefix(&self.prefix)?.strip_suffix(&self.suffix).filter(|s| !s.is_empty())
    }
}

/// The remaining segments of a path. One trailing slash is ignored.
#[derive(Clone, Copy)]
pub struct PathSegments<'p>(Option<&'p str>);

impl<'p> PathSegments<'p> {
    pub fn of(path: &'p str) -> Self {
        let path = path.strip_suffix('/').unwrap_or(path);
        Self((!path.is_empty()).then(|| path.strip_prefix('/').unwrap_or(path)))
    }
}

impl<'p> Iterator for PathSegments<'p> {
    type Item = &'p str;

    fn next(&mut self) -> Option<&'p str> {
        let path = self.0.take()?;
        let Some(slash) = path.bytes().position(|b| b == b'/') else { return Some(path) };
        self.0 = Some(&path[slash + 1..]);
        Some(&path[..slash])
    }
}

impl Pattern {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let parts = self.segments.iter().filter_map(|segment| match segment {
            Segment::Part { name, .. } => Some(name.as_str()),
            Segment::Literal(_) => None,
        });
        parts.chain(self.rest.as_deref())
    }

    /// What `{wanted}` takes, if `path` fits this pattern.
    pub fn part<'p>(&self, wanted: &str, path: &'p str) -> Option<&'p str> {
        let (mut remainder, mut found) = (PathSegments::of(path), None);
        for segment in &self.segments {
            let text = remainder.next()?;
            match segment {
                Segment::Literal(literal) if literal == text => {}
                Segment::Literal(_) => return None,
                Segment::Part { name, affixes } => {
                    let inside = affixes.inside(text)?;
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
    pub fn overlaps(&self, other: &Self) -> bool {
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
            (Self::Literal(text), Self::Part { affixes, .. })
            | (Self::Part { affixes, .. }, Self::Literal(text)) => affixes.inside(text).is_some(),
            (Self::Part { affixes: a, .. }, Self::Part { affixes: b, .. }) => {
                (a.prefix.starts_with(&b.prefix) || b.prefix.starts_with(&a.prefix))
                    && (a.suffix.ends_with(&b.suffix) || b.suffix.ends_with(&a.suffix))
            }
        }
    }
}
