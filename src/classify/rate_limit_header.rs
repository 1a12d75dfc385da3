//! The IETF's `RateLimit` and `RateLimit-Policy` headers: draft-ietf-httpapi-ratelimit-headers.

use std::time::Duration;

use http::{HeaderMap, HeaderName};
use sfv::{BareItem, Dictionary, Item, List, ListEntry, Parser};

use super::wait::{Allowance, Allowances};
use crate::policy::{Timeout, Unit};

pub(super) const NAME: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
/// Of each header, no more limits than this are read.
const MAX_LIMITS: usize = 8;

/// The limits on requests, and any other that is spent, since it lets no request through.
pub(super) fn read(headers: &HeaderMap) -> Allowances {
    let policies = items(headers, POLICY);
    let limits = items(headers, NAME).into_iter().filter_map(|item| {
        let policy = policies.iter().find(|policy| policy.bare_item == item.bare_item);
        let of_policy = |key| policy.and_then(|policy| policy.params.get(key));
        let unit = of_policy("qu").and_then(BareItem::as_string);
        let counts_requests = unit.is_none_or(|unit| unit.as_str() == "requests");
        let quota = of_policy("q").filter(|_| counts_requests);
        allowance(quota, item.params.get("r"), item.params.get("t"))
            .filter(|limit| counts_requests || limit.remaining == 0)
    });
    limits.chain(as_of_draft_7(headers)).collect()
}

/// `limit=100, remaining=0, reset=20`, which servers still send.
fn as_of_draft_7(headers: &HeaderMap) -> Option<Allowance> {
    let fields: Dictionary = Parser::new(headers.get(NAME)?.as_bytes()).parse().ok()?;
    let field = |key: &str| match fields.get(key)? {
        ListEntry::Item(item) => Some(&item.bare_item),
        ListEntry::InnerList(_) => None,
    };
    allowance(field("limit"), field("remaining"), field("reset"))
}

fn items(headers: &HeaderMap, name: HeaderName) -> Vec<Item> {
    let lines = headers.get_all(name).into_iter();
    let entries = lines.filter_map(|line| Parser::new(line.as_bytes()).parse::<List>().ok());
    let items = entries.flatten().filter_map(|entry| match entry {
        ListEntry::Item(item) => Some(item),
        ListEntry::InnerList(_) => None,
    });
    items.take(MAX_LIMITS).collect()
}

fn allowance(
    limit: Option<&BareItem>,
    remaining: Option<&BareItem>,
    reset: Option<&BareItem>,
) -> Option<Allowance> {
    let count = |item: Option<&BareItem>| u64::try_from(i64::from(item?.as_integer()?)).ok();
    Some(Allowance {
        unit: Unit::Requests,
        limit: count(limit),
        remaining: count(remaining)?,
        reset: count(reset).map(|seconds| Duration::from_secs(seconds).min(Timeout::NEVER)),
    })
}
