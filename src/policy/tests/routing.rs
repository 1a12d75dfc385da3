//! Which route and which host a call gets.

use super::*;

#[test]
fn the_most_specific_route_wins_in_any_order() {
    let mut routes = [
        ("rest", "/v1/{*rest}"),
        ("any", "/v1/{id}"),
        ("get", "GET /v1/{id}"),
        ("json", "/v1/{id}.json"),
        ("verb", "POST /v1/chat.{verb}.json"),
        ("me", "GET /v1/me"),
        ("deep", "/v1/{id}/keys"),
        ("root", "/"),
    ]
    .map(|(name, pattern)| format!("{{ name: {name}, match: '{pattern}' }}"));
    for _ in 0..2 {
        routes.reverse();
        let policy = policy(&api(&format!("routes: [{}]", routes.join(","))));
        for (call, expected) in [
            ("GET /v1/me", "me"),
            ("GET /v1/me/", "me"),
            ("PUT /v1/me", "any"),
            ("GET /v1/7", "get"),
            ("GET /v1/7.json", "json"),
            ("GET /v1/.json", "get"),
            ("POST /v1/chat.post.json", "verb"),
            ("GET /v1/me/keys", "deep"),
            ("GET /v1//keys", "rest"),
            ("GET /v1/me/other", "rest"),
            ("GET /v1", "rest"),
            ("GET /", "root"),
            ("GET ", "root"),
            ("GET /v10", "default"),
        ] {
            assert_eq!(&*route_for(&policy, call).name, expected, "{call}");
        }
    }
}

#[test]
fn a_part_comes_from_the_pattern_that_fits() {
    let policy = policy(&api("routes: { name: a, match: ['/a/{id}.json', '/b/x/{id}/{*more}'] }"));
    let route = route_for(&policy, "GET /a/7.json");
    assert_eq!(route.path_part("id", "/a/7.json"), Some("7"));
    assert_eq!(route.path_part("id", "/b/x/8/c/d"), Some("8"));
    assert_eq!(route.path_part("more", "/b/x/8/c/d"), Some("c/d"));
    assert_eq!(route.path_part("more", "/a/7.json"), None);
}

#[test]
fn only_listed_hosts_are_allowed() {
    let policy = policy(&api("hosts: ['*.Example.com', files.other.com]"));
    let allows = |host: &str| policy.upstreams[0].allows_host(host);
    for host in ["a.example.com", "A.b.EXAMPLE.com", "files.other.com"] {
        assert!(allows(host), "{host}");
    }
    let others = "example.com .example.com aexample.com a.example.com.evil.test a.example.com:1 \
                  evil.test#.example.com evil.test\\.example.com a@b.example.com é.example.com \
                  a.files.other.com";
    for host in others.split(' ') {
        assert!(!allows(host), "{host}");
    }
}
