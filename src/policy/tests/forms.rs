//! The many ways to write and save the same thing, and variables.

use super::*;

fn resolved(policy: &Policy) -> String {
    format!("{:?}", policy.upstreams[0].routes)
}

#[test]
fn other_spellings_mean_the_same() {
    for (clean, typed) in [
        ("timeout: { total: 10s }", "Timeout: { TOTAL: 10 S }"),
        ("timeout: { total: 90s }", "timeout: { total: 1.5 minutes }"),
        ("retry: { base_delay: 1s }", "retry: { baseDelay: 1000ms }"),
        ("retry: { jitter: 10% }", "retry: { jitter: 0.1 }"),
        ("retry: { jitter: 10%, attempts: 4 }", "retry: { jitter: 10 %, attempts: '4' }"),
        ("retry: off", "retry: False"),
        ("", "retry: , rules: , routes: [], headers: {}, tls: {}"),
        ("queue: {}", "queue: on"),
        ("effect: none, http2: true", "effect: NONE, http2: yes"),
        ("concurrency: { max: 1000000 }", "concurrency: { max: 1e+06 }"),
        ("rate_limit: [{ requests: 6000/min }]", "rate-limit: { requests: '6,000 / minute' }"),
        ("rate_limit: { requests: 5/s }", "rate_limit: { requests: 5 per second }"),
        ("identity: [header.x-key, json.a.0.b]", "identity: [Header.X-Key, 'JSON.a[0].b']"),
        (
            "routes: [{ name: a, match: [GET|PUT /a] }]",
            "routes: { name: a, match: 'get, put /a/' }",
        ),
        (
            "rules: { name: a, when: { status: 500-599, header.a: '1' }, class: transient }",
            "rules: { name: a, when: { Status: 5XX, header: { A: 1 } }, class: Transient }",
        ),
        (
            "retry: { attempts: 5 }, breaker: off",
            "retry: { attempts: '${FIVE}' }, breaker: '${OFF}'",
        ),
        ("timeout: { total: 7s }", "timeout: { total: '${UNSET:-7}s', idle: '${UNSET:-}' }"),
        ("", "proxy: { url: '${UNSET:-}' }"),
    ] {
        assert_eq!(resolved(&policy(&api(clean))), resolved(&policy(&api(typed))), "{typed}");
    }
}

#[test]
fn numbers_that_are_text_stay_as_typed() {
    let route = route("headers: { a: 1.10, b: +15551234, c: 0x1F, d: 007, e: False, f: 1e3 }");
    let values: Vec<_> = route.headers.values().map(|value| value.to_str().unwrap()).collect();
    assert_eq!(values, ["1.10", "+15551234", "0x1F", "007", "False", "1e3"]);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let text = "# café\nupstreams:\n  a:\n    url: http://a.test\n    retry:\n      attempts: 7\n";
    let marked = format!("\u{feff}{text}");
    let folder = folder(&[]);
    let file = folder.path().join("policy.YAML");
    for bytes in [
        marked.clone().into_bytes(),
        text.replace('\n', "\r\n").into(),
        format!("---\n{text}---\n").into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ] {
        fs::write(&file, bytes).unwrap();
        assert_eq!(resolved(&load(Some(folder.path())).unwrap()), resolved(&policy(text)));
    }
    fs::write(&file, b"upstreams:\n  caf\xe9: {}").unwrap();
    assert!(load(Some(&file)).unwrap_err().to_string().contains("line 2 is not UTF-8"));
}

#[test]
fn anchors_and_merges_work_and_keep_their_lines() {
    let yaml = "\
x-slow: &slow
  url: http://a.test
  retry: { attempts: 9 }
  timeout: { total: 2m }
upstreams:
  a:
    timeout: { total: 3m }
    <<: *slow
";
    let route = route_for(&policy(yaml), "GET /");
    assert_eq!((route.retry.attempts, route.timeout.total), (9, secs(180)));
    assert!(problems(&yaml.replace('9', "x")).starts_with("policy:3: upstreams.a.retry.attempts"));
}

#[test]
fn a_folder_is_its_visible_yaml_files() {
    let folder = folder(&[
        ("b.yaml", "upstreams: { b: { url: 'http://b.test' } }"),
        ("a.yml", "upstreams: { a: { url: 'http://a.test' } }\nstore: { path: ./state }"),
        ("empty.yaml", "# nothing yet\ndefaults:\n"),
        ("shared.yaml", "defaults: { retry: { attempts: 2 } }"),
        (".#a.yaml", "an editor's lock"),
        ("a.yaml.bak", "a backup"),
    ]);
    let policy = load(Some(folder.path())).unwrap();
    assert_eq!(policy.upstreams.iter().map(|u| &*u.name).collect::<Vec<_>>(), ["a", "b"]);
    assert_eq!(policy.upstream("b").unwrap().routes[0].retry.attempts, 2);
    assert_eq!(
        policy.store.backend,
        StoreLocation::Sqlite { path: Some(folder.path().join("state")) }
    );

    let mut before = FileCache::default();
    load_from(Some(folder.path()), &mut before).unwrap();
    fs::write(folder.path().join("a.yaml.bak"), "changed").unwrap();
    assert!(before.reread() == before);
    fs::write(folder.path().join("empty.yaml"), "# changed").unwrap();
    assert!(before.reread() != before);
}

#[test]
fn a_variable_is_trimmed_and_is_only_ever_text() {
    let route = route("headers: { a: 'Bearer ${SECRET}!', b: '${STRUCTURE}', c: '$${FIVE} $5' }");
    assert_eq!(route.headers["a"], "Bearer hunter2!");
    assert_eq!(route.headers["b"], "a }, url: ${SECRET} # b");
    assert_eq!(route.headers["c"], "${FIVE} $5");
}

#[test]
fn an_unset_or_empty_variable_is_an_error_that_names_the_way_out() {
    for name in ["UNSET", "EMPTY"] {
        let message =
            problems(&format!("upstreams:\n  a:\n    provider: stripe\n    url: ${{{name}}}"));
        assert!(message.starts_with(&format!("policy:4: upstreams.a.url: {name} is unset")));
        assert!(message.contains("--without-secrets") && !message.contains('\n'), "{message}");
    }
    assert!(problems("listen: ${A").contains("write a variable as"));
}

#[test]
fn without_secrets_all_else_is_still_checked() {
    let check = |yaml: &str| Inspection::of(PolicySource::Text(yaml), &variable, true);
    let yaml = "upstreams: { a: { url: '${URL}', rate_limit: { requests: '${RATE}' }, \
                tls: { cert_file: none.pem, key_file: '${KEY}' } } }";
    let notes = check(yaml).unwrap().notes();
    assert_eq!(notes, ["the values that need KEY, RATE, URL, none.pem were left out"]);
    let problems = check("upstreams: { a: { headers: { a: '${KEY}' } } }").err().unwrap();
    assert!(problems.to_string().contains("add a `url`"));
}

#[test]
fn the_printed_policy_has_every_layer_and_no_secret() {
    let yaml = "
admin: { token: hunter2 }
store: { redis: 'redis://:hunter2@redis/0?pass=hunter2' }
sentry: { dsn: 'https://hunter2@sentry.test/1' }
upstreams:
  spare: { url: 'http://${SECRET}.test' }
  api:
    provider: twilio
    timeout: { attempt: 40s }
    headers: { x-key: hunter2 }
    proxy: { url: 'http://me:hunter2@proxy:3128' }
    fallback: { upstream: spare, path: '/a?key=hunter2', Headers: { x-key: hunter2 } }
    routes: [{ name: a, match: /a, headers: { x-other: '${SECRET}' }, retry: { attempts: 1 } }]
";
    let printed = inspect(yaml).unwrap().resolved().unwrap();
    assert!(!printed.contains("hunter2"), "{printed}");
    let printed: serde_yaml::Value = serde_yaml::from_str(&printed).unwrap();
    let api = &printed["upstreams"]["api"];
    assert_eq!(printed["upstreams"]["spare"]["url"], "http://${SECRET}.test");
    assert_eq!(api["proxy"]["url"], "http://***@proxy:3128");
    assert_eq!(api["url"], "https://api.twilio.com");
    assert_eq!(api["timeout"]["total"], "40s");
    assert_eq!(api["retry"]["attempts"], 3);
    let route = api["routes"].as_sequence().unwrap().iter().find(|route| route["name"] == "a");
    assert_eq!(route.unwrap()["retry"]["attempts"], 1);
}
