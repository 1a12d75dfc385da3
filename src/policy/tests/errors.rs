//! What is refused, and what the message says.

use super::*;

/// Each policy has exactly one problem, whose message holds the text beside it.
fn assert_refused(cases: impl IntoIterator<Item = (String, &'static str)>) {
    let wrong = cases.into_iter().filter_map(|(yaml, expected)| {
        let found = inspect(&yaml).err().map(|problems| problems.to_string()).unwrap_or_default();
        (!found.contains(expected) || found.contains('\n')).then(|| format!("{yaml}\n  => {found}"))
    });
    let wrong: Vec<_> = wrong.collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn assert_keys_refused(cases: &[(&str, &'static str)]) {
    assert_refused(cases.iter().map(|(keys, expected)| (api(keys), *expected)));
}

#[test]
fn all_problems_come_at_once_with_line_key_and_advice() {
    let yaml = "\
upstreams:
  users:
    url: http://users.test
    retry:
      atempts: 3
      jitter: 25
    fallback: { upstream: spar }
    rules:
      - { name: a, when: { status: 42 }, class: permanent }
      - { name: b, when: { status: 400 }, class: permanant }
  spare:
    provider: opnai
";
    assert_eq!(
        problems(yaml),
        "\
policy:5: upstreams.users.retry.atempts: unknown key; did you mean `attempts`?
policy:6: upstreams.users.retry.jitter: `25` could be a percentage or a factor; write it with %, as in 25%
policy:7: upstreams.users.fallback: no upstream has this name; did you mean `spare`?
policy:9: upstreams.users.rules[0].when.status: expected a status such as 429, 5xx or 400-404, found `42`
policy:10: upstreams.users.rules[1].class: `permanant` is unknown; did you mean `permanent`?
policy:12: upstreams.spare.provider: `opnai` is neither a preset nor a .yaml file; did you mean `openai`?"
    );
}

#[test]
fn bad_and_ambiguous_values() {
    assert_keys_refused(&[
        ("timeout: { total: 30 }", "needs a unit"),
        ("timeout: { total: 5M }", "minutes or months"),
        ("timeout: { total: 0s }", "too short"),
        ("timeout: { total: 400d }", "365 days"),
        ("timeout: { total: -1s }", "expected a duration"),
        ("timeout: 10s", "expected a block with keys such as connect, attempt"),
        ("retry: { attempts: 0 }", "from 1 to 1000"),
        ("retry: { attempts: 2.5 }", "whole number"),
        ("retry: { multiplier: .nan }", "from 1 to 100"),
        ("retry: { budget: 1 }", "percentage or a factor"),
        ("retry: { jitter: 101% }", "0% to 100%"),
        ("retry: { attempts: 2, Attempts: 3 }", "also written at policy:1"),
        ("concurrency: { max: 1.000 }", "whole number"),
        ("rate_limit: { requests: 100 }", "such as 100/s"),
        ("rate_limit: { requests: 0.5/s }", "1/2s"),
        ("rate_limit: { requests: 5/M }", "needs a period"),
        ("rate_limit: { requests: 1/s, tokens: 9/s }", "only one of"),
        ("rate_limit: { burst: 5 }", "add one of the keys requests and tokens"),
        ("rate_limit: { requests: 1/day, burst: 1000000 }", "a year's worth"),
        ("queue: ", "on or off"),
        ("page: maybe", "true or false"),
        ("hosts: ['*']", "expected a host"),
        ("attempts: 3", "it belongs under `retry`"),
        ("match: /a", "it belongs in an item of `routes`"),
    ]);
}

#[test]
fn rules_selectors_and_headers_that_make_no_sense() {
    assert_keys_refused(&[
        ("rules: { name: a, when: { status: 400 } }", "add the key `class`"),
        ("rules: { name: a, class: permanent }", "add the key `when`"),
        ("rules: { name: a, when: { code: [] }, class: permanent }", "give a value"),
        ("rules: { name: a, when: { status: }, class: permanent }", "give a value"),
        ("rules: { name: a, when: { form.a: 1 }, class: permanent }", "a part of the answer"),
        ("rules: { name: a, when: { staus: 1 }, class: permanent }", "did you mean `status`"),
        ("rules: { name: a, when: {}, class: permanent, retry: true }", "never retried"),
        ("rules: { name: a, when: {}, class: permanent, remember: {} }", "add the key `for`"),
        ("breaker: { per: [jsn.model] }", "did you mean `json`"),
        ("breaker: { per: [xml.a] }", "answers only"),
        ("breaker: { per: 'json.a, json.b' }", "as a list"),
        ("breaker: { per: [path.team] }", "no `match` here has"),
        ("code_from: [query.code]", "a part of the answer"),
        ("identity: [credential]", "says what `credential` is"),
        ("headers: { Connection: close }", "cannot be set"),
        ("headers: { seawall-class: a }", "cannot be set"),
        ("headers: { a: 1, A: 2 }", "also written"),
        ("headers: { a: \"b\\nc: d\" }", "one line"),
        ("inject: { example: outage }", "no example `outage`"),
        ("inject: { rate: 5% }", "add the key `example`"),
        ("fallback: { stale: 1m, path: /a }", "only with `upstream`"),
        ("fallback: { upstream: api }", "leads back to `api`"),
        ("proxy: { no_proxy: [a] }", "add the key `url`"),
    ]);
}

#[test]
fn bad_routes() {
    let cases = [
        ("{ name: a }", "add the key `match`"),
        ("{ match: /a }", "add the key `name`"),
        ("{ name: default, match: /a }", "choose another name"),
        ("{ name: a, match: [] }", "add a pattern"),
        ("{ name: a, match: PSOT /a }", "did you mean `POST`"),
        ("{ name: a, match: /a/* }", "{*rest}"),
        ("{ name: a, match: '/a/:id' }", "in place of :name"),
        ("{ name: a, match: v1/a }", "begins with /"),
        ("{ name: a, match: '/a?b=1' }", "no query"),
        ("{ name: a, match: '/{*rest}/b' }", "last segment"),
        ("{ name: a, match: '/{x}/{x}' }", "twice"),
        ("{ name: a, match: /a }, { name: a, match: /b }", "name is taken"),
        ("{ name: a, match: 'GET /{x}' }, { name: b, match: 'GET|PUT /{y}' }", "also written"),
        (
            "{ name: a, match: '/a/{team}' }, { name: b, match: /b, dedupe: { by: path.team } }",
            "routes[1].dedupe.by: this names a {part}",
        ),
    ];
    assert_refused(cases.map(|(routes, expected)| (api(&format!("routes: [{routes}]")), expected)));
}

#[test]
fn bad_upstreams_and_addresses() {
    let url = |url: &str| format!("upstreams: {{ a: {{ url: '{url}' }} }}");
    assert_refused([
        (url("api.test"), "begin the URL with https:// or http://"),
        (url("http://a.test/?key=1"), "before its ?"),
        (url("http://me:pw@a.test"), "user and password"),
        (url("http://a.test:99999"), "port"),
        (url("http://localhost:7410/a"), "seawall's own port"),
        (url("http://127.1:7411"), "seawall's own port"),
        (api("listen: 0.0.0.0:7411"), "api.listen: this port is taken"),
        ("listen: 7411".into(), "policy:1: listen: this port is taken"),
        ("upstreams: { a.b: { url: 'http://a' } }".into(), "an upstream's name"),
        ("upstreams: { _a: { url: 'http://a' } }".into(), "an upstream's name"),
        ("upstreams: { a: { ulr: 'http://a' } }".into(), "did you mean `url`"),
        ("upstreams: { stripe: }".into(), "add `provider: stripe`"),
        ("upstreams: { a: { provider: azure-openai } }".into(), "add `url`"),
        ("upstreams: { a: { provider: ./none.yaml } }".into(), "cannot read `./none.yaml`"),
        ("upstreams: [a]".into(), "found a list"),
        ("retry: { attempts: 1 }".into(), "belongs under `defaults`"),
        ("store: { path: a, redis: 'redis://b' }".into(), "remove one"),
        ("store: { prefix: a }".into(), "add `redis`"),
        ("store: { redis: 'redis://b', prefix: '{a}' }".into(), "expected a name"),
        ("store: { redis: 'redis://b', tls: { ca_file: off } }".into(), "begins with rediss://"),
        ("limits: { head: 64 }".into(), "expected a size from 1.0 KiB"),
        ("defaults: { breaker: { per: path.x } }".into(), "no `match` here has"),
    ]);
}

#[test]
fn bad_yaml() {
    let laughs = (1..12).map(|n| format!("x-{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)));
    assert_refused([
        ("upstreams:\n\ta: 1".into(), "policy:2: bad YAML"),
        ("admin: { token: ${SECRET} }".into(), "put quotes around"),
        ("listen: 1\n---\nlisten: 2".into(), "one document"),
        ("```yaml\nlisten: 1\n```".into(), "remove the ``` lines"),
        ("log:\n  level:\u{a0}info".into(), "no-break space"),
        ("admin:\n  token:\u{a0}a\n  listen: 1".into(), "no-break space"),
        ("listen: !env A".into(), "without a tag"),
        (format!("x-0: &a0 ha\n{}", laughs.collect::<String>()), "bad YAML"),
        (format!("x-0: {}", "[".repeat(500)), "bad YAML"),
        (format!("x-0: {}", "[".repeat(1 << 20)), "brackets are open"),
    ]);
}

#[test]
fn a_failover_cycle_is_refused_and_a_chain_is_not() {
    let chain = |last: &str| {
        format!(
            "defaults: {{ url: 'http://a.test', fallback: {{ upstream: c }} }}\n\
             upstreams: {{ a: {{ fallback: {{ upstream: b }} }}, b: , c: {{ fallback: {last} }} }}"
        )
    };
    assert_eq!(policy(&chain("off")).upstreams.len(), 3);
    assert!(problems(&chain("{ upstream: a }")).contains("leads back to `a`"));
}

#[test]
fn no_message_holds_a_secret() {
    for yaml in [
        api("timeout: { total: '${SECRET}' }"),
        api("effect: '${SECRET}'"),
        api("breaker: { per: 'path.${SECRET}' }"),
        api("fallback: { upstream: '${SECRET}' }"),
        api("tls: { ca_file: '${SECRET}' }"),
        api("inject: { example: '${SECRET}' }"),
        api("headers: { a: \"hunter2\\0\" }"),
        api("proxy: { url: 'socks://me:hunter2@p' }"),
        api("retry: hunter2"),
        "upstreams: { a: { provider: '${SECRET}' } }".into(),
        "upstreams: { a: { url: 'https://me:hunter2@a.test' } }".into(),
        "store: { redis: ':hunter2@redis' }".into(),
        "admin: { token:hunter2 }".into(),
    ] {
        let message = problems(&yaml);
        assert!(!message.contains("hunter2"), "{message}");
    }
}

#[test]
fn text_from_the_file_cannot_drive_a_terminal() {
    assert!(problems("\"a\\e[2J\": 1").contains("a\\u{1b}[2J"));
}

#[test]
fn the_list_of_problems_is_capped() {
    let yaml: String = (0..80).map(|n| format!("key{n}: 1\n")).collect();
    let problems = inspect(&yaml).err().unwrap();
    assert_eq!((problems.list.len(), problems.unlisted), (50, 30));
}

#[test]
fn a_repeat_across_files_names_both() {
    let text = "listen: 1\nupstreams: { a: { url: 'http://a.test' } }";
    let folder = folder(&[("one.yaml", text), ("two.yml", text)]);
    let problems = load(Some(folder.path())).unwrap_err().list;
    assert_eq!(problems.iter().map(|p| &*p.key).collect::<Vec<_>>(), ["listen", "upstreams.a"]);
    for (problem, line) in problems.iter().zip(1..) {
        assert!(problem.file.ends_with("two.yml"), "{problem}");
        assert!(problem.message.contains(&format!("one.yaml:{line}")), "{problem}");
    }
}

#[test]
fn a_policy_on_disk_needs_an_upstream() {
    let folder = folder(&[("policy.yaml", "")]);
    assert!(load(Some(folder.path())).unwrap_err().to_string().contains("no upstreams"));
}

#[test]
fn certificates_are_checked_at_load() {
    let [ours, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["a".into()]).unwrap());
    let folder = folder(&[
        ("cert.pem", &ours.cert.pem()),
        ("key.pem", &ours.signing_key.serialize_pem()),
        ("other.pem", &other.signing_key.serialize_pem()),
    ]);
    let with = |tls: &str| {
        fs::write(folder.path().join("p.yaml"), api(&format!("tls: {{ {tls} }}"))).unwrap();
        load(Some(folder.path()))
    };
    let policy = with("ca_file: cert.pem, cert_file: ./cert.pem, key_file: key.pem").unwrap();
    assert_eq!(route_for(&policy, "GET /").target.tls.ca, Some(ours.cert.pem()));
    for (tls, expected) in [
        ("ca_file: none.pem", "cannot read the file"),
        ("ca_file: key.pem", "no sound certificate"),
        ("cert_file: cert.pem", "add the key `key_file`"),
        ("cert_file: cert.pem, key_file: cert.pem", "no unencrypted private key"),
        ("cert_file: cert.pem, key_file: other.pem", "is not the key"),
    ] {
        let problems = with(tls).unwrap_err().to_string();
        assert!(problems.contains(expected) && !problems.contains('\n'), "{tls}: {problems}");
    }
}
