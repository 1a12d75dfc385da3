//! Parses route patterns, such as `POST /v1/teams/{team}/search`.

use http::Method;
use percent_encoding::{CONTROLS, utf8_percent_encode};

use super::read::Scalar;
use crate::policy::model::pattern::{Affixes, PathSegments, Pattern, Segment};

const MAX_SEGMENTS: usize = 64;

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
        let mut texts: Vec<_> = PathSegments::of(path).collect();
        if texts.len() > MAX_SEGMENTS {
            return Err(because(&format!("it has over {MAX_SEGMENTS} segments")));
        }
        let rest = texts.last().and_then(|last| last.strip_prefix("{*")?.strip_suffix('}'));
        texts.pop_if(|_| rest.is_some());
        let rest = rest.map(part_name).transpose().map_err(because)?;
        let segments = texts.into_iter().map(segment).collect::<Result<_, _>>();
        let pattern = Self { methods, segments: segments.map_err(because)?, rest };
        if pattern.names().enumerate().any(|(i, a)| pattern.names().take(i).any(|b| a == b)) {
            return Err(because("it has the same {name} twice"));
        }
        Ok(pattern)
    }
}

fn segment(text: &str) -> Result<Segment, &'static str> {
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
        return literal(text).map(Segment::Literal);
    };
    let (name, suffix) = after.split_once('}').ok_or("a { is not closed")?;
    let affixes = Affixes { prefix: literal(prefix)?, suffix: literal(suffix)? };
    Ok(Segment::Part { name: part_name(name)?, affixes })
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
