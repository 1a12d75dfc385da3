//! `${NAME}` and `${file:PATH}` in a value, each with an optional `:-default`. `$${` stands for `${`.

use std::{borrow::Cow, sync::Arc};

use super::file_cache::Unreadable;

const MAX_FILE_VALUE: usize = 64 << 10;

/// Gives the value of an environment variable.
pub type EnvLookup<'a> = &'a dyn Fn(&str) -> Option<String>;
/// Gives the text of a file, by its path as written.
pub type FileLookup<'a> = &'a dyn Fn(&str) -> Result<Arc<str>, Unreadable>;

#[derive(Debug, thiserror::Error)]
pub enum ExpandError {
    #[error(
        "write a variable as ${{NAME}} or ${{NAME:-default}}, a file as ${{file:PATH}}, and a \
         plain ${{ as $${{"
    )]
    Malformed,
    #[error(
        "{} is unset or empty; set it, or give a default as in ${{NAME:-default}} \
         (`seawall check --without-secrets` checks all else)",
        .0.join(" and ")
    )]
    Unset(Vec<String>),
    #[error(
        "cannot use the file {path}: {why}; a relative path counts from this file's folder \
         (`seawall check --without-secrets` checks all else)"
    )]
    File { path: String, why: String },
}

pub fn is_variable_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
}

/// Values are trimmed, since a secret read from a file ends in a newline, and never expanded again.
pub fn expand<'a>(
    text: &'a str,
    lookup: EnvLookup,
    files: FileLookup,
) -> Result<Cow<'a, str>, ExpandError> {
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
        let value = match name.strip_prefix("file:").map(str::trim) {
            _ if name.is_empty() || inner.contains("${") => return Err(ExpandError::Malformed),
            Some(path) if !path.is_empty() => file_value(path, files, default.is_some())?,
            None if is_variable_name(name) => lookup(name),
            _ => return Err(ExpandError::Malformed),
        };
        match value.as_deref().map(str::trim).filter(|value| !value.is_empty()).or(default) {
            Some(value) => expanded.extend([before, value]),
            None => unset.push(name.to_owned()),
        }
        rest = after;
    }
    if unset.is_empty() { Ok((expanded + rest).into()) } else { Err(ExpandError::Unset(unset)) }
}

/// A default stands in for a file that is missing or empty, but not for one that cannot be read.
fn file_value(
    path: &str,
    files: FileLookup,
    has_default: bool,
) -> Result<Option<String>, ExpandError> {
    let why = match files(path) {
        Ok(text) if text.len() > MAX_FILE_VALUE => {
            format!("it is over {} KiB", MAX_FILE_VALUE >> 10)
        }
        Ok(text) if text.trim().is_empty() && !has_default => "it is empty".into(),
        Ok(text) => return Ok(Some(text.to_string())),
        Err(error) if error.is_missing && has_default => return Ok(None),
        Err(error) => error.to_string(),
    };
    Err(ExpandError::File { path: path.into(), why })
}
