//! Which layer has the last word, and how defaults give way.

use super::*;

const PRESET: &str = "
url: https://api.example.com/base/
hosts: ['*.example.com']
timeout: { attempt: 25s, total: 25s }
retry: { base_delay: 1s }
headers: { a: preset, b: preset }
identity: [header.x-key]
rules: [{ name: preset, when: { status: 400 }, class: business }]
routes:
  - name: chat
    match: POST /v1/{account}/chat
    effect: none
    stream: { closing_events: [done] }
    rules: [{ name: preset_route, when: { status: 401 }, class: critical }]
  - name: upload
    match: POST /v1/files
    url: https://files.example.com
    retry: { attempts: 2 }
";

fn over_preset(top: &str, keys: &str) -> Inspection<'static> {
    let yaml = format!("{top}\nupstreams: {{ api: {{ provider: ./preset.yaml, {keys} }} }}");
    let folder = folder(&[("preset.yaml", PRESET), ("policy.yaml", &yaml)]);
    Inspection::new(&folder.path().join("policy.yaml"), false).unwrap()
}

const CHAT: &str = "POST /v1/7/chat";

#[test]
fn the_built_in_defaults() {
    let policy = policy(&api(""));
    assert_eq!(policy.listen.to_string(), "127.0.0.1:7410");
    assert_eq!(policy.admin.listen.to_string(), "127.0.0.1:7411");
    let route = route_for(&policy, "GET /");
    let Timeout { connect, attempt, write, idle, total, response, .. } = route.timeout;
    assert_eq!(write, None);
    assert_eq!([connect, attempt, idle, total, response], [5, 30, 60, 90, 3600].map(secs));
    assert_eq!((route.retry.attempts, route.retry.budget), (3, crate::policy::RetryBudget::Auto));
    assert_eq!(route.breaker.as_ref().unwrap().block.failures, Failures::Auto);
    assert!(route.idempotency.is_none() && route.dedupe.is_none() && route.queue.is_none());
}

#[test]
fn blocks_merge_lists_replace_and_rules_add_up() {
    let rule = |name| format!("rules: {{ name: {name}, when: {{}}, class: permanent }}");
    let top =
        format!("defaults: {{ retry: {{ base_delay: 2s, jitter: 5% }}, {} }}", rule("defaults"));
    let keys = format!(
        "retry: {{ attempts: 4 }}, headers: {{ B: user }}, identity: query.key, {}, \
         routes: {{ name: chat, retry: {{ multiplier: 3 }}, {} }}",
        rule("upstream"),
        rule("route")
    );
    let route = route_for(&over_preset(&top, &keys).policy, CHAT);
    let Retry { attempts, base_delay, multiplier, jitter, .. } = route.retry;
    assert_eq!((attempts, base_delay, multiplier, jitter), (4, secs(1), 3.0, 0.05));
    assert_eq!([&route.headers["a"], &route.headers["b"]], ["preset", "user"]);
    assert_eq!(*route.identity, [Selector::Query("key".into())]);
    let rules: Vec<_> = route.dialect.rules.iter().map(|rule| &*rule.name).collect();
    assert_eq!(rules, ["route", "upstream", "preset_route", "preset", "defaults"]);
}

#[test]
fn a_users_route_and_the_presets_both_apply() {
    let keys = "routes: [{ name: all, match: '/{*rest}', rate_limit: { requests: 1/s } },
        { name: vip, match: /v1/1/chat, errors: envelope }, { name: chat, dead_letter: true }]";
    let policy = over_preset("", keys).policy;
    let (broad, narrow) = (route_for(&policy, CHAT), route_for(&policy, "POST /v1/1/chat"));
    for route in [&broad, &narrow] {
        assert_eq!(route.effect, Some(Effect::None));
        assert!(route.dialect.stream.is_some() && route.dead_letter);
    }
    assert_eq!((&*broad.name, &*narrow.name), ("all", "vip"));
    assert_eq!(broad.path_part("account", "/v1/7/chat"), Some("7"));
    assert_eq!(broad.path_part("rest", "/v1/7/chat"), Some("v1/7/chat"));
    assert_eq!(narrow.errors, ErrorStyle::Envelope);

    let other = route_for(&policy, "POST /v1/other");
    assert_eq!((other.effect, other.dead_letter), (None, false));
    assert_eq!(other.rate_limits, broad.rate_limits, "one limit covers all of the user's route");
}

#[test]
fn a_users_url_replaces_every_address_of_the_preset() {
    let policy = over_preset("", "").policy;
    assert_eq!(route_for(&policy, CHAT).target.base_path, "/base");
    assert_eq!(route_for(&policy, "POST /v1/files").target.authority, "files.example.com");
    assert!(!policy.upstreams[0].hosts_replaced);

    let policy = over_preset("", "url: 'http://mock.test:1'").policy;
    assert!(policy.upstreams[0].hosts_replaced);
    assert!(policy.upstreams[0].routes.iter().all(|route| route.target.authority == "mock.test:1"));
}

#[test]
fn off_disables_and_a_stronger_layer_turns_on_again() {
    let policy =
        policy(&api("retry: off, breaker: off, throttle: off, timeout: off, concurrency: off,
         routes: { name: a, match: /a, retry: { jitter: off }, breaker: { failures: 2 } }"));
    let (off, on) = (route_for(&policy, "GET /"), route_for(&policy, "GET /a"));
    assert_eq!((off.retry.attempts, off.timeout.total), (1, Timeout::NEVER));
    assert!(off.breaker.is_none() && off.concurrency.is_none() && !off.throttle.shared);
    assert_eq!((on.retry.attempts, on.retry.jitter), (3, 0.0));
    assert_eq!(on.breaker.as_ref().unwrap().block.window, secs(60));

    let bare = route_for(&over_preset("", "rules: off, headers: off").policy, CHAT);
    assert!(bare.dialect.rules.is_empty() && bare.headers.is_empty());
}

#[test]
fn a_route_shares_what_it_does_not_write_and_owns_what_it_does() {
    let policy = policy(&api("rate_limit: { requests: 9/s }, fallback: { respond: {} }, routes: [
           { name: plain, match: /plain, effect: none },
           { name: own, match: /own, rate_limit: { requests: 1/s }, breaker: { failures: 2 },
             fallback: { respond: {} } }]"));
    let [default, plain, own] = ["GET /", "GET /plain", "GET /own"].map(|c| route_for(&policy, c));
    assert!(
        Arc::ptr_eq(&default.dialect, &own.dialect) && Arc::ptr_eq(&default.target, &own.target)
    );
    assert_eq!(plain.breaker.as_ref().unwrap().route, None);
    assert_eq!(plain.rate_limits[0].route, None);
    assert_eq!(own.breaker.as_ref().unwrap().route.as_deref(), Some("own"));
    assert_eq!(
        own.rate_limits.iter().map(|l| l.route.as_deref()).collect::<Vec<_>>(),
        [Some("own")]
    );
    assert!(matches!(plain.fallbacks[0], Fallback::Respond { for_writes: false, .. }));
    assert!(matches!(own.fallbacks[0], Fallback::Respond { for_writes: true, .. }));
}

#[test]
fn unwritten_timeouts_follow_the_written_ones() {
    let never = Timeout::NEVER.as_secs();
    for (keys, expected) in [
        ("timeout: { total: 5s }", [5, 5, 3600]),
        ("timeout: { attempt: 10s }", [10, 90, 3600]),
        ("timeout: { attempt: 2m }", [120, 360, 3600]),
        ("timeout: { attempt: 2m, total: 2m }", [120, 120, 3600]),
        ("timeout: { attempt: 2h }", [7200, 21600, 21600]),
        ("timeout: { attempt: off }", [never, never, 3600]),
        ("timeout: { attempt: off, total: 1m }", [60, 60, 3600]),
        ("timeout: { connect: 2m }", [120, 120, 3600]),
        ("timeout: { idle: 2h }", [30, 90, 7200]),
        ("timeout: { attempt: 30s }, retry: { attempts: 5 }", [30, 152, 3600]),
        ("retry: { base_delay: 1m, jitter: off }", [30, 192, 3600]),
        ("retry: { base_delay: 1m }, timeout: { total: 40s }", [30, 40, 3600]),
        ("throttle: { max_wait: 100s }", [30, 160, 3600]),
    ] {
        let Timeout { attempt, total, response, .. } = route(keys).timeout;
        assert_eq!([attempt, total, response], expected.map(secs), "{keys}");
    }
    let total = |keys| route_for(&over_preset("", keys).policy, CHAT).timeout.total;
    assert_eq!(total("timeout: { attempt: 40s }"), secs(40));
    assert_eq!(total("timeout: { attempt: 5s }"), secs(25));
    assert_eq!(total("retry: { attempts: 4 }"), secs(25));
}

#[test]
fn a_written_attempt_or_total_limits_writes_too() {
    for (keys, expected) in [
        ("provider: twilio", None),
        ("retry: { attempts: 9 }, timeout: { connect: 1s }", None),
        ("timeout: { attempt: 2s }", Some(secs(2))),
        ("timeout: { total: 2m }", Some(secs(120))),
        ("provider: twilio, timeout: { total: 5s }", Some(secs(5))),
        ("timeout: { attempt: 2s, write: 1m }", Some(secs(60))),
        ("timeout: { attempt: 2s, write: auto }", None),
        ("timeout: { attempt: off }", Some(Timeout::NEVER)),
        ("timeout: off", Some(Timeout::NEVER)),
    ] {
        assert_eq!(route(keys).timeout.write, expected, "{keys}");
    }
    assert_eq!(route_for(&over_preset("", "").policy, CHAT).timeout.write, Some(secs(25)));
}

#[test]
fn other_defaults_give_way_too() {
    assert_eq!(route("retry: { base_delay: 1m }").retry.max_delay, secs(60));
    assert_eq!(route("retry: { max_delay: 0 }").retry.base_delay, secs(0));
    let rate = |keys| route(keys).breaker.as_ref().unwrap().block.failure_rate;
    let breakers =
        ["breaker: { failures: 50 }", "breaker: { failures: off }", "breaker: { min_calls: 9 }"];
    assert_eq!(breakers.map(rate), [None, Some(0.5), Some(0.5)]);
    let queue = |keys| route(keys).queue.clone().unwrap();
    assert!(queue("queue: { expires_after: 24h }").rounds >= 24 * 12);
    assert!(queue("queue: { rounds: 100 }").expires_after >= secs(93 * 300));
    assert_eq!(policy("limits: { replay: 1GiB }").limits.buffer, 1 << 30);
    assert_eq!(policy("limits: { buffer: 1MiB }").limits.replay, 1 << 20);
    assert!(policy("shutdown: { drain: 1m }").shutdown.grace > secs(60));
    assert_eq!(policy("shutdown: { grace: 1s }").shutdown.drain, secs(1));
}

#[test]
fn written_values_that_contradict_are_an_error() {
    let yaml =
        format!("defaults:\n  timeout: {{ total: 10s }}\n{}", api("timeout: { attempt: 20s }"));
    let expected =
        "policy:3: upstreams.api.timeout.attempt: `20s` is more than the `total` at policy:2";
    assert!(problems(&yaml).starts_with(expected));
    assert!(problems(&api("retry: { base_delay: 2s, max_delay: 1s }")).contains("`max_delay`"));
    assert!(problems(&api("timeout: { connect: 2s, total: 1s }")).contains("`total`"));
}

#[test]
fn a_preset_that_shadows_defaults_is_noted() {
    let top = "defaults: { retry: { base_delay: 2s, jitter: 5% }, timeout: { total: 1m } }";
    let notes = over_preset(top, "").notes();
    assert!(notes[0].contains("in timeout.total, retry.base_delay;"), "{notes:?}");
    assert!(over_preset(top, "retry: { base_delay: 3s }, timeout: off").notes().is_empty());
}

#[test]
fn limits_that_are_not_written_follow_the_memory() {
    let limits = |keys: &str| {
        let limits = policy(&format!("limits: {{ {keys} }}")).limits;
        (limits.buffer >> 20, limits.replay >> 20, limits.connections)
    };
    assert_eq!(limits("memory: 128MiB"), (32, 16, 16_384));
    assert_eq!(limits("memory: 128MiB, buffer: 64MiB, connections: 50000"), (64, 32, 50_000));
    assert_eq!(limits("memory: 128MiB, replay: 40MiB"), (40, 40, 16_384));
    assert_eq!(limits("memory: 8GiB"), (256, 32, 20_000));
    assert_eq!(limits("memory: off"), (256, 32, 20_000));
}
