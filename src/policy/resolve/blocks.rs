//! Builds each block of a route from its merged keys.
//!
//! Every function names all the keys of its block, with no `..`, so that a key which is read but
//! never used does not compile. `value(key)?` is for a key with a default in `builtin.yaml`.

use std::{sync::Arc, time::Duration};

use http::{HeaderName, header::COOKIE, uri::Authority};
use memchr::memmem::Finder;

use super::usage::json_paths;
use crate::policy::{
    model::{
        Affinity, BreakerPolicy, Concurrency, Dedupe, Dialect, EgressProxy, Example, Failures,
        HeaderDoubts, HedgePolicy, Idempotency, Inject, Lookup, OwnErrors, QueuePolicy, Retry,
        RetryBudget, Secret, Selector, SettlePolicy, StreamRules, Target, ThrottlePolicy, Timeout,
        Tls,
    },
    problem::suggest,
    raw::{
        address::{BaseUrl, key_fits},
        conditions::ResponseSelector,
        layer_keys::{
            AffinityKeys, BreakerKeys, ConcurrencyKeys, ConnectionKeys, DedupeKeys, DialectKeys,
            HedgeKeys, IdempotencyKeys, InjectKeys, OwnErrorsKeys, ProxyKeys, QueueKeys, RetryKeys,
            SettleKeys, StreamKeys, ThrottleKeys, TimeoutKeys, TlsKeys,
        },
        merge::{AdditiveList, ToggleBlock, if_on},
        read::{OrAuto, SharedList, Spanned, items, unless_off, value},
        reader::Reader,
    },
};

pub(super) fn target(
    url: &Option<Spanned<BaseUrl>>,
    keys: &ConnectionKeys,
    reader: &mut Reader,
) -> Option<Target> {
    let ConnectionKeys { http2, tls, proxy } = keys;
    // A missing URL is reported with its upstream. In a check without secrets it is no fault.
    let url = value(url).unwrap_or_else(|| BaseUrl {
        https: true,
        authority: Authority::from_static("unset.invalid"),
        base_path: "".into(),
    });
    let proxy = egress_proxy(proxy, reader);
    Some(Target {
        https: url.https,
        authority: url.authority,
        base_path: url.base_path.to_string(),
        http2: value(http2)?,
        tls: self::tls(tls, reader).unwrap_or_default(),
        proxy,
    })
}

pub(super) fn egress_proxy(
    block: &Option<ToggleBlock<ProxyKeys>>,
    reader: &mut Reader,
) -> Option<EgressProxy> {
    let block = block.as_ref().filter(|proxy| proxy.on)?;
    let ProxyKeys { url, no_proxy } = &*block.keys;
    // `url: ${PROXY:-}` is how one file serves sites with and without a proxy.
    let is_optional = block.node.entries().iter().any(|(_, value)| reader.is_blank(value));
    let url = if is_optional { value(url) } else { reader.require(&block.node, "url", value(url)) };
    Some(EgressProxy { url: url?.url, no_proxy: items(no_proxy).join(",") })
}

pub(super) fn tls(block: &Option<ToggleBlock<TlsKeys>>, reader: &mut Reader) -> Option<Tls> {
    let block = block.as_ref().filter(|tls| tls.on)?;
    let TlsKeys { ca_file, cert_file, key_file } = &*block.keys;
    let (chain, key) = (unless_off(cert_file), unless_off(key_file));
    let mut client = None;
    if chain.is_some() || key.is_some() {
        let chain = reader.require(&block.node, "cert_file", chain)?;
        let key = reader.require(&block.node, "key_file", key)?;
        if !key_fits(&chain, &key) {
            let message = "`key_file` is not the key of the first certificate in `cert_file`";
            reader.report(block.node.id, message);
        }
        client = Some((chain.0.to_string(), Secret::new(&*key.0)));
    }
    Some(Tls { ca: unless_off(ca_file).map(|ca| ca.0.to_string()), client })
}

pub(super) fn identity(selectors: &[Spanned<Selector>], reader: &mut Reader) -> Arc<[Selector]> {
    for circular in selectors.iter().filter(|selector| selector.value == Selector::Credential) {
        reader.report(
            circular.node.id,
            "`identity` says what `credential` is; name the parts, such as header.authorization",
        );
    }
    selectors.iter().filter(|it| !is_any_header(it)).map(|it| it.value.clone()).collect()
}

pub(super) fn doubts(
    identity: &[Spanned<Selector>],
    neutral: &Option<AdditiveList<HeaderName>>,
) -> HeaderDoubts {
    let unlisted = identity.iter().any(|selector| is_any_header(selector));
    let cookie = identity.iter().find(|it| it.value == Selector::Header(COOKIE));
    // A preset cannot know what a load balancer adds. The user can.
    let cookies = cookie.map_or(unlisted, |it| !it.by_user && identity.len() > 1);
    let names = || AdditiveList::items(neutral).map(|name| &name.value);
    let prefixes = names().filter_map(|name| name.as_str().strip_suffix('*'));
    let neutral_prefixes = prefixes.map(str::to_owned).collect();
    HeaderDoubts { cookies, unlisted, neutral: names().cloned().collect(), neutral_prefixes }
}

fn is_any_header(selector: &Selector) -> bool {
    matches!(selector, Selector::Header(name) if name == "*")
}

pub(super) fn dialect(keys: &DialectKeys) -> Option<Dialect> {
    let DialectKeys {
        code_from,
        message_from,
        request_id_from,
        wait_from,
        retry_header,
        errors_in_success,
        stream,
        own_errors,
        rules,
    } = keys;
    Some(Dialect {
        rules: AdditiveList::items(rules).map(|rule| rule.value.clone()).collect(),
        code_from: selectors(code_from),
        message_from: selectors(message_from),
        request_id_from: items(request_id_from).to_vec(),
        wait_from: selectors(wait_from),
        retry_header: unless_off(retry_header),
        errors_in_success: value(errors_in_success)?,
        stream: if_on(stream).map(self::stream),
        own_errors: if_on(own_errors).map_or(Some(OwnErrors::default()), self::own_errors)?,
    })
}

fn selectors(key: &Option<Spanned<SharedList<ResponseSelector>>>) -> Vec<Selector> {
    items(key).iter().map(|selector| selector.0.clone()).collect()
}

fn stream(keys: &StreamKeys) -> StreamRules {
    let StreamKeys {
        asked_by,
        in_json,
        binary_type,
        keep_alive_events,
        preamble_events,
        content_fields,
        preamble_keys,
        error_events,
        error_fields,
        closing_events,
        closing_fields,
        error_endings,
        own_error,
    } = keys;
    // Whoever says how a stream ends has said all of it.
    let is_overruled = closing_events.as_ref().is_some_and(|events| events.by_user)
        && closing_fields.as_ref().is_some_and(|fields| !fields.by_user);
    let closing_paths = if is_overruled { Vec::new() } else { json_paths(closing_fields) };
    StreamRules {
        asked_by: items(asked_by).to_vec(),
        in_json: value(in_json).unwrap_or(false),
        binary_type: unless_off(binary_type),
        keep_alive_events: items(keep_alive_events).to_vec(),
        preamble_events: items(preamble_events).to_vec(),
        content_fields: json_paths(content_fields),
        preamble_keys: items(preamble_keys).to_vec(),
        error_events: items(error_events).to_vec(),
        error_fields: json_paths(error_fields),
        closing_events: items(closing_events).to_vec(),
        closing_fields: closing_paths.into_iter().map(Into::into).collect(),
        error_endings: items(error_endings)
            .iter()
            .map(|word| Finder::new(word).into_owned())
            .collect(),
        own_error: unless_off(own_error).map(|fields| Arc::unwrap_or_clone(fields).into()),
    }
}

fn own_errors(keys: &OwnErrorsKeys) -> Option<OwnErrors> {
    let OwnErrorsKeys { id_header, first_number, fields } = keys;
    Some(OwnErrors {
        id_header: unless_off(id_header),
        first_number: value(first_number)?.0,
        fields: Arc::unwrap_or_clone(unless_off(fields).unwrap_or_default()),
    })
}

pub(super) fn timeout(block: &ToggleBlock<TimeoutKeys>) -> Timeout {
    let TimeoutKeys { connect, attempt, write, first_token, idle, total, response } = &*block.keys;
    let limit = |key| unless_off::<Duration>(key).filter(|_| block.on).unwrap_or(Timeout::NEVER);
    Timeout {
        connect: limit(connect),
        attempt: limit(attempt),
        write: match value(write).filter(|_| block.on) {
            Some(OrAuto(written)) => written.map(|limit| limit.0.unwrap_or(Timeout::NEVER)),
            None => Some(Timeout::NEVER),
        },
        first_token: unless_off(first_token).filter(|_| block.on),
        idle: limit(idle),
        total: limit(total),
        response: limit(response),
    }
}

pub(super) fn retry(block: &ToggleBlock<RetryKeys>) -> Option<Retry> {
    let RetryKeys { attempts, base_delay, multiplier, max_delay, jitter, budget, risk_duplicates } =
        &*block.keys;
    Some(Retry {
        attempts: if block.on { value(attempts)?.0 } else { 1 },
        base_delay: value(base_delay)?.0,
        multiplier: value(multiplier)?.0,
        max_delay: value(max_delay)?.0,
        jitter: unless_off(jitter).map_or(0.0, |share| share.0),
        budget: match unless_off(budget) {
            None => RetryBudget::Off,
            Some(OrAuto(None)) => RetryBudget::Auto,
            Some(OrAuto(Some(share))) => RetryBudget::Share(share.0),
        },
        risk_duplicates: block.on && value(risk_duplicates)?,
    })
}

pub(super) fn hedge(keys: &HedgeKeys) -> Option<HedgePolicy> {
    let HedgeKeys { after, budget } = keys;
    Some(HedgePolicy { after: value(after)?.0, budget: value(budget)?.0 })
}

/// `None` also if the lookup needs a marker that requests may not be given.
pub(super) fn settle(keys: &SettleKeys, lookup: Arc<Lookup>) -> Option<SettlePolicy> {
    let SettleKeys { within, wait, marker } = keys;
    let marks = value(marker)?;
    (marks || lookup.content.is_some()).then_some(())?;
    Some(SettlePolicy { within: value(within)?, wait: value(wait)?.0, marks, lookup })
}

pub(super) fn affinity(keys: &AffinityKeys) -> Affinity {
    let AffinityKeys { named_in, made_in } = keys;
    Affinity { named_in: items(named_in).to_vec(), made_in: selectors(made_in) }
}

pub(super) fn throttle(block: &ToggleBlock<ThrottleKeys>) -> Option<ThrottlePolicy> {
    let ThrottleKeys { learn, max_wait, per, limit_headers, reserved_tokens_from, patience_from } =
        &*block.keys;
    Some(ThrottlePolicy {
        shared: block.on,
        learn: block.on && value(learn)?,
        max_wait: value(max_wait)?.0,
        per: items(per).to_vec(),
        limit_headers: items(limit_headers).to_vec(),
        reserved_tokens_from: items(reserved_tokens_from).to_vec(),
        patience_from: items(patience_from).to_vec(),
    })
}

pub(super) fn breaker(keys: &BreakerKeys) -> Option<BreakerPolicy> {
    let BreakerKeys { failures, failure_rate, min_calls, window, open_for, per } = keys;
    Some(BreakerPolicy {
        failures: match unless_off(failures) {
            None => Failures::Off,
            Some(OrAuto(None)) => Failures::Auto,
            Some(OrAuto(Some(count))) => Failures::Exactly(count.0),
        },
        failure_rate: unless_off(failure_rate).map(|share| share.0),
        min_calls: value(min_calls)?.0,
        window: value(window)?,
        open_for: value(open_for)?.0,
        per: items(per).to_vec(),
    })
}

pub(super) fn concurrency(keys: &ConcurrencyKeys) -> Option<Concurrency> {
    const MAX_WHEN_AUTO: u32 = 10_000;
    let ConcurrencyKeys { max, max_waiting } = keys;
    let OrAuto(written) = value(max)?;
    Some(Concurrency {
        max: written.map_or(MAX_WHEN_AUTO, |count| count.0),
        is_learned: written.is_none(),
        max_waiting: value(max_waiting)?.0,
    })
}

pub(super) fn idempotency(keys: &IdempotencyKeys) -> Option<Idempotency> {
    let IdempotencyKeys { handled_by, ttl, header, account_from } = keys;
    Some(Idempotency {
        handled_by: value(handled_by)?,
        ttl: value(ttl)?,
        header: value(header)?,
        account_from: items(account_from).to_vec(),
    })
}

pub(super) fn dedupe(keys: &DedupeKeys) -> Option<Dedupe> {
    let DedupeKeys { window, by } = keys;
    Some(Dedupe { window: value(window)?, by: items(by).to_vec() })
}

pub(super) fn queue(keys: &QueueKeys) -> Option<QueuePolicy> {
    let QueueKeys { expires_after, rounds, base_delay, max_delay } = keys;
    Some(QueuePolicy {
        expires_after: value(expires_after)?,
        rounds: value(rounds)?.0,
        base_delay: value(base_delay)?.0,
        max_delay: value(max_delay)?.0,
    })
}

/// An unknown example is reported only with `has_all_examples`: it may be one that failed to read.
pub(super) fn inject(
    block: &Option<ToggleBlock<InjectKeys>>,
    examples: &[Arc<Example>],
    has_all_examples: bool,
    reader: &mut Reader,
) -> Option<Inject> {
    let block = block.as_ref().filter(|inject| inject.on)?;
    let InjectKeys { example, rate } = &*block.keys;
    let wanted = reader.require(&block.node, "example", example.as_ref())?;
    let example = examples.iter().find(|example| example.name == wanted.0);
    if example.is_none() && has_all_examples {
        let advice = suggest(&wanted.0, examples.iter().map(|example| &*example.name));
        reader.report(wanted.node.id, format!("the upstream has no example {{value}}; {advice}"));
    }
    Some(Inject { example: example?.clone(), rate: value(rate)?.0 })
}
