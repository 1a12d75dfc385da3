//! Builds a route's `usage`, and keeps credentials out of its labels.

use crate::{
    policy::{
        model::{ReportKey, Selector, Step, UsagePolicy},
        raw::{
            conditions::ResponseSelector,
            layer_keys::UsageKeys,
            read::{SharedList, Spanned, items, value},
            reader::Reader,
        },
    },
    util::sounds_secret,
};

const MAX_LABELS: usize = 4;
/// The metric's own, and those that Prometheus adds.
const TAKEN_LABELS: [&str; 5] = ["upstream", "model", "kind", "job", "instance"];

pub(super) fn usage(
    keys: &UsageKeys,
    identity: &[Spanned<Selector>],
    reader: &mut Reader,
) -> UsagePolicy {
    let UsageKeys {
        by,
        model_from,
        from,
        input,
        output,
        cache_read,
        cache_write,
        reasoning,
        total,
        cache_in_input,
        reasoning_in_output,
        estimate,
        text_keys,
    } = keys;
    let report_key = |path: Vec<Step>| match path.last()? {
        Step::Key(name) => Some(ReportKey { name: name.clone(), depth: path.len() }),
        Step::Each => None,
    };
    let mut labels: Vec<(String, Selector)> = Vec::new();
    for part in items(by) {
        let Some(name) = label_name(part, identity, reader) else { continue };
        if TAKEN_LABELS.contains(&&*name) || labels.iter().any(|(other, _)| *other == name) {
            reader.report(part.node.id, "the metric already has a label of this name");
        } else if labels.len() == MAX_LABELS {
            reader.report(part.node.id, format!("`by` takes at most {MAX_LABELS} labels"));
        } else {
            labels.push((name, part.value.clone()));
        }
    }
    let models = items(model_from).iter().filter(|it| label_name(it, identity, reader).is_some());
    UsagePolicy {
        reports: json_paths(from).into_iter().filter_map(report_key).collect(),
        input: json_paths(input),
        output: json_paths(output),
        cache_read: json_paths(cache_read),
        cache_write: json_paths(cache_write),
        reasoning: json_paths(reasoning),
        total: json_paths(total),
        cache_in_input: value(cache_in_input).unwrap_or(true),
        reasoning_in_output: value(reasoning_in_output).unwrap_or(true),
        estimate: value(estimate).unwrap_or(true),
        text_keys: items(text_keys).to_vec(),
        model_from: models.map(|it| it.value.clone()).collect(),
        by: labels,
    }
}

pub(super) fn json_paths(key: &Option<Spanned<SharedList<ResponseSelector>>>) -> Vec<Vec<Step>> {
    let path = |it: &ResponseSelector| match &it.0 {
        Selector::Json(path) => Some(path.clone()),
        _ => None,
    };
    items(key).iter().filter_map(path).collect()
}

/// `x_team` for `header.x-team`. Reports a part that must not be a label.
fn label_name(
    part: &Spanned<Selector>,
    identity: &[Spanned<Selector>],
    reader: &mut Reader,
) -> Option<String> {
    let text = part.value.to_string();
    let is_identity = identity.iter().any(|it| it.value == part.value);
    let field = text.split_once('.').map(|(_, field)| field);
    let Some(field) = field.filter(|field| !is_identity && !sounds_secret(field)) else {
        let message = "anyone can read metrics, and this may hold a credential; \
                       name one field that does not, such as header.x-team";
        return reader.refuse(&part.node, message);
    };
    let name = field.replace(|c: char| !c.is_ascii_alphanumeric(), "_").to_ascii_lowercase();
    if !name.starts_with(|c: char| c.is_ascii_alphabetic()) {
        return reader
            .refuse(&part.node, "a label is named after its field, so begin with a letter");
    }
    Some(name)
}
