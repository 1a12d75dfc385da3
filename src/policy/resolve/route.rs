//! Merges the layers of one route, and builds the route from them.

use std::{sync::Arc, time::Duration};

use http::HeaderMap;

use super::{blocks, reconcile};
use crate::policy::{
    model::{Example, Fallback, Member, Owned, PoolPolicy, RateLimit, Route, pattern::Pattern},
    raw::{
        layer_keys::LayerKeys,
        merge::{Layered, MaybeWritten, ToggleBlock, if_on},
        policy_keys::RouteKeys,
        read::{OrAuto, SharedList, Spanned, items, unless_off, value},
        reader::Reader,
    },
};

/// A route as a preset or the user wrote it.
#[derive(Clone, Copy)]
pub struct NamedRoute<'a> {
    pub name: &'a Arc<str>,
    pub keys: &'a Spanned<RouteKeys>,
}

impl NamedRoute<'_> {
    pub fn patterns(&self) -> &[Spanned<Pattern>] {
        self.keys.r#match.as_ref().map_or(&[], |patterns| patterns)
    }
}

/// What all routes of an upstream are made from.
pub struct UpstreamBase<'a> {
    /// Built-in, `defaults` and the preset.
    pub weak: LayerKeys,
    pub upstream: &'a LayerKeys,
    /// `timeout.attempt` before the user's layers.
    pub given_attempt: Option<Duration>,
    pub examples: &'a [Arc<Example>],
    /// False when an example could not be read, so that its name is not known.
    pub has_all_examples: bool,
}

/// The written routes that merge into one, weakest first. With none, it is the route `default`.
#[derive(Clone, Copy, Default)]
pub struct RouteLayers<'a> {
    pub preset: Option<NamedRoute<'a>>,
    /// The user's route that has the name of the preset's, and no `match`.
    pub tuning: Option<NamedRoute<'a>>,
    pub user: Option<NamedRoute<'a>>,
}

pub(super) fn attempt_of(layer: &LayerKeys) -> Option<Duration> {
    unless_off(&if_on(&layer.timeout)?.attempt)
}

impl<'a> RouteLayers<'a> {
    fn strongest_first(self) -> impl Iterator<Item = NamedRoute<'a>> + Clone {
        [self.user, self.tuning, self.preset].into_iter().flatten()
    }

    pub fn merge(self, base: &UpstreamBase, reader: &mut Reader) -> LayerKeys {
        let layer_of = |route: Option<NamedRoute<'a>>| route.map(|route| &route.keys.value.layer);
        let mut merged = base.weak.clone();
        let preset = layer_of(self.preset);
        let layers = [preset, Some(base.upstream), layer_of(self.tuning), layer_of(self.user)];
        layers.into_iter().flatten().for_each(|layer| merged.overlay(layer));
        reconcile::layer(&mut merged, preset.and_then(attempt_of).or(base.given_attempt), reader);
        merged
    }

    /// `parent` is the route made from the same layers, less this route's own.
    pub fn resolve(
        self,
        base: &UpstreamBase,
        parent: Option<&Route>,
        reader: &mut Reader,
    ) -> Option<Route> {
        let merged = self.merge(base, reader);
        // No `..`, so that a new key cannot be forgotten. Those with `_` are read by `sharing`.
        let LayerKeys {
            mode,
            effect,
            write_if,
            write_unless,
            graphql_from,
            errors,
            timeout,
            retry,
            dead_letter,
            hold_repeats,
            settle,
            lookup,
            pool,
            url: _,
            connection: _,
            headers: _,
            identity: _,
            neutral_headers: _,
            dialect: _,
            throttle: _,
            breaker: _,
            rate_limit: _,
            concurrency: _,
            idempotency: _,
            dedupe: _,
            queue: _,
            fallback: _,
            hedge: _,
            affinity: _,
            usage: _,
            inject: _,
        } = &merged;
        let own = self.strongest_first().take(if self.user.is_some() { 1 } else { 2 });
        let own = own.map(|route| &route.keys.value.layer).collect();
        let sharing = BlockSharing { merged: &merged, own, parent };
        let patterns = self.strongest_first().flat_map(|route| route.patterns().to_vec());
        let named = patterns.map(|at| at.value).filter(|pattern| pattern.names().next().is_some());
        Some(Route {
            name: self
                .strongest_first()
                .next()
                .map_or("default".into(), |route| route.name.clone()),
            mode: value(mode)?,
            patterns: named.collect(),
            effect: value(effect).and_then(|OrAuto(effect)| effect),
            write_if: items(write_if).to_vec(),
            write_unless: items(write_unless).to_vec(),
            graphql_from: items(graphql_from).to_vec(),
            errors: value(errors)?,
            timeout: blocks::timeout(timeout.as_ref()?),
            retry: blocks::retry(retry.as_ref()?)?,
            dead_letter: value(dead_letter)?,
            hold_repeats: unless_off(hold_repeats),
            settle: if_on(settle).and_then(|keys| blocks::settle(keys, unless_off(lookup)?)),
            pool: self.pool(items(pool), base),
            target: sharing.get(
                |r| &r.target,
                |l| (&l.url, &l.connection),
                |(url, keys)| blocks::target(url, keys, reader).map(Arc::new),
            )?,
            headers: sharing.get(
                |r| &r.headers,
                |l| &l.headers,
                |headers| Some(HeaderMap::clone(&headers.clone().unwrap_or_default().map).into()),
            )?,
            identity: sharing.get(
                |r| &r.identity,
                |l| &l.identity,
                |list| Some(blocks::identity(items(list), reader)),
            )?,
            doubts: sharing.get(
                |r| &r.doubts,
                |l| (&l.identity, &l.neutral_headers),
                |(identity, neutral)| Some(blocks::doubts(items(identity), neutral).into()),
            )?,
            dialect: sharing.get(
                |r| &r.dialect,
                |l| &l.dialect,
                |keys| blocks::dialect(keys).map(Arc::new),
            )?,
            throttle: sharing.get(
                |r| &r.throttle,
                |l| &l.throttle,
                |block| blocks::throttle(block.as_ref()?).map(Arc::new),
            )?,
            breaker: sharing.if_on(
                |r| &r.breaker,
                |l| &l.breaker,
                |keys| Some(self.owned(blocks::breaker(keys)?, |l| &l.breaker)),
            )?,
            rate_limits: sharing.get(
                |r| &r.rate_limits,
                |l| &l.rate_limit,
                |list| Some(self.rate_limits(list)),
            )?,
            concurrency: sharing.if_on(
                |r| &r.concurrency,
                |l| &l.concurrency,
                |keys| Some(self.owned(blocks::concurrency(keys)?, |l| &l.concurrency)),
            )?,
            idempotency: sharing.if_on(
                |r| &r.idempotency,
                |l| &l.idempotency,
                |keys| blocks::idempotency(keys).map(Arc::new),
            )?,
            dedupe: sharing.if_on(
                |r| &r.dedupe,
                |l| &l.dedupe,
                |keys| blocks::dedupe(keys).map(Arc::new),
            )?,
            queue: sharing.if_on(
                |r| &r.queue,
                |l| &l.queue,
                |keys| blocks::queue(keys).map(Arc::new),
            )?,
            fallbacks: sharing.get(
                |r| &r.fallbacks,
                |l| &l.fallback,
                |list| Some(self.fallbacks(list)),
            )?,
            hedge: sharing
                .if_on(|r| &r.hedge, |l| &l.hedge, blocks::hedge)?
                .filter(|hedge| hedge.budget > 0.0),
            affinity: sharing.if_on(
                |r| &r.affinity,
                |l| &l.affinity,
                |keys| Some(blocks::affinity(keys).into()),
            )?,
            usage: sharing.get(
                |r| &r.usage,
                |l| (&l.usage, &l.identity),
                |(block, identity)| {
                    let build = |keys| super::usage::usage(keys, items(identity), reader).into();
                    Some(if_on(block).map(build))
                },
            )?,
            inject: sharing.get(
                |r| &r.inject,
                |l| &l.inject,
                |block| Some(blocks::inject(block, base.examples, base.has_all_examples, reader)),
            )?,
        })
    }

    /// The block's live state belongs to the strongest route that writes `key`, if any does.
    fn owned<T, K>(self, block: T, key: fn(&LayerKeys) -> &Option<K>) -> Owned<T> {
        let route = self.strongest_first().find(|route| key(&route.keys.layer).is_some());
        Owned { route: route.map(|route| route.name.clone()), block: block.into() }
    }

    /// The name of the route that wrote `list` under `key`, if a route did.
    fn route_that_wrote<T>(
        self,
        list: &Option<Spanned<T>>,
        key: fn(&LayerKeys) -> &Option<Spanned<T>>,
    ) -> Option<Arc<str>> {
        let id = |list: &Option<Spanned<T>>| list.as_ref().map(|list| list.node.id);
        let route = self.strongest_first().find(|route| id(key(&route.keys.layer)) == id(list));
        route.map(|route| route.name.clone())
    }

    fn rate_limits(
        self,
        list: &Option<Spanned<SharedList<Arc<RateLimit>>>>,
    ) -> Vec<Owned<RateLimit>> {
        let route = self.route_that_wrote(list, |layer| &layer.rate_limit);
        items(list).iter().cloned().map(|block| Owned { route: route.clone(), block }).collect()
    }

    fn pool(self, members: &[Spanned<Member>], base: &UpstreamBase) -> Option<Arc<PoolPolicy>> {
        let routes = [self.user, self.tuning].into_iter().flatten().map(|it| &it.keys.value.layer);
        let written = || routes.clone().chain([base.upstream]);
        (!members.is_empty()).then(|| {
            Arc::new(PoolPolicy {
                members: members.iter().map(|member| member.value.clone()).collect(),
                sets_timeout: written().any(|layer| layer.timeout.is_some()),
                sets_retry: written().any(|layer| layer.retry.is_some()),
                sets_effect: written().any(|layer| layer.effect.is_some()),
            })
        })
    }

    fn fallbacks(self, list: &Option<Spanned<SharedList<Spanned<Fallback>>>>) -> Arc<[Fallback]> {
        let for_writes = self.route_that_wrote(list, |layer| &layer.fallback).is_some();
        let fallbacks = items(list).iter().map(|fallback| match &fallback.value {
            Fallback::Respond { answer, .. } => {
                Fallback::Respond { answer: answer.clone(), for_writes }
            }
            other => other.clone(),
        });
        fallbacks.collect()
    }
}

/// Lets a route reuse its parent's blocks, so that thousands of routes do not each hold a copy of
/// the rules, or check the same TLS key.
///
/// A block is built from just the keys that decide whether it can be reused. So a key that is
/// added to a block cannot be left out of that decision.
struct BlockSharing<'a> {
    merged: &'a LayerKeys,
    /// The layers that the parent lacks.
    own: Vec<&'a LayerKeys>,
    parent: Option<&'a Route>,
}

impl<'a> BlockSharing<'a> {
    /// The parent's `field`, unless this route writes one of `keys`.
    fn get<K: MaybeWritten, T: Clone>(
        &self,
        field: fn(&Route) -> &T,
        keys: impl Fn(&'a LayerKeys) -> K,
        build: impl FnOnce(K) -> Option<T>,
    ) -> Option<T> {
        match self.parent {
            Some(parent) if !self.own.iter().any(|layer| keys(layer).is_written()) => {
                Some(field(parent).clone())
            }
            _ => build(keys(self.merged)),
        }
    }

    /// As [`Self::get`], for a block that is absent from the route when it is `off`.
    fn if_on<K: 'a, T: Clone, const OPT_IN: bool>(
        &self,
        field: fn(&Route) -> &Option<T>,
        block: fn(&LayerKeys) -> &Option<ToggleBlock<K, OPT_IN>>,
        build: impl FnOnce(&K) -> Option<T>,
    ) -> Option<Option<T>> {
        self.get(field, block, |block| match if_on(block) {
            Some(keys) => build(keys).map(Some),
            None => Some(None),
        })
    }
}
