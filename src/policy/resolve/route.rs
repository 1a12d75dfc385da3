//! From the layers of one route to the route.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, uri::Authority};

use super::{
    address::{BaseUrl, key_fits},
    layer::{Layered, Stack, Switch, if_on},
    pattern::Pattern,
    problem::suggest,
    read::{At, OrAuto, OrOff, items, unless_off, value},
    reader::Reader,
    written::*,
    *,
};

/// A route as a preset or the user wrote it.
#[derive(Clone, Copy)]
pub struct RouteLayer<'a> {
    pub name: &'a Arc<str>,
    pub keys: &'a At<RouteKeys>,
}

impl RouteLayer<'_> {
    pub fn patterns(&self) -> &[At<Pattern>] {
        self.keys.r#match.as_ref().map_or(&[], |patterns| patterns)
    }
}

/// What all routes of an upstream are made from.
pub struct Base<'a> {
    /// Built-in, `defaults` and the preset.
    pub weak: Layer,
    pub upstream: &'a Layer,
    /// `timeout.attempt` before the user's layers.
    pub given_attempt: Option<Duration>,
    pub examples: &'a [Arc<Example>],
    /// False when an example could not be read, so that its name is not known.
    pub has_all_examples: bool,
}

/// The routes that are laid on a [`Base`], weakest first. With none, it is the route `default`.
#[derive(Clone, Copy, Default)]
pub struct Recipe<'a> {
    pub preset: Option<RouteLayer<'a>>,
    /// The user's route that has the name of the preset's, and no `match`.
    pub tuning: Option<RouteLayer<'a>>,
    pub user: Option<RouteLayer<'a>>,
}

pub fn attempt_of(layer: &Layer) -> Option<Duration> {
    unless_off(&if_on(&layer.timeout)?.attempt)
}

impl<'a> Recipe<'a> {
    fn strongest_first(self) -> impl Iterator<Item = RouteLayer<'a>> + Clone {
        [self.user, self.tuning, self.preset].into_iter().flatten()
    }

    pub fn merge(self, base: &Base, reader: &mut Reader) -> Layer {
        let layer_of = |route: Option<RouteLayer<'a>>| route.map(|route| &route.keys.value.layer);
        let mut merged = base.weak.clone();
        let preset = layer_of(self.preset);
        let layers = [preset, Some(base.upstream), layer_of(self.tuning), layer_of(self.user)];
        layers.into_iter().flatten().for_each(|layer| merged.lay(layer));
        reconcile::layer(&mut merged, preset.and_then(attempt_of).or(base.given_attempt), reader);
        merged
    }

    /// `parent` is the route that lacks only this one's own layers. What those leave alone is
    /// shared with it.
    pub fn resolve(
        self,
        merged: &Layer,
        base: &Base,
        parent: Option<&Route>,
        reader: &mut Reader,
    ) -> Option<Route> {
        let own_layers = self.strongest_first().take(if self.user.is_some() { 1 } else { 2 });
        macro_rules! inherit {
            ($field:ident unless $($key:ident)|+ => $make:expr) => {{
                let writes = |route: RouteLayer| $(route.keys.layer.$key.is_some())||+;
                match parent.filter(|_| !own_layers.clone().any(writes)) {
                    Some(parent) => parent.$field.clone(),
                    None => $make,
                }
            }};
        }
        let writer = |writes: &dyn Fn(&Layer) -> bool| {
            let route = self.strongest_first().find(|route| writes(&route.keys.layer));
            route.map(|route| route.name.clone())
        };
        let holder = |node: &tree::Node| {
            let holds = |route: &RouteLayer| route.keys.node.extent().contains(&node.mark);
            self.strongest_first().find(holds).map(|route| route.name.clone())
        };
        let patterns = self.strongest_first().flat_map(|route| route.patterns().to_vec());
        let named = patterns.map(|at| at.value).filter(|pattern| pattern.names().next().is_some());
        Some(Route {
            name: self
                .strongest_first()
                .next()
                .map_or("default".into(), |route| route.name.clone()),
            patterns: named.collect(),
            target: inherit!(target unless url | http2 | tls | proxy => target(merged, reader)?.into()),
            effect: value(&merged.effect).and_then(|OrAuto(effect)| effect),
            write_if: items(&merged.write_if).to_vec(),
            headers: inherit!(headers unless headers => {
                HeaderMap::clone(&merged.headers.clone().unwrap_or_default().map).into()
            }),
            identity: inherit!(identity unless identity => identity(merged, reader)),
            dialect: inherit!(dialect unless rules | code_from | message_from | request_id_from
                | wait_from | retry_header | errors_in_success | stream | own_errors => {
                dialect(merged)?.into()
            }),
            errors: value(&merged.errors)?,
            timeout: timeout(merged),
            retry: retry(merged)?,
            throttle: inherit!(throttle unless throttle => throttle(merged)?.into()),
            breaker: inherit!(breaker unless breaker => breaker(merged).map(|block| Owned {
                route: writer(&|layer| layer.breaker.is_some()),
                block: block.into(),
            })),
            rate_limits: inherit!(rate_limits unless rate_limit => {
                let route = merged.rate_limit.as_ref().and_then(|limits| holder(&limits.node));
                let limits = items(&merged.rate_limit).iter().cloned();
                limits.map(|block| Owned { route: route.clone(), block }).collect()
            }),
            concurrency: inherit!(concurrency unless concurrency => concurrency(merged).map(|block| {
                Owned { route: writer(&|layer| layer.concurrency.is_some()), block: block.into() }
            })),
            idempotency: inherit!(idempotency unless idempotency => idempotency(merged).map(Arc::new)),
            dedupe: inherit!(dedupe unless dedupe => dedupe(merged).map(Arc::new)),
            queue: inherit!(queue unless queue => queue(merged).map(Arc::new)),
            dead_letter: value(&merged.dead_letter)?,
            fallbacks: inherit!(fallbacks unless fallback => {
                items(&merged.fallback).iter().map(|fallback| match &fallback.value {
                    Fallback::Respond { answer, .. } => Fallback::Respond {
                        answer: answer.clone(),
                        for_writes: holder(&fallback.node).is_some(),
                    },
                    other => other.clone(),
                }).collect()
            }),
            inject: inherit!(inject unless inject => inject(merged, base, reader)),
        })
    }
}

fn target(layer: &Layer, reader: &mut Reader) -> Option<Target> {
    // A missing URL is reported with its upstream. In a check without secrets it is no fault.
    let url = value(&layer.url).unwrap_or_else(|| BaseUrl {
        https: true,
        authority: Authority::from_static("unset.invalid"),
        base_path: "".into(),
    });
    let proxy = layer.proxy.as_ref().filter(|proxy| proxy.on).and_then(|proxy| {
        // `url: ${PROXY:-}` is how one file serves sites with and without a proxy.
        let is_optional = proxy.node.entries().iter().any(|(_, value)| reader.is_blank(value));
        let url = value(&proxy.keys.url);
        let url = if is_optional { url } else { reader.require(&proxy.node, "url", url) };
        Some(EgressProxy { url: url?.url, no_proxy: items(&proxy.keys.no_proxy).join(",") })
    });
    Some(Target {
        https: url.https,
        authority: url.authority,
        base_path: url.base_path.to_string(),
        http2: value(&layer.http2)?,
        tls: tls(layer.tls.as_ref(), reader).unwrap_or_default(),
        proxy,
    })
}

pub fn tls(block: Option<&Switch<TlsKeys>>, reader: &mut Reader) -> Option<Tls> {
    let block = block.filter(|tls| tls.on)?;
    let (chain, key) = (unless_off(&block.keys.cert_file), unless_off(&block.keys.key_file));
    let mut client = None;
    if chain.is_some() || key.is_some() {
        let chain = reader.require(&block.node, "cert_file", chain)?;
        let key = reader.require(&block.node, "key_file", key)?;
        if !key_fits(&chain, &key) {
            let message = "`key_file` is not the key of the first certificate in `cert_file`";
            reader.report(block.node.mark, message);
        }
        client = Some((chain.0.to_string(), Secret::new(&*key.0)));
    }
    Some(Tls { ca: unless_off(&block.keys.ca_file).map(|ca| ca.0.to_string()), client })
}

fn identity(layer: &Layer, reader: &mut Reader) -> Arc<[Selector]> {
    let selectors = items(&layer.identity);
    for circular in selectors.iter().filter(|selector| selector.value == Selector::Credential) {
        reader.report(
            circular.node.mark,
            "`identity` says what `credential` is; name the parts, such as header.authorization",
        );
    }
    selectors.iter().map(|selector| selector.value.clone()).collect()
}

fn dialect(layer: &Layer) -> Option<Dialect> {
    let selectors = |key| items::<selector::OfAnswer>(key).iter().map(|s| s.0.clone()).collect();
    let own_errors = if_on(&layer.own_errors).and_then(|keys| {
        Some(OwnErrors {
            id_header: unless_off(&keys.id_header),
            first_number: value(&keys.first_number)?.0,
            fields: Arc::unwrap_or_clone(unless_off(&keys.fields).unwrap_or_default()),
        })
    });
    Some(Dialect {
        rules: Stack::items(&layer.rules).map(|rule| rule.value.clone()).collect(),
        code_from: selectors(&layer.code_from),
        message_from: selectors(&layer.message_from),
        request_id_from: items(&layer.request_id_from).to_vec(),
        wait_from: selectors(&layer.wait_from),
        retry_header: unless_off(&layer.retry_header),
        errors_in_success: value(&layer.errors_in_success)?,
        stream: if_on(&layer.stream).map(|keys| Stream {
            error_events: items(&keys.error_events).to_vec(),
            error_fields: selectors(&keys.error_fields),
            closing_events: items(&keys.closing_events).to_vec(),
        }),
        own_errors: own_errors.unwrap_or_default(),
    })
}

fn timeout(layer: &Layer) -> Timeout {
    let limit = |key: fn(&TimeoutKeys) -> &Option<At<OrOff<Duration>>>| {
        if_on(&layer.timeout).and_then(|keys| unless_off(key(keys))).unwrap_or(Timeout::NEVER)
    };
    Timeout {
        connect: limit(|keys| &keys.connect),
        attempt: limit(|keys| &keys.attempt),
        idle: limit(|keys| &keys.idle),
        total: limit(|keys| &keys.total),
        response: limit(|keys| &keys.response),
    }
}

fn retry(layer: &Layer) -> Option<Retry> {
    let block = layer.retry.as_ref()?;
    let keys = &block.keys;
    Some(Retry {
        attempts: if block.on { value(&keys.attempts)?.0 } else { 1 },
        base_delay: value(&keys.base_delay)?.0,
        multiplier: value(&keys.multiplier)?.0,
        max_delay: value(&keys.max_delay)?.0,
        jitter: unless_off(&keys.jitter).map_or(0.0, |share| share.0),
        budget: unless_off(&keys.budget).map(|share| share.0),
        risk_duplicates: block.on && value(&keys.risk_duplicates)?,
    })
}

fn throttle(layer: &Layer) -> Option<Throttle> {
    let block = layer.throttle.as_ref()?;
    let keys = &block.keys;
    Some(Throttle {
        shared: block.on,
        learn: block.on && value(&keys.learn)?,
        max_wait: value(&keys.max_wait)?.0,
        per: items(&keys.per).to_vec(),
        limit_headers: items(&keys.limit_headers).to_vec(),
        reserved_tokens_from: items(&keys.reserved_tokens_from).to_vec(),
        patience_from: items(&keys.patience_from).to_vec(),
    })
}

fn breaker(layer: &Layer) -> Option<Breaker> {
    let keys = if_on(&layer.breaker)?;
    Some(Breaker {
        failures: match unless_off(&keys.failures) {
            None => Failures::Off,
            Some(OrAuto(None)) => Failures::Auto,
            Some(OrAuto(Some(count))) => Failures::Exactly(count.0),
        },
        failure_rate: unless_off(&keys.failure_rate).map(|share| share.0),
        min_calls: value(&keys.min_calls)?.0,
        window: value(&keys.window)?,
        open_for: value(&keys.open_for)?.0,
        per: items(&keys.per).to_vec(),
    })
}

fn concurrency(layer: &Layer) -> Option<Concurrency> {
    let keys = if_on(&layer.concurrency)?;
    Some(Concurrency { max: value(&keys.max)?.0, max_waiting: value(&keys.max_waiting)?.0 })
}

fn idempotency(layer: &Layer) -> Option<Idempotency> {
    let keys = if_on(&layer.idempotency)?;
    Some(Idempotency {
        handled_by: value(&keys.handled_by)?,
        ttl: value(&keys.ttl)?,
        header: value(&keys.header)?,
        account_from: items(&keys.account_from).to_vec(),
    })
}

fn dedupe(layer: &Layer) -> Option<Dedupe> {
    let keys = if_on(&layer.dedupe)?;
    Some(Dedupe { window: value(&keys.window)?, by: items(&keys.by).to_vec() })
}

fn queue(layer: &Layer) -> Option<Queue> {
    let keys = if_on(&layer.queue)?;
    Some(Queue {
        expires_after: value(&keys.expires_after)?,
        rounds: value(&keys.rounds)?.0,
        base_delay: value(&keys.base_delay)?.0,
        max_delay: value(&keys.max_delay)?.0,
    })
}

fn inject(layer: &Layer, base: &Base, reader: &mut Reader) -> Option<Inject> {
    let block = layer.inject.as_ref().filter(|inject| inject.on)?;
    let wanted = reader.require(&block.node, "example", block.keys.example.as_ref())?;
    let example = base.examples.iter().find(|example| example.name == wanted.0);
    if example.is_none() && base.has_all_examples {
        let advice = suggest(&wanted.0, base.examples.iter().map(|example| &*example.name));
        reader.report(wanted.node.mark, format!("the upstream has no example {{value}}; {advice}"));
    }
    Some(Inject { example: example?.clone(), rate: value(&block.keys.rate)?.0 })
}
