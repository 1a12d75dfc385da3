//! A preset that extends another.

use super::*;

const BASE: &str = "
url: https://base.example
hosts: [base.example]
retry: { attempts: 4, base_delay: 1s }
rules: { name: base, when: { status: 400 }, class: business }
routes:
  - { name: chat, match: POST /chat, effect: none, rate_limit: { requests: 1/s } }
  - { name: upload, match: POST /files, url: 'https://files.base.example' }
examples:
  - { name: kept, response: { status: 500 }, expect: { class: transient } }
  - { name: replaced, response: { status: 400 }, expect: { class: business } }
";

fn extending(own: &str) -> Result<Inspection<'static>, String> {
    let policy = "upstreams: { api: { provider: ./own.yaml } }";
    let folder = folder(&[("base.yaml", BASE), ("own.yaml", own), ("policy.yaml", policy)]);
    Inspection::new(&folder.path().join("policy.yaml"), false).map_err(|found| found.to_string())
}

#[test]
fn keys_merge_patterns_add_up_and_its_own_rules_come_first() {
    let own = "
extends: ./base.yaml
url: https://own.example
retry: { attempts: 2 }
rules: { name: own, when: { status: 400 }, class: critical }
routes: [{ name: chat, match: POST /v2/chat, retry: { attempts: 5 } }, { name: new, match: /new }]
examples: { name: replaced, response: { status: 400 }, expect: { class: critical } }
";
    let mut inspection = extending(own).unwrap();
    let policy = &inspection.policy;
    for call in ["POST /chat", "POST /v2/chat"] {
        let chat = route_for(policy, call);
        assert_eq!((chat.effect, chat.retry.attempts), (Some(Effect::None), 5));
        assert_eq!(chat.rate_limits[0].route.as_deref(), Some("chat"));
    }
    let new = route_for(policy, "GET /new");
    assert_eq!((&*new.name, new.retry.attempts, new.retry.base_delay), ("new", 2, secs(1)));
    assert_eq!(Vec::from_iter(new.dialect.rules.iter().map(|it| &*it.name)), ["own", "base"]);
    let examples = policy.upstreams[0].examples.iter().map(|it| (&*it.name, it.expect.class));
    assert!(examples.eq([("kept", Class::Transient), ("replaced", Class::Critical)]));
    let shown = inspection.resolved().unwrap();
    assert!(shown.contains("POST /v2/chat") && shown.contains("POST /chat"), "{shown}");
}

#[test]
fn no_address_is_inherited() {
    let policy = extending("{ extends: ./base.yaml, url: 'https://own.example' }").unwrap().policy;
    assert_eq!(route_for(&policy, "POST /files").target.authority, "own.example");
    assert!(policy.upstreams[0].hosts.is_empty());
    let found = extending("extends: openai").err().unwrap();
    assert!(found.contains("this preset has no address of its own"), "{found}");
}

#[test]
fn each_mistake_is_one_problem() {
    for (own, advice) in [
        ("extends: ./own.yaml", "a cycle"),
        ("extends: ./absent.yaml", "cannot read"),
        ("{ extends: opnai, routes: { name: chat } }", "did you mean `openai`?"),
        ("{ provider: openai, url: 'http://a.test' }", "with `extends`"),
    ] {
        let found = extending(own).err().unwrap();
        assert!(found.contains(advice) && !found.contains('\n'), "{found}");
    }
    assert!(problems(&api("extends: openai")).contains("with `provider`"));
}
