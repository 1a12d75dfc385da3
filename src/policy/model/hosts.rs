//! Which upstream gets the calls to `/HOST/…` on the shared port, when several list that host.

use std::sync::Arc;

use super::policy::Upstream;

/// The upstreams that list hosts, the strongest claim first.
#[derive(Clone, Debug)]
pub struct HostTable(Vec<(Rank, Arc<Upstream>)>);

/// Lower is stronger. Between equals, the one that is written first wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_not_named_for_preset: bool,
    has_own_port: bool,
    goes_elsewhere: bool,
}

impl HostTable {
    pub fn new(upstreams: &[Arc<Upstream>], is_preset: impl Fn(&str) -> bool) -> Self {
        let rank = |upstream: &Upstream| Rank {
            is_not_named_for_preset: !is_preset(&upstream.name),
            has_own_port: upstream.listen.is_some(),
            goes_elsewhere: upstream.hosts_replaced,
        };
        let listing = upstreams.iter().filter(|upstream| !upstream.hosts.is_empty());
        let mut table = Vec::from_iter(listing.map(|it| (rank(it), Arc::clone(it))));
        table.sort_by_key(|(rank, _)| *rank);
        Self(table)
    }

    pub fn find(&self, host: &str) -> Option<&Arc<Upstream>> {
        self.claims(host).next().map(|(_, upstream)| upstream)
    }

    /// The upstream that has a host of `upstream`'s only by being written before it.
    pub fn tied_with(&self, upstream: &Upstream) -> Option<&Arc<Upstream>> {
        samples(upstream).find_map(|host| {
            let mut claims = self.claims(&host);
            let (best, holder) = claims.next()?;
            claims.any(|(rank, it)| rank == best && it.name == upstream.name).then_some(holder)
        })
    }

    /// The upstream that takes a host which `name` held in `old`, and which it still lists.
    pub fn displacer(&self, name: &str, old: &Self) -> Option<&Arc<Upstream>> {
        let (_, upstream) = self.0.iter().find(|(_, it)| *it.name == *name)?;
        let hosts = self.0.iter().flat_map(|(_, it)| samples(it));
        hosts
            .filter(|host| upstream.allows_host(host))
            .filter(|host| old.find(host).is_some_and(|holder| *holder.name == *name))
            .find_map(|host| self.find(&host).filter(|holder| *holder.name != *name))
    }

    fn claims<'t>(&'t self, host: &str) -> impl Iterator<Item = &'t (Rank, Arc<Upstream>)> {
        self.0.iter().filter(move |(_, upstream)| upstream.allows_host(host))
    }
}

/// One name for each entry of its `hosts`. Where two entries overlap, the narrower one's is in both.
fn samples(upstream: &Upstream) -> impl Iterator<Item = String> {
    upstream.hosts.iter().map(|host| host.replace('*', "_"))
}

/// Whether `host` is the name in `pattern`, or lies under a pattern such as `*.example.com`.
pub fn host_matches(pattern: &str, host: &str) -> bool {
    match pattern.strip_prefix('*') {
        Some(suffix) => {
            let end = host.len().checked_sub(suffix.len()).and_then(|start| host.get(start..));
            end.is_some_and(|end| end.eq_ignore_ascii_case(suffix))
        }
        None => host.eq_ignore_ascii_case(pattern),
    }
}

/// Whether some host matches both patterns.
pub fn hosts_overlap(one: &str, other: &str) -> bool {
    host_matches(one, other) || host_matches(other, one)
}
