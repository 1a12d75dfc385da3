//! `${NAME}` and `${NAME:-default}` in a value. `$${` stands for `${`.

use std::borrow::Cow;

/// Gives the value of an environment variable.
pub type EnvLookup<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Debug, thiserror::Error)]
pub enum ExpandError {
    #[error("write a variable as ${{NAME}} or ${{NAME:-default}}, and a plain ${{ as $${{")]
    Malformed,
    #[error(
        "{} is unset or empty; set it, or give a default as in ${{NAME:-default}} \
         (`seawall check --without-secrets` checks all else)",
        .0.join(" and ")
    )]
    Unset(Vec<String>),
}

/// Values are trimmed, since a secret read from a file ends in a newline, and never expanded again.
pub fn expand<'a>(text: &'a str, lookup: EnvLookup) -> Result<Cow<'a, str>, ExpandError> {
    if !text.contains("${") {
        return Ok(text.into());
    }
    let (mut expanded, mut unset, mut rest) = (String::new(), Vec::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            expanded.extend([before, "${"]);
            rest = after;
            continue;
        }
        let (inner, after) = after.split_once('}').ok_or(ExpandError::Malformed)?;
        let (name, default) = inner.split_once(":-").map_or((inner, None), |(n, d)| (n, Some(d)));
        let name = name.trim();
        let is_name = name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
        if name.is_empty() || !is_name || inner.contains("${") {
            return Err(ExpandError::Malformed);
        }
        let value = lookup(name);
        match value.as_deref().map(str::trim).filter(|value| !value.is_empty()).or(default) {
            Some(value) => expanded.extend([before, value]),
            None => unset.push(name.to_owned()),
        }
        rest = after;
    }
    if unset.is_empty() { Ok((expanded + rest).into()) } else { Err(ExpandError::Unset(unset)) }
}
