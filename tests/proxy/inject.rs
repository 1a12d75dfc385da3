//! Rehearsing a fault with one of the policy's examples.

use crate::support::*;

fn injecting(rate: &str, retry: &str) -> String {
    format!(
        "
        retry: {retry}
        breaker: off
        inject: {{ example: outage, rate: {rate} }}
        examples:
          - name: outage
            response: {{ status: 503, headers: {{ x-drill: 'yes' }}, body: rehearsal }}
            expect: {{ class: transient }}"
    )
}

#[tokio::test]
async fn an_injected_fault_is_handled_like_a_real_one_and_marked() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, &injecting("100%", "{ base_delay: 1ms }")).await;
    let answer = seawall.get("/api/x").await;
    assert_eq!(
        (answer.status, answer.text(), answer.header("x-drill")),
        (503, "rehearsal", Some("yes"))
    );
    assert_eq!(
        (answer.class(), answer.source(), answer.attempts()),
        ("transient", Some("injected"), 3)
    );
    assert_eq!(upstream.connections(), 0);
}

#[tokio::test]
async fn the_rate_says_how_many_calls_meet_the_fault() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, &injecting("25%", "off")).await;
    let mut injected = 0;
    for _ in 0..400 {
        injected += usize::from(seawall.get("/api/x").await.source() == Some("injected"));
    }
    // Six standard deviations each way.
    assert!((48..=152).contains(&injected), "{injected}");
    assert_eq!(upstream.count(), 400 - injected);
}

#[tokio::test]
async fn an_injected_refusal_is_not_remembered_as_the_providers() {
    let upstream = Upstream::always(ok(""));
    let settings = "
        rules: [{ name: bad, when: { status: 422 }, class: permanent, remember: { for: 1h } }]
        examples: [{ name: bad, response: { status: 422 }, expect: { class: permanent } }]
        inject: { example: bad, rate: 100% }";
    let seawall = Seawall::before(&upstream, settings).await;
    for _ in 0..2 {
        assert_eq!(seawall.post("/api/x").await.source(), Some("injected"));
    }
}
