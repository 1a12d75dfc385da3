//! `mode`, from the top of the file down to a route.

use super::*;

#[test]
fn the_narrowest_mode_wins_and_reaches_a_presets_routes() {
    let policy = inspect(
        "{ mode: observe, upstreams: {
            texts: { provider: twilio },
            cards: { provider: stripe, mode: enforce },
            calls: { provider: twilio, routes: [{ name: messages, mode: enforce }] } } }",
    );
    let modes = policy.unwrap().policy.upstreams.iter().map(|it| it.mode()).collect::<Vec<_>>();
    assert_eq!(modes, [UpstreamMode::Observe, UpstreamMode::Enforce, UpstreamMode::Mixed]);
}

#[test]
fn enforcing_reaches_members_and_spares() {
    let policy = inspect(
        "{ mode: observe, defaults: { url: 'http://127.0.0.1:1' }, upstreams: {
            api: { mode: enforce, fallback: { upstream: spares } },
            spares: { pool: [east, west] },
            east: { page: true }, west: { page: true }, apart: { page: true } } }",
    );
    let modes = policy.unwrap().policy.upstreams.iter().map(|it| it.mode()).collect::<Vec<_>>();
    use UpstreamMode::{Enforce, Mixed, Observe};
    assert_eq!(modes, [Enforce, Mixed, Mixed, Mixed, Observe]);
}

#[test]
fn a_preset_cannot_set_it() {
    for preset in ["mode: enforce", "routes: [{ name: a, match: /a, mode: enforce }]"] {
        let folder = tempfile::tempdir().unwrap();
        let policy =
            "{ mode: observe, upstreams: { a: { url: 'http://a.test', provider: ./p.yaml } } }";
        fs::write(folder.path().join("p.yaml"), preset).unwrap();
        fs::write(folder.path().join("policy.yaml"), policy).unwrap();
        let problems = load(Some(&folder.path().join("policy.yaml"))).unwrap_err().to_string();
        assert!(problems.contains("mode: this key belongs on an upstream"), "{problems}");
    }
}
