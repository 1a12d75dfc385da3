//! Where a call goes, and where it cannot go.

use crate::support::*;

#[tokio::test]
async fn the_prefix_picks_the_upstream_and_the_rest_passes_untouched() {
    let (users, orders) = (Upstream::always(ok("users")), Upstream::always(ok("orders")));
    let policy = Policy::new().upstream("users", &users, "").upstream("orders", &orders, "");
    let seawall = policy.start().await;

    let targets = ["/a%20b/c%2Fd;v=1?x=%2e%2e&x=2&y", "//double//slash/", "/a..b/.c?up=../.."];
    for target in targets {
        assert_eq!(seawall.get(&format!("/users{target}")).await.text(), "users");
    }
    assert_eq!(users.targets(), targets);
    assert_eq!(users.last().header("host"), Some(&*users.address.to_string()));

    for target in ["/orders", "/orders/", "/orders?page=2"] {
        assert_eq!(seawall.get(target).await.text(), "orders");
    }
    assert_eq!(orders.targets(), ["/", "/", "/?page=2"]);
}

#[tokio::test]
async fn a_name_that_the_policy_lacks_reaches_nobody() {
    let (upstream, outsider) = (Upstream::always(ok("")), Upstream::always(ok("")));
    let seawall = Seawall::before(&upstream, "").await;
    for target in ["/", "/apiary/x", "/ap/x", &format!("/{}/x", outsider.address)] {
        seawall.get(target).await.assert_error(404, "unknown_upstream");
    }
    assert_eq!((upstream.connections(), outsider.connections()), (0, 0));
}

#[tokio::test]
async fn it_is_no_forward_proxy() {
    let (upstream, outsider) = (Upstream::always(ok("")), Upstream::always(ok("")));
    let seawall = Seawall::before(&upstream, "").await;
    let host = outsider.address.to_string();

    assert!(seawall.call("CONNECT", &host).await.status >= 400);
    assert!(seawall.get(&format!("http://{host}/x")).await.status >= 400);
    seawall.get(&format!("http://{host}/api/x")).await;
    seawall.get(&format!("/api@{host}/x")).await;
    seawall.get(&format!("/api//{host}/x")).await;
    seawall.get("/api/x").host(&host).await;
    assert_eq!(outsider.connections(), 0);
}

#[tokio::test]
async fn no_path_climbs_out_of_the_base_path() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, &format!("url: {}/base", upstream.url())).await;
    let climbs = [
        "..",
        "../secret",
        "a/../../secret",
        "%2e%2e/secret",
        "%2E./secret",
        ".%2e/secret",
        "..%2fsecret",
        "..%5csecret",
        "..\\secret",
        "..;/secret",
        "..?x=1",
    ];
    for climb in climbs {
        assert_eq!(seawall.get(&format!("/api/{climb}")).await.status, 400, "{climb}");
    }
    seawall.get("/api/inside?x=1").await;
    assert_eq!(upstream.targets(), ["/base/inside?x=1"]);
}

#[tokio::test]
async fn an_upstream_with_its_own_port_needs_no_prefix() {
    let (api, other) = (Upstream::always(ok("api")), Upstream::always(ok("other")));
    let policy = Policy::api(&api, "listen: 127.0.0.1:0").upstream("other", &other, "");
    let seawall = policy.start().await;

    for target in ["/email", "/other/x", "/api/x"] {
        assert_eq!(Call::new(seawall.ports["api"], "GET", target).await.text(), "api");
    }
    assert_eq!(seawall.get("/api/prefixed").await.text(), "api");
    assert_eq!(api.targets(), ["/email", "/other/x", "/api/x", "/prefixed"]);
}

#[tokio::test]
async fn a_route_may_have_its_own_url() {
    let (api, files) = (Upstream::always(ok("api")), Upstream::always(ok("files")));
    let routes = format!("routes: [{{ name: upload, match: POST /files, url: {} }}]", files.url());
    let seawall = Seawall::before(&api, &routes).await;
    assert_eq!(seawall.post("/api/files").await.text(), "files");
    assert_eq!(seawall.get("/api/files").await.text(), "api");
}

/// A provider with many hosts, all of which the tunnel leads to one mock.
async fn many_hosts(script: fn(&Seen) -> Reply) -> (Seawall, Upstream, Tunnel) {
    let authority = Authority::new();
    let upstream = Upstream::with(script).tls(authority.issue("*.acme.test").server());
    let tunnel = Tunnel::to(&upstream).await;
    let settings = format!(
        "
        url: https://api.acme.test
        hosts: ['*.acme.test']
        tls: {{ ca_file: ca.pem }}
        proxy: {{ url: 'http://{}' }}
        retry: off
        breaker: {{ failures: 2, open_for: 1h }}",
        tunnel.address
    );
    let seawall = Policy::api(&upstream, &settings).file("ca.pem", &authority.pem).start().await;
    (seawall, upstream, tunnel)
}

#[tokio::test]
async fn a_listed_host_is_reached_by_its_name_and_no_other_is() {
    let (seawall, upstream, tunnel) = many_hosts(|_| ok("")).await;
    assert_eq!(seawall.get("/verify.acme.test/v2/checks?page=2").await.status, 200);
    assert_eq!(upstream.last().target, "/v2/checks?page=2");
    assert_eq!(upstream.last().header("host"), Some("verify.acme.test"));

    let lookalikes = [
        "notacme.test",
        "verify.acme.test.other.test",
        "other.test%23.acme.test",
        "other.test@verify.acme.test",
        "other.test:1.acme.test",
        "verify.acme.test:8443",
        ".acme.test",
    ];
    for host in lookalikes {
        assert_eq!(seawall.get(&format!("/{host}/x")).await.status, 404, "{host}");
    }
    assert_eq!(tunnel.destinations(), ["verify.acme.test:443"]);
}

#[tokio::test]
async fn each_host_has_its_own_breaker() {
    let only_verify_is_down = |seen: &Seen| match seen.header("host") {
        Some("verify.acme.test") => status(503),
        _ => ok(""),
    };
    let (seawall, _upstream, _tunnel) = many_hosts(only_verify_is_down).await;
    for _ in 0..2 {
        seawall.get("/verify.acme.test/x").await;
    }
    seawall.get("/verify.acme.test/x").await.assert_error(503, "circuit_open");
    seawall.get("/VERIFY.acme.test/x").await.assert_error(503, "circuit_open");
    assert_eq!(seawall.get("/api/x").await.status, 200);
    assert_eq!(seawall.get("/lookups.acme.test/x").await.status, 200);
}

#[tokio::test]
async fn a_url_replaces_every_address_of_a_preset() {
    let upstream = Upstream::always(ok(""));
    // Were a public host ever asked for, this tunnel would keep the call on this machine.
    let tunnel = Tunnel::to(&upstream).await;
    let proxy = format!(
        "defaults: {{ proxy: {{ url: 'http://{}', no_proxy: 127.0.0.1 }} }}",
        tunnel.address
    );
    let policy = Policy::api(&upstream, TWILIO).upstream("stripe", &upstream, STRIPE).set(&proxy);
    let seawall = policy.start().await;

    seawall.get("/verify.twilio.com/v2/Services").await;
    seawall.post("/stripe/v1/files").await;
    seawall.post("/stripe/oauth/token").await;
    assert_eq!(upstream.targets(), ["/v2/Services", "/v1/files", "/oauth/token"]);
    assert!(tunnel.heads().is_empty());
}

#[tokio::test]
async fn a_redirect_is_passed_on_and_leads_back_through_seawall() {
    let redirect = |seen: &Seen| status(307).header("location", seen.header("x-to").unwrap());
    let (upstream, outsider) = (Upstream::with(redirect), Upstream::always(ok("")));
    let base = format!("{}/base", upstream.url());
    let seawall =
        Seawall::before(&upstream, &format!("{{ url: {base}, listen: '127.0.0.1:0' }}")).await;
    let location = async |address, target, to: &str| {
        let answer = Call::new(address, "GET", target).header("x-to", to).await;
        assert_eq!(answer.status, 307);
        let location = answer.header("location").unwrap();
        location.strip_prefix(&format!("http://{address}")).unwrap_or(location).to_owned()
    };

    for inside in [&format!("{base}/next?a=1"), "/base/next?a=1"] {
        assert_eq!(location(seawall.address, "/api/x", inside).await, "/api/next?a=1");
        assert_eq!(location(seawall.ports["api"], "/x", inside).await, "/next?a=1");
    }
    for untouched in [&format!("{}/next", outsider.url()), &format!("{base}ment/next"), "next"] {
        assert_eq!(location(seawall.address, "/api/x", untouched).await, untouched);
    }
    assert_eq!((upstream.count(), outsider.connections()), (7, 0));
}

#[tokio::test]
async fn a_path_too_long_to_join_to_the_base_path_is_not_sent_without_it() {
    let upstream = Upstream::always(ok(""));
    let url = format!("url: {}/{}", upstream.url(), "base".repeat(100));
    let seawall = Seawall::before(&upstream, &url).await;
    let answer = seawall.get(&format!("/api/secret?{}", "x".repeat(65_300))).await;
    answer.assert_error(431, "head_too_large");
    assert_eq!(upstream.connections(), 0);
}

#[tokio::test]
async fn the_prefix_alone_names_the_url_itself() {
    let upstream = Upstream::always(ok(""));
    let settings = format!("{{ url: {}/hook, queue: {{}} }}", upstream.url());
    let seawall = Seawall::before(&upstream, &settings).await;
    for target in ["/api", "/api?x=1", "/api/"] {
        seawall.post(target).await;
    }
    crate::queue::enqueue(seawall.post("/api")).await;
    upstream.has_seen(4).await;
    assert_eq!(upstream.targets(), ["/hook", "/hook?x=1", "/hook/", "/hook"]);
}

#[tokio::test]
async fn no_method_opens_a_tunnel_or_echoes_the_policys_headers() {
    let upstream = Upstream::always(ok(""));
    let seawall = Seawall::before(&upstream, "headers: { x-api-key: secret }").await;
    for method in ["CONNECT", "TRACE"] {
        seawall.call(method, "/api/x").await.assert_error(400, "bad_request");
    }
    assert_eq!(upstream.connections(), 0);
}
