//! Pools, and what their members take from them.

use super::*;

fn with_members(pool: &str) -> String {
    format!(
        "upstreams: {{ api: {{ {pool} }}, a: {{ provider: openai }}, b: {{ url: 'http://b.test' }} }}"
    )
}

#[test]
fn a_pool_needs_no_url_and_speaks_as_its_first_member() {
    let policy = policy(&with_members("pool: [a, { upstream: b, weight: 3, path: '/x/{path}' }]"));
    let chat = route_for(&policy, "POST /v1/chat/completions");
    let weights = chat.pool.iter().flat_map(|pool| &pool.members).map(|member| member.weight);
    assert_eq!((&*chat.name, Vec::from_iter(weights)), ("chat", vec![1, 3]));
}

#[test]
fn a_pool_that_cannot_work_is_refused() {
    for (pool, problem) in [
        ("pool: [a, c]", "no upstream has this name"),
        ("pool: [a, api]", "has a pool itself"),
        ("pool: [a, a]", "listed twice"),
        ("pool: [{ weight: 2 }]", "`upstream`"),
        ("pool: [{ upstream: a, weight: 0 }]", "from 1 to"),
        ("pool: []", "add a `url`"),
        ("pool: [a], routes: [{ name: chat, pool: off }]", "need a `url`"),
    ] {
        let problems = problems(&with_members(pool));
        assert!(problems.contains(problem), "{pool}: {problems}");
    }
}
