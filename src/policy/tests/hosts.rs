//! Upstreams that list the same host, or are in different files.

use super::*;

#[test]
fn a_shared_host_goes_to_the_strongest_claim_in_either_order() {
    for (winner, loser) in [
        ("twilio: { provider: twilio, listen: '127.0.0.1:1' }", "a: { provider: twilio }"),
        (
            "b: { provider: twilio, url: 'http://b.test' }",
            "a: { provider: twilio, listen: '127.0.0.1:1' }",
        ),
        ("b: { provider: twilio }", "a: { provider: twilio, url: 'http://a.test' }"),
        ("b: { provider: twilio }", "twilio: { provider: twilio, hosts: off }"),
    ] {
        for upstreams in [[winner, loser], [loser, winner]] {
            let policy = policy(&format!("upstreams: {{ {} }}", upstreams.join(", ")));
            let holder = policy.by_host.find("api.twilio.com").unwrap();
            assert!(winner.starts_with(&*holder.name), "{upstreams:?}");
        }
    }
}

#[test]
fn taking_one_name_from_under_a_wildcard_displaces_its_holder() {
    let with = |first: &str| {
        let second = "b: { url: 'http://b.test', hosts: '*.y.x.test' }";
        policy(&format!("upstreams: {{ a: {{ url: 'http://a.test', hosts: {first} }}, {second} }}"))
    };
    let old = with("off").by_host;
    for (hosts, displaces) in [("one.y.x.test", true), ("'*.x.test'", true), ("y.x.test", false)] {
        assert_eq!(with(hosts).by_host.displacer("b", &old).is_some(), displaces, "{hosts}");
    }
}

#[test]
fn what_one_file_does_to_another_is_noted() {
    let notes = |first: &str| {
        let folder =
            folder(&[("a.yaml", first), ("b.yaml", "upstreams: { b: { provider: twilio } }")]);
        Inspection::new(folder.path(), false).unwrap().notes().join("\n")
    };
    assert!(
        notes("upstreams: { a: { provider: twilio } }").starts_with("b: calls to /HOST/ go to `a`")
    );
    assert_eq!(notes("upstreams: { a: { provider: twilio, hosts: off } }"), "");
    let defaults = "defaults: { headers: { team: a } }\n";
    assert!(notes(&(defaults.to_owned() + &api(""))).starts_with("`defaults` also applies"));
    assert_eq!(notes(defaults), "");
}
