//! Finds the route of a call, with no allocation.
//!
//! The best of the preset's routes and the best of the user's are found separately, so that neither
//! hides the other. Each pair that can match one call has a route of its own, merged at load.

use std::cmp::Reverse;

use foldhash::HashMap;
use http::Method;
use smallvec::SmallVec;

use super::pattern::{Affixes, PathSegments, Pattern, Segment};

#[derive(Debug, Default)]
pub struct Router {
    pub preset: RouteTrie,
    pub user: RouteTrie,
    /// From a preset's route and a user's to the two together. All are indexes of routes.
    pub pairs: HashMap<(usize, usize), usize>,
}

impl Router {
    pub fn find(&self, method: &Method, path: &str) -> usize {
        let path = PathSegments::of(path);
        match (self.preset.find(method, path), self.user.find(method, path)) {
            (Some(preset), Some(user)) => self.pairs.get(&(preset, user)).copied().unwrap_or(user),
            (preset, user) => preset.or(user).unwrap_or(0),
        }
    }
}

/// From left to right, a literal beats `{name}.json`, which beats `{name}`, then `{*rest}`.
#[derive(Debug, Default)]
pub struct RouteTrie {
    literals: HashMap<String, Box<RouteTrie>>,
    /// The longest affixes first.
    parts: SmallVec<[(Affixes, Box<RouteTrie>); 1]>,
    end: ByMethod,
    rest: ByMethod,
}

/// `None` stands for any method.
type ByMethod = SmallVec<[(Option<Method>, usize); 1]>;

impl RouteTrie {
    /// Fails with the route that already takes the very same calls.
    pub fn insert(&mut self, pattern: &Pattern, route: usize) -> Result<(), usize> {
        let node = pattern.segments.iter().fold(self, Self::child);
        let routes = if pattern.rest.is_some() { &mut node.rest } else { &mut node.end };
        let any = pattern.methods.is_empty().then_some(None);
        for method in pattern.methods.iter().cloned().map(Some).chain(any) {
            match routes.iter().find(|(taken, _)| *taken == method) {
                Some(&(_, other)) if other != route => return Err(other),
                Some(_) => {}
                None => routes.push((method, route)),
            }
        }
        Ok(())
    }

    fn child(&mut self, segment: &Segment) -> &mut Self {
        fn rank(affixes: &Affixes) -> (Reverse<usize>, &Affixes) {
            (Reverse(affixes.prefix.len() + affixes.suffix.len()), affixes)
        }
        match segment {
            Segment::Literal(text) => self.literals.entry(text.clone()).or_default(),
            Segment::Part { affixes, .. } => {
                let found =
                    self.parts.binary_search_by(|(other, _)| rank(other).cmp(&rank(affixes)));
                let index = found.unwrap_or_else(|index| {
                    self.parts.insert(index, (affixes.clone(), Box::default()));
                    index
                });
                &mut self.parts[index].1
            }
        }
    }

    pub fn find(&self, method: &Method, mut path: PathSegments) -> Option<usize> {
        let for_method = |routes: &ByMethod| {
            let find = |wanted| routes.iter().find(|(method, _)| method.as_ref() == wanted);
            find(Some(method)).or_else(|| find(None)).map(|(_, route)| *route)
        };
        let closer = match path.next() {
            None => for_method(&self.end),
            Some(segment) => {
                let parts =
                    self.parts.iter().filter(|(affixes, _)| affixes.inside(segment).is_some());
                let children = self.literals.get(segment).into_iter();
                children.chain(parts.map(|(_, tree)| tree)).find_map(|tree| tree.find(method, path))
            }
        };
        closer.or_else(|| for_method(&self.rest))
    }
}
