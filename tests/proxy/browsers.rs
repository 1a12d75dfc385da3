//! A web page in the developer's browser cannot use either port.

use crate::support::*;

fn on_every_port(seawall: &Seawall) -> [Call; 3] {
    let own_port = Call::new(seawall.ports["api"], "GET", "/x");
    [seawall.get("/api/x"), own_port, seawall.admin_call("GET", "/metrics")]
}

const OWN_PORT: &str = "listen: 127.0.0.1:0";

#[tokio::test]
async fn a_page_from_elsewhere_is_refused() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, OWN_PORT).await;
    for call in on_every_port(&seawall) {
        for origin in ["https://page.test", "null", "http://localhost:3000"] {
            assert_eq!(call.clone().header("origin", origin).await.status, 403, "{origin}");
        }
        // An image or a form sends a GET with no Origin.
        assert_eq!(call.header("sec-fetch-site", "cross-site").await.status, 403);
    }
    seawall
        .post("/api/x")
        .header("origin", "https://page.test")
        .await
        .assert_error(403, "forbidden");
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_name_that_was_rebound_to_loopback_is_refused() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, OWN_PORT).await;
    for call in on_every_port(&seawall) {
        for host in ["page.test", "page.test:80", "localhost.page.test", "127.0.0.1.page.test"] {
            assert_eq!(call.clone().host(host).await.status, 403, "{host}");
        }
        for host in ["localhost", "LOCALHOST:80", "127.0.0.1:80", "[::1]:80"] {
            assert_eq!(call.clone().host(host).await.status, 200, "{host}");
        }
    }
    let rebound = seawall.get("/api/x").host("page.test");
    assert_eq!(Http2::connect(seawall.address).await.send(rebound).await.unwrap().status, 403);
}

#[tokio::test]
async fn nodes_fetch_is_not_taken_for_a_browser() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "").await;
    assert_eq!(seawall.post("/api/x").header("sec-fetch-mode", "cors").await.status, 200);
}

#[tokio::test]
async fn the_policy_can_let_a_local_front_end_in() {
    let upstream = Upstream::always(ok(""));
    let allow = "allow: { origins: ['http://localhost:3000'], hosts: [seawall.test] }";
    let seawall = Policy::api(&upstream, "").set(allow).start().await;
    let from = |origin| {
        seawall.get("/api/x").header("origin", origin).header("sec-fetch-site", "cross-site")
    };
    let welcome = from("http://localhost:3000").await;
    assert_eq!(welcome.status, 200);
    assert_eq!(welcome.header("access-control-allow-origin"), Some("http://localhost:3000"));
    assert_eq!(from("http://localhost:3001").await.status, 403);
    assert_eq!(seawall.get("/api/x").host("Seawall.test:8080").await.status, 200);
}
