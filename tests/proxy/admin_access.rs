//! Who gets into the admin port, and what it does with callers that are slow, large or many.

use crate::support::*;

const TOKEN: &str = "admin: { token: open-sesame }";
const WIDE: &str = "admin: { listen: '0.0.0.0:0' }";
const OPEN: [&str; 3] = ["/metrics", "/healthz", "/readyz"];
const LOOKING: [&str; 4] = ["/", "/api/status", "/api/failures", "/api/upstreams/api/history"];

async fn start(settings: &[&str]) -> Seawall {
    let policy = Policy::api(&Upstream::down(), "");
    settings.iter().fold(policy, |policy, settings| policy.set(settings)).start().await
}

fn looking(seawall: &Seawall) -> [Call; 4] {
    LOOKING.map(|path| seawall.admin_call("GET", path))
}

fn acting(seawall: &Seawall) -> [Call; 4] {
    let post = |path, body| seawall.admin_call("POST", path).json(body);
    [
        post("/api/upstreams/api/breaker", json!({ "switch": "open" })),
        post("/api/upstreams/api/forget", json!({})),
        post("/api/dlq/delete", json!({ "filter": {} })),
        seawall.admin_call("GET", "/api/dlq"),
    ]
}

async fn statuses<const N: usize>(calls: [Call; N], dress: impl Fn(Call) -> Call) -> Vec<u16> {
    together(calls.map(dress)).await.iter().map(|answer| answer.status).collect()
}

#[tokio::test]
async fn a_token_is_needed_for_all_but_metrics_and_health_on_any_address() {
    for settings in [&[TOKEN][..], &[TOKEN, WIDE]] {
        let mut seawall = start(settings).await;
        let open = OPEN.map(|path| seawall.admin_call("GET", path));
        assert_eq!(statuses(open, |call| call).await, [200; 3]);
        for calls in [looking, acting] {
            assert_eq!(statuses(calls(&seawall), |call| call).await, [401; 4]);
            for wrong in ["", "open-sesam", "open-sesame-", "OPEN-SESAME"] {
                assert_eq!(statuses(calls(&seawall), |call| call.bearer(wrong)).await, [401; 4]);
            }
            assert_eq!(seawall.breaker().await, "closed");
            assert_eq!(
                statuses(calls(&seawall), |call| call.bearer("open-sesame")).await,
                [200; 4]
            );
        }
        seawall.stop().await;
        let log = seawall.log_text();
        assert!(log.contains("wrong admin token") && !log.to_lowercase().contains("sesam"));
    }
}

#[tokio::test]
async fn a_new_token_takes_over_at_a_reload() {
    let policy = Policy::api(&Upstream::down(), "").set(TOKEN);
    let seawall = policy.start().await;
    // As it comes from a file.
    seawall.reload(&policy.set(r#"admin: { token: "second\n" }"#)).await;
    assert_eq!(statuses(looking(&seawall), |call| call.bearer("open-sesame")).await, [401; 4]);
    assert_eq!(statuses(looking(&seawall), |call| call.bearer("second")).await, [200; 4]);
}

#[tokio::test]
async fn beyond_loopback_and_with_no_token_a_local_caller_may_only_look() {
    let seawall = start(&[WIDE]).await;
    assert_eq!(statuses(looking(&seawall), |call| call).await, [200; 4]);
    assert_eq!(statuses(acting(&seawall), |call| call).await, [403; 4]);

    let by_service_name = |call: Call| call.host("seawall.shop.svc:7411");
    let relayed = |call: Call| call.header("x-forwarded-for", "10.0.0.7");
    assert_eq!(statuses(looking(&seawall), by_service_name).await, [403; 4]);
    assert_eq!(statuses(looking(&seawall), relayed).await, [403; 4]);
}

#[tokio::test]
async fn beyond_loopback_any_name_serves_a_scraper_and_not_a_browser() {
    let seawall = start(&[WIDE]).await;
    let open = || OPEN.map(|path| seawall.admin_call("GET", path).host("seawall.eu.example.com"));
    assert_eq!(statuses(open(), |call| call.header("user-agent", "Prometheus/3")).await, [200; 3]);
    assert_eq!(statuses(open(), |call| call.header("user-agent", "Mozilla/5.0")).await, [403; 3]);
}

#[tokio::test]
async fn another_site_can_link_to_the_page_and_no_more() {
    let seawall = start(&[]).await;
    let linked = |call: Call| call.header("sec-fetch-site", "cross-site");
    let scripted = |call: Call| call.header("origin", "https://example.com");
    assert_eq!(statuses(looking(&seawall), linked).await, [200, 403, 403, 403]);
    assert_eq!(statuses(acting(&seawall), scripted).await, [403; 4]);
    assert_eq!(statuses(looking(&seawall), |call| call.host("example.com")).await, [403; 4]);
    assert_eq!(seawall.breaker().await, "closed");

    let page = seawall.admin_call("GET", "/").await;
    assert!(page.header("content-security-policy").unwrap().contains("frame-ancestors 'none'"));
}

#[tokio::test]
async fn a_bad_request_gets_an_error_that_names_the_cause() {
    let seawall = start(&[]).await;
    let switch = |name: &str| seawall.admin_call("POST", &format!("/api/upstreams/{name}/breaker"));
    for (call, status, words) in [
        (switch("apo").json(json!({ "switch": "open" })), 404, "did you mean `api`"),
        (switch("api").json(json!({ "switch": "ajar" })), 400, "ajar"),
        (switch("api").body(r#"{"switch":"open"}"#), 400, "Content-Type"),
        (switch("api").body(noise(256 * KIB + 1)), 413, "256 KiB"),
        (seawall.admin_call("GET", "/api/upstreams/api/breaker"), 405, "method"),
        (seawall.admin_call("GET", "/api/failures?limit=0"), 400, "limit"),
        (seawall.admin_call("GET", "/api/failures?upsteam=api"), 400, "upsteam"),
        (seawall.admin_call("GET", "/api/nothing"), 404, "nothing"),
    ] {
        let answer = call.await;
        let message = answer.json()["error"]["message"].to_string();
        assert!(answer.status == status && message.contains(words), "{}: {message}", answer.status);
    }
    assert_eq!(seawall.breaker().await, "closed");
}

#[tokio::test]
async fn a_caller_that_stalls_is_dropped() {
    let seawall = start(&["limits: { slow_caller: 1s }"]).await;
    let (mut in_head, mut in_body) =
        (Wire::connect(seawall.admin).await, Wire::connect(seawall.admin).await);
    in_head.write("GET /healthz HTTP/1.1\r\n").await.unwrap();
    in_body
        .write("POST /api/dlq/delete HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{")
        .await
        .unwrap();
    assert_eq!(soon("a refusal", in_body.answer("POST")).await.unwrap().status, 408);
    in_head.closed().await;
}

#[tokio::test]
async fn idle_connections_cannot_keep_a_health_probe_out() {
    let seawall = start(&["limits: { slow_caller: 10m }"]).await;
    let mut idle = Vec::new();
    for _ in 0..260 {
        idle.push(Wire::connect(seawall.admin).await);
    }
    assert_eq!(seawall.admin_call("GET", "/healthz").await.status, 200);
    idle[0].closed().await;
}
