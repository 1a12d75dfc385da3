//! Seeded property tests.

use http::Method;
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use super::*;
use crate::policy::{
    model::{
        pattern::{PathSegments, Pattern, Segment},
        router::RouteTrie,
    },
    problem::Problem,
    raw::read::Scalar,
};

fn pattern() -> impl Strategy<Value = Pattern> {
    let segments = vec(select(&["a", "b", "ab", "{}", "a{}", "{}b", "a{}b"][..]), 0..4);
    let methods = select(&["", "GET ", "POST ", "GET|POST "][..]);
    (methods, segments, any::<bool>()).prop_map(|(methods, segments, rest)| {
        let named = segments.iter().zip(0..).map(|(s, n)| s.replace("{}", &format!("{{p{n}}}")));
        let all: Vec<_> = named.chain(rest.then(|| "{*rest}".into())).collect();
        Pattern::parse(&format!("{methods}/{}", all.join("/"))).unwrap()
    })
}

fn call() -> impl Strategy<Value = (Method, String)> {
    let path = vec("[ab]{0,3}", 0..5).prop_map(|segments| format!("/{}", segments.join("/")));
    (select(vec![Method::GET, Method::POST, Method::PUT]), path)
}

/// The plain reading of a pattern, to hold the tree against.
fn fits(pattern: &Pattern, (method, path): &(Method, String)) -> bool {
    let texts: Vec<_> = PathSegments::of(path).collect();
    let (wanted, given) = (pattern.segments.len(), texts.len());
    (pattern.methods.is_empty() || pattern.methods.contains(method))
        && (given == wanted || given > wanted && pattern.rest.is_some())
        && pattern.segments.iter().zip(texts).all(|(segment, text)| match segment {
            Segment::Literal(literal) => literal == text,
            Segment::Part { affixes, .. } => {
                text.len() > affixes.prefix.len() + affixes.suffix.len()
                    && text.starts_with(&affixes.prefix)
                    && text.ends_with(&affixes.suffix)
            }
        })
}

/// Lower is more specific.
fn rank(pattern: &Pattern) -> impl Ord {
    let segments = pattern.segments.iter().map(|segment| match segment {
        Segment::Literal(_) => (0, None),
        Segment::Part { affixes, .. } => {
            (9 - affixes.prefix.len() - affixes.suffix.len(), Some(affixes))
        }
    });
    let end = (if pattern.rest.is_some() { 10 } else { 0 }, None);
    (segments.chain([end]).collect::<Vec<_>>(), pattern.methods.is_empty())
}

/// Blocks of real keys, with values that are right for some key, though seldom for this one.
fn keys() -> impl Strategy<Value = String> {
    const KEYS: &str = "timeout retry breaker queue throttle rules routes rate_limit fallback inject \
        examples headers attempt total idle attempts base_delay max_delay multiplier failures rounds \
        expires_after name match when class status per by for requests burst upstream respond <<";
    const VALUES: &str = "off on auto ~ 0 1 1000 1000000 -1 1e400 1ms 365d 50% 1/s a api /a é 5xx \
        '/{*a}' path.a json.* transient '${FIVE}' '${' [] {}";
    let word = |words: &'static str| select(words.split_whitespace().collect::<Vec<_>>());
    let block = move |value| {
        let entry = (word(KEYS), value).prop_map(|(key, value)| format!("{key}: {value}"));
        vec(entry, 0..4).prop_map(|entries| entries.join(", "))
    };
    let value = word(VALUES).prop_map(String::from).prop_recursive(3, 24, 3, move |inner| {
        prop_oneof![
            3 => block(inner.clone()).prop_map(|entries| format!("{{ {entries} }}")),
            1 => vec(inner, 0..3).prop_map(|items| format!("[{}]", items.join(", "))),
        ]
    });
    block(value.boxed())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7410),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_selector_survives_being_printed(keys in vec(proptest::option::of(r"[a0*.\[\]\\é]{1,4}"), 1..5)) {
        let steps = keys.into_iter().map(|key| key.map_or(Step::Each, Step::Key)).collect();
        let selector = Selector::Json(steps);
        prop_assert_eq!(selector.to_string().parse(), Ok(selector));
    }

    #[test]
    fn any_text_is_a_selector_or_is_refused(text in r"(json|xml|path|header|Query|form)?[.a*\[\]\\é]{0,6}") {
        if let Ok(selector) = text.parse::<Selector>() {
            prop_assert_eq!(selector.to_string().parse(), Ok(selector));
        }
    }

    #[test]
    fn any_text_is_a_pattern_that_overlaps_itself_or_is_refused(text in r"(GET )?/[/{}*aé.:]{0,10}") {
        prop_assert!(Pattern::parse(&text).map_or(true, |pattern| pattern.overlaps(&pattern)));
    }

    #[test]
    fn the_tree_finds_the_most_specific_pattern(patterns in vec(pattern(), 1..12), calls in vec(call(), 30)) {
        let mut tree = RouteTrie::default();
        let clashes = patterns.iter().zip(0..).filter(|(p, n)| tree.insert(p, *n).is_err()).count();
        prop_assume!(clashes == 0);
        for call in calls {
            let fitting = patterns.iter().zip(0..).filter(|(pattern, _)| fits(pattern, &call));
            let best = fitting.min_by_key(|(pattern, _)| rank(pattern)).map(|(_, index)| index);
            prop_assert_eq!(tree.find(&call.0, PathSegments::of(&call.1)), best, "{:?}", call);
        }
    }

    #[test]
    fn patterns_that_share_a_call_overlap(a in pattern(), b in pattern(), calls in vec(call(), 100)) {
        let share_a_call = calls.iter().any(|call| fits(&a, call) && fits(&b, call));
        prop_assert!(a.overlaps(&b) || !share_a_call);
        prop_assert_eq!(a.overlaps(&b), b.overlaps(&a));
    }

    #[test]
    fn any_policy_loads_or_has_problems_with_lines(keys in keys()) {
        match inspect(&api(&keys)) {
            Ok(mut inspection) => prop_assert!(inspection.resolved().is_ok()),
            Err(problems) => {
                let is_placed = |problem: &Problem| problem.file == "policy" && problem.line == Some(1);
                prop_assert!(problems.list.iter().all(is_placed), "{}", problems);
            }
        }
    }

    #[test]
    fn a_written_time_is_exact_or_contradicts_another(times in vec(proptest::option::of(1..20_000u64), 7)) {
        let block = |names: &[&str], times: &[Option<u64>]| {
            let written = names.iter().zip(times).filter_map(|(n, t)| Some(format!("{n}: {}s", (*t)?)));
            written.collect::<Vec<_>>().join(", ")
        };
        let timeout = block(&["connect", "attempt", "total", "idle", "response"], &times);
        let retry = block(&["base_delay", "max_delay"], &times[5..]);
        let result = inspect(&api(&format!("timeout: {{ {timeout} }}, retry: {{ {retry} }}")));
        let exceeds = |&(a, b): &(usize, usize)| times[a].zip(times[b]).is_some_and(|(a, b)| a > b);
        prop_assert_eq!(result.is_err(), [(0, 1), (1, 2), (0, 2), (3, 4), (5, 6)].iter().any(exceeds));
        if let Ok(inspection) = result {
            let Route { timeout: t, retry: r, .. } = *route_for(&inspection.policy, "GET /");
            let found = [t.connect, t.attempt, t.total, t.idle, t.response, r.base_delay, r.max_delay];
            prop_assert!(times.iter().zip(found).all(|(time, found)| time.is_none_or(|t| secs(t) == found)));
            prop_assert!(t.attempt <= t.total && r.base_delay <= r.max_delay);
        }
    }
}
