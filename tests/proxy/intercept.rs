//! The forward proxy. Every name here is under `.invalid`, and every address is a mock's.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, sync::Arc};

use http_body_util::{BodyExt, Empty};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::support::*;

const HOST: &str = "api.sms.invalid";
const INTERCEPT: &str = "{ intercept: [api.sms.invalid], retry: { base_delay: 1ms } }";

fn ca_file(seawall: &Seawall, name: &str) -> PathBuf {
    seawall.folder().join("state/seawall/ca").join(name)
}

fn roots(seawall: &Seawall) -> String {
    fs::read_to_string(ca_file(seawall, "ca.pem")).unwrap()
}

async fn connect(seawall: &Seawall, authority: &str) -> TcpStream {
    let mut socket = TcpStream::connect(seawall.address).await.unwrap();
    socket.write_all(format!("CONNECT {authority} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(soon("the tunnel", socket.read_u8()).await.unwrap().into());
    }
    assert_eq!(head.split(' ').nth(1), Some("200"), "{head}");
    socket
}

async fn handshake(
    seawall: &Seawall,
    host: &str,
    roots: &str,
    protocol: &str,
) -> std::io::Result<TlsStream<TcpStream>> {
    let mut config = client_trusting(roots);
    config.alpn_protocols = vec![protocol.into()];
    let socket = connect(seawall, &format!("{host}:443")).await;
    let name = host.to_owned().try_into().unwrap();
    soon("TLS", TlsConnector::from(Arc::new(config)).connect(name, socket)).await
}

async fn secure(seawall: &Seawall, host: &str, roots: &str) -> Wire {
    Wire::new(Box::new(handshake(seawall, host, roots, "http/1.1").await.unwrap()))
}

async fn fetch(seawall: &Seawall, host: &str, path: &str, roots: &str) -> Answer {
    seawall.get(path).host(host).on(&mut secure(seawall, host, roots).await).await.unwrap()
}

/// A provider that is known by `HOST` and `*.sms.invalid`, and is reached through an egress proxy.
async fn by_name(upstream: Upstream, settings: &str) -> (Upstream, Tunnel, Authority, Policy) {
    let authority = Authority::new();
    let upstream = upstream.tls(authority.issue("*.sms.invalid").server());
    let egress = Tunnel::to(&upstream).await;
    let policy = Policy::api(&upstream, &format!("{{ intercept: true, {settings} }}"))
        .set(&format!("defaults: {{ proxy: {{ url: 'http://{}' }} }}", egress.address))
        .set("defaults: { tls: { ca_file: provider.pem } }")
        .file("provider.pem", &authority.pem);
    (upstream, egress, authority, policy)
}

#[tokio::test]
async fn each_form_of_request_is_served_under_the_policy() {
    let mut fails = false;
    let upstream = Upstream::with(move |_| {
        fails = !fails;
        if fails { status(503) } else { status(302).header("location", "/next") }
    });
    let seawall = Seawall::before(&upstream, INTERCEPT).await;
    let mut in_the_clear = Wire::new(Box::new(connect(&seawall, "API.sms.invalid:80").await));
    let answers = [
        fetch(&seawall, HOST, "/x?y=1", &roots(&seawall)).await,
        seawall.get("/x?y=1").host(HOST).on(&mut in_the_clear).await.unwrap(),
        seawall.get(&format!("https://{HOST}/x?y=1")).host(HOST).await,
        seawall.get(&format!("http://{HOST}/x?y=1")).header("proxy-authorization", "x").await,
    ];
    for answer in answers {
        assert_eq!((answer.attempts(), answer.header("location")), (2, Some("/next")));
    }
    assert_eq!(upstream.targets(), ["/x?y=1"; 8]);
    assert_eq!(upstream.last().header("proxy-authorization"), None);
}

#[tokio::test]
async fn a_client_that_speaks_only_http2_is_served() {
    let upstream = Upstream::always(ok("hello"));
    let seawall = Seawall::before(&upstream, INTERCEPT).await;
    let tls = TokioIo::new(handshake(&seawall, HOST, &roots(&seawall), "h2").await.unwrap());
    let (mut client, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), tls).await.unwrap();
    tokio::spawn(connection);
    let request = http::Request::get(format!("https://{HOST}/x")).body(Empty::<&[u8]>::new());
    let answer = soon("an answer", client.send_request(request.unwrap())).await.unwrap();
    assert_eq!(answer.collect().await.unwrap().to_bytes(), "hello");
}

#[tokio::test]
async fn a_tunnel_costs_one_handshake_under_a_cached_certificate_and_none_upstream() {
    let upstream = Upstream::always(ok(""));
    let seawall = Policy::api(&upstream, INTERCEPT).set("workers: 1").start().await;
    let mut certificates = Vec::new();
    for _ in 0..5 {
        let tls = handshake(&seawall, HOST, &roots(&seawall), "http/1.1").await.unwrap();
        certificates.push(tls.get_ref().1.peer_certificates().unwrap()[0].to_vec());
        let mut wire = Wire::new(Box::new(tls));
        for _ in 0..3 {
            seawall.get("/x").on(&mut wire).await.unwrap();
        }
    }
    certificates.dedup();
    assert_eq!((certificates.len(), upstream.count(), upstream.connections()), (1, 15, 1));
}

#[tokio::test]
async fn large_bodies_streams_and_websockets_cross_it() {
    let switching = "HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";
    let stream = chunked(200).then(chunk("first")).then(hold());
    let upstream = Upstream::in_turn([ok(noise(8 * MIB)), raw(switching).then(echo()), stream]);
    let seawall = Seawall::before(&upstream, INTERCEPT).await;
    let mut wire = secure(&seawall, HOST, &roots(&seawall)).await;
    let answer = seawall.post("/x").body(noise(9 * MIB)).on(&mut wire).await.unwrap();
    assert!(answer.body == noise(8 * MIB) && upstream.last().body == noise(9 * MIB));

    let upgrade = seawall.get("/x").header("connection", "upgrade").header("upgrade", "websocket");
    assert_eq!(upgrade.on(&mut wire).await.unwrap().status, 101);
    wire.write("ping").await.unwrap();
    assert_eq!(soon("the echo", wire.exactly(4)).await.unwrap(), "ping");

    let mut wire = secure(&seawall, HOST, &roots(&seawall)).await;
    seawall.get("/x").write(&mut wire).await.unwrap();
    let mut open = Open { head: wire.answer_head("GET").await.unwrap(), wire };
    open.expect("first").await;
    let held = upstream.held().await;
    open.wire.half_close().await;
    held.abandoned().await;
}

#[tokio::test]
async fn a_call_goes_to_the_host_of_its_tunnel_whatever_its_host_header_says() {
    let settings = "url: 'https://api.sms.invalid', hosts: ['*.sms.invalid']";
    let (upstream, egress, _, policy) = by_name(Upstream::always(ok("")), settings).await;
    // A second upstream that lists the same hosts takes nothing from the first.
    let seawall = policy.upstream("second", &upstream, &format!("{{ {settings} }}")).start().await;
    for host in [HOST, "verify.sms.invalid"] {
        let mut wire = secure(&seawall, host, &roots(&seawall)).await;
        let call = seawall.get("/other.sms.invalid/x").host("other.sms.invalid");
        assert_eq!(call.on(&mut wire).await.unwrap().class(), "success");
        assert_eq!(upstream.last().header("host"), Some(host));
    }
    assert_eq!(egress.destinations(), ["api.sms.invalid:443", "verify.sms.invalid:443"]);
    assert_eq!(upstream.targets(), ["/other.sms.invalid/x"; 2]);
}

#[tokio::test]
async fn a_path_outside_the_url_arrives_without_the_policys_credential() {
    let settings = "url: 'https://api.sms.invalid/v1', headers: { x-api-key: secret }";
    let (upstream, _, _, policy) = by_name(Upstream::always(ok("")), settings).await;
    let seawall = policy.start().await;
    for (path, key) in [("/v1/x", Some("secret")), ("/v1", Some("secret")), ("/v10/x", None)] {
        assert_eq!(fetch(&seawall, HOST, path, &roots(&seawall)).await.status, 200);
        assert_eq!((&*upstream.last().target, upstream.last().header("x-api-key")), (path, key));
    }
    fetch(&seawall, HOST, "/v1/../x", &roots(&seawall)).await.assert_error(400, "bad_request");
}

#[tokio::test]
async fn another_host_or_port_is_tunnelled_with_its_own_certificate() {
    let settings = "url: 'https://api.sms.invalid'";
    let (upstream, egress, authority, policy) =
        by_name(Upstream::always(status(503)), settings).await;
    let seawall = policy.start().await;
    let answer = fetch(&seawall, "other.sms.invalid", "/x", &authority.pem).await;
    assert_eq!((answer.status, answer.header("seawall-class"), upstream.count()), (503, None, 1));
    connect(&seawall, "api.sms.invalid:5061").await;
    assert_eq!(egress.destinations(), ["other.sms.invalid:443", "api.sms.invalid:5061"]);
}

#[tokio::test]
async fn plain_http_to_another_host_is_sent_once_as_it_came() {
    let (upstream, other) =
        (Upstream::always(ok("")), Upstream::always(status(503).body(noise(MIB))));
    let seawall = Policy::api(&upstream, INTERCEPT).set("workers: 1").start().await;
    let call = seawall.call("PUT", &format!("{}/api/../x?y", other.url())).host("other.invalid");
    let call = call.header("seawall-timeout", "1s").header("proxy-connection", "keep-alive");
    for call in [call.clone().body(noise(MIB)), call.body(noise(MIB)).chunked()] {
        let answer = call.await;
        assert!(answer.status == 503 && answer.body == noise(MIB));
        assert_eq!(answer.header("seawall-class"), None);
        let seen = other.last();
        assert!(seen.target == "/api/../x?y" && seen.body == noise(MIB));
        assert_eq!((seen.header("seawall-timeout"), seen.headers.len()), (Some("1s"), 3));
    }
    assert_eq!((other.count(), upstream.count()), (2, 0));

    // So a base URL works even if NO_PROXY does not cover it.
    assert_eq!(seawall.get(&format!("http://{}/api/x", seawall.address)).await.class(), "success");
}

#[tokio::test]
async fn a_tunnel_to_another_host_survives_a_half_close_and_an_upgrade_passes() {
    let switching = "HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: tcp\r\n\r\n";
    let (upstream, other) =
        (Upstream::always(ok("")), Upstream::always(raw(switching).then(echo())));
    let seawall = Seawall::before(&upstream, INTERCEPT).await;
    let tunnel = Wire::new(Box::new(connect(&seawall, &other.address.to_string()).await));
    let direct = Wire::connect(seawall.address).await;
    for (mut wire, target) in [(tunnel, "/x".into()), (direct, other.url() + "/x")] {
        let call = seawall.get(&target).header("connection", "upgrade").header("upgrade", "tcp");
        assert_eq!(call.on(&mut wire).await.unwrap().header("upgrade"), Some("tcp"));
        wire.write("ping").await.unwrap();
        wire.half_close().await;
        assert_eq!(soon("the echo", wire.exactly(4)).await.unwrap(), "ping");
    }
}

#[tokio::test]
async fn a_host_that_is_down_a_bad_port_and_the_admin_port_get_an_error() {
    let (upstream, down) = (Upstream::always(ok("")), Upstream::down());
    let seawall = Seawall::before(&upstream, INTERCEPT).await;
    assert!((400..500).contains(&seawall.call("CONNECT", "api.sms.invalid:99999").await.status));
    for address in [down.address, seawall.admin] {
        seawall
            .call("CONNECT", &address.to_string())
            .await
            .assert_error(502, "upstream_unreachable");
        seawall
            .get(&format!("http://{address}/metrics"))
            .await
            .assert_error(502, "upstream_unreachable");
    }
}

#[tokio::test]
async fn the_roots_that_an_app_has_loaded_outlive_a_restart_with_more_names_and_a_store() {
    let upstream = Upstream::always(ok(""));
    let mut seawall = Seawall::before(&upstream, INTERCEPT).await;
    let loaded = roots(&seawall);
    let keys = fs::metadata(ca_file(&seawall, "keys.json")).unwrap();
    assert_eq!(keys.permissions().mode() & 0o777, 0o600);
    let bundle = fs::read_to_string(ca_file(&seawall, "bundle.pem")).unwrap();
    assert!(bundle.starts_with(&loaded) && !bundle.contains("PRIVATE KEY"));

    let edited = Policy::api(&upstream, "intercept: ['*.sms.invalid', mail.invalid]");
    seawall.write_policy(&edited.set("store: { path: ./elsewhere }").yaml());
    seawall.restart().await;
    assert_eq!(fetch(&seawall, HOST, "/x", &loaded).await.class(), "success");
    assert_eq!(fetch(&seawall, "mail.invalid", "/x", &roots(&seawall)).await.class(), "success");

    handshake(&seawall, "mail.invalid", &loaded, "http/1.1").await.unwrap_err();
    let is_warning = |line: &Value| line["message"].as_str().unwrap().contains("seawall's CA");
    assert_eq!(seawall.logged(is_warning).await["upstream"], "api");
}

#[tokio::test]
async fn a_reload_can_end_interception_but_starts_none_that_a_running_app_would_refuse() {
    let settings = "url: 'https://api.sms.invalid'";
    let (upstream, _, authority, policy) = by_name(Upstream::always(ok("")), settings).await;
    let seawall = policy.start().await;
    seawall.reload(&policy.upstream("api", &upstream, "intercept: [new.sms.invalid]")).await;
    seawall.logged(|line| line["keys"] == "upstreams.*.intercept").await;
    for host in [HOST, "new.sms.invalid"] {
        let answer = fetch(&seawall, host, "/x", &authority.pem).await;
        assert_eq!((answer.status, answer.header("seawall-class")), (200, None));
    }
}

#[tokio::test]
async fn a_tunnel_that_stays_silent_is_closed() {
    let upstream = Upstream::always(ok(""));
    let seawall =
        Policy::api(&upstream, INTERCEPT).set("limits: { slow_caller: 1s }").start().await;
    let mut wire = Wire::new(Box::new(connect(&seawall, "api.sms.invalid:443").await));
    soon("the tunnel to close", wire.closed()).await;
}
