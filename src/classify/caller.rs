//! Whose request it is: what is known of that, and what is in doubt.
//!
//! A *doubtful* header may be a credential, or may change between a call and its repeat. So two
//! calls that differ in one are taken neither for the same caller's nor for two callers'.

use http::{HeaderName, header::COOKIE};

use super::{RequestView, sounds_secret};
use crate::{
    policy::Selector,
    util::{Digest, Digester},
};

impl<'a> RequestView<'a> {
    /// What `identity` lists, less what the policy sets: that is the same for every caller, and may
    /// be rotated.
    pub fn listed_parts(&self) -> impl Iterator<Item = &'a Selector> + use<'a> {
        let route = self.route;
        route.identity.iter().filter(|part| match part {
            Selector::Header(name) => !route.headers.contains_key(name),
            part => **part != Selector::Credential,
        })
    }

    /// Those of the listed parts that surely tell callers apart.
    pub fn trusted_parts(&self) -> impl Iterator<Item = &'a Selector> + use<'a> {
        let doubts_cookies = self.route.doubts.cookies;
        self.listed_parts().filter(move |it| !doubts_cookies || **it != Selector::Header(COOKIE))
    }

    /// Where the request may name its account.
    pub fn account_parts(&self) -> &'a [Selector] {
        self.route.idempotency.as_ref().map_or(&[], |keys| &keys.account_from)
    }

    /// The account if the request names one, or else the trusted parts of its credential.
    pub fn account_or_credential(&self) -> Digest {
        match self.account_parts() {
            parts if parts.iter().any(|part| self.get(part).is_some()) => {
                self.digest(parts).and(b"account")
            }
            _ => self.digest_of(self.trusted_parts()),
        }
    }

    /// In alphabetical order.
    pub fn doubtful_headers(&self) -> Vec<&'a HeaderName> {
        let mut names = Vec::from_iter(self.headers.keys().filter(|name| self.is_doubtful(name)));
        names.sort_unstable_by_key(|name| name.as_str());
        names
    }

    /// Equal for two requests only if they have the same doubtful headers, with the same values.
    pub fn doubts(&self) -> Digest {
        let mut digester = Digester::new();
        for name in self.doubtful_headers() {
            for value in self.headers.get_all(name) {
                digester.part(name.as_ref());
                digester.part(value.as_bytes());
            }
        }
        digester.finish()
    }

    fn is_doubtful(&self, name: &HeaderName) -> bool {
        let (route, doubts) = (self.route, &self.route.doubts);
        let is_listed = || route.identity.contains(&Selector::Header(name.clone()));
        // A vendor's prefix covers its API key as well as its trace ids.
        let has_neutral_prefix = || {
            doubts.neutral_prefixes.iter().any(|prefix| name.as_str().starts_with(prefix))
                && !sounds_secret(name.as_str())
        };
        let is_neutral = || {
            doubts.neutral.contains(name)
                || has_neutral_prefix()
                || route.headers.contains_key(name)
                || route.idempotency.as_ref().is_some_and(|keys| keys.header == name)
        };
        match name == COOKIE {
            true => doubts.cookies && !is_neutral(),
            false => doubts.unlisted && !is_neutral() && !is_listed(),
        }
    }
}
