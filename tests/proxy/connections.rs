//! The way to the upstream: pooling, TLS, HTTP/2 and an egress proxy.

use tokio::net::TcpListener;

use crate::support::*;

const PRIVATE_CA: &str = "{ tls: { ca_file: ca.pem }, retry: { base_delay: 1ms } }";

#[tokio::test]
async fn tls_connections_are_reused() {
    let authority = Authority::new();
    let upstream = Upstream::always(ok("secure")).tls(authority.issue("127.0.0.1").server());
    let seawall = Policy::api(&upstream, PRIVATE_CA).file("ca.pem", &authority.pem).start().await;
    let mut wire = Wire::connect(seawall.address).await;
    for _ in 0..20 {
        assert_eq!(seawall.get("/api/x").on(&mut wire).await.unwrap().text(), "secure");
    }
    assert_eq!(upstream.connections(), 1);
}

#[tokio::test]
async fn nothing_is_sent_to_a_peer_with_a_bad_certificate() {
    let (trusted, stranger) = (Authority::new(), Authority::new());
    let bad = [
        stranger.issue("127.0.0.1"),
        trusted.issue("other.test"),
        trusted.issue_until("127.0.0.1", 2001),
    ];
    for identity in bad {
        let upstream = Upstream::always(ok("")).tls(identity.server());
        let seawall = Policy::api(&upstream, PRIVATE_CA).file("ca.pem", &trusted.pem).start().await;
        let answer = seawall.post("/api/x").await;
        answer.assert_error(502, "upstream_unreachable");
        assert_eq!((answer.is_outcome_unknown(), upstream.count()), (false, 0));
        seawall.logged(|line| line.to_string().contains("certificate")).await;
    }
}

#[tokio::test]
async fn a_client_certificate_is_shown_only_by_the_upstream_that_has_it() {
    let authority = Authority::new();
    let server = authority.issue("127.0.0.1").server_for_clients_of(&authority);
    let (upstream, client) = (Upstream::always(ok("")).tls(server), authority.issue("client.test"));
    let tls = "tls: { ca_file: ca.pem, cert_file: cert.pem, key_file: key.pem }";
    let policy = Policy::api(&upstream, tls).upstream("anonymous", &upstream, PRIVATE_CA);
    let policy = policy.file("ca.pem", &authority.pem).file("cert.pem", &client.certificate);
    let seawall = policy.file("key.pem", &client.key).start().await;

    let mut wire = Wire::connect(seawall.address).await;
    assert_eq!(seawall.get("/api/x").on(&mut wire).await.unwrap().status, 200);
    assert_eq!(seawall.get("/anonymous/x").on(&mut wire).await.unwrap().status, 502);
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_handshake_that_never_ends_meets_the_connect_timeout() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let settings = format!(
        "upstreams: {{ api: {{ url: 'https://{}', timeout: {{ connect: 100ms }}, retry: off }} }}",
        silent.local_addr().unwrap()
    );
    let policy = Policy::new().set(&settings).set("defaults: { tls: { ca_file: ca.pem } }");
    let seawall = policy.file("ca.pem", &Authority::new().pem).start().await;
    let answer = seawall.post("/api/x").await;
    answer.assert_error(502, "upstream_unreachable");
    assert!(!answer.is_outcome_unknown());
}

#[tokio::test]
async fn an_egress_proxy_carries_calls_except_to_the_hosts_exempted() {
    let authority = Authority::new();
    let outside = Upstream::always(ok("outside")).tls(authority.issue("api.acme.test").server());
    let inside = Upstream::always(ok("inside")).tls(authority.issue("127.0.0.1").server());
    let tunnel = Tunnel::to(&outside).await;
    let defaults = format!(
        "
        defaults:
          tls: {{ ca_file: ca.pem }}
          proxy: {{ url: 'http://user:pass@{}', no_proxy: [.internal, 127.0.0.0/8] }}",
        tunnel.address
    );
    let policy =
        Policy::api(&outside, "url: https://api.acme.test").upstream("inside", &inside, "");
    let seawall = policy.set(&defaults).file("ca.pem", &authority.pem).start().await;

    assert_eq!(seawall.get("/api/x").await.text(), "outside");
    assert_eq!(seawall.get("/inside/x").await.text(), "inside");
    assert_eq!(tunnel.destinations(), ["api.acme.test:443"]);
    assert!(tunnel.heads()[0].contains("Basic dXNlcjpwYXNz"));
    assert_eq!(outside.last().header("proxy-authorization"), None);
}

#[tokio::test]
async fn a_proxy_in_the_environment_is_ignored() {
    let (upstream, proxy) = (Upstream::always(ok("direct")), Upstream::always(ok("proxied")));
    let names = ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "ALL_PROXY"];
    let policy = names.iter().fold(Policy::api(&upstream, ""), |p, name| p.env(name, &proxy.url()));
    assert_eq!(policy.start().await.get("/api/x").await.text(), "direct");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_quiet_connection_is_watched_by_keepalives() {
    const KEEPALIVE_TIMER: &str = "02:";
    let upstream = Upstream::always(hold());
    let seawall = Seawall::before(&upstream, "").await;
    let _call = seawall.get("/api/x").spawn();
    upstream.held().await;

    let port = format!(":{:04X}", upstream.address.port());
    let is_watched = |socket: &str| {
        let columns = Vec::from_iter(socket.split_whitespace());
        columns[2].ends_with(&port) && columns[5].starts_with(KEEPALIVE_TIMER)
    };
    let sockets = || std::fs::read_to_string(seawall.proc("net/tcp")).unwrap();
    eventually("a keepalive timer", async || sockets().lines().any(is_watched)).await;
}

#[tokio::test]
async fn http2_is_agreed_in_the_handshake_or_falls_back() {
    let authority = Authority::new();
    let mut offers_http2 = authority.issue("127.0.0.1").server();
    offers_http2.alpn_protocols = vec![b"h2".to_vec()];
    let new = Upstream::always(ok("new")).tls(offers_http2).http2(100);
    let old = Upstream::always(ok("old")).tls(authority.issue("127.0.0.1").server());
    let policy = Policy::new().upstream("new", &new, "").upstream("old", &old, "");
    let policy = policy.set("defaults: { http2: true, tls: { ca_file: ca.pem } }");
    let seawall = policy.file("ca.pem", &authority.pem).start().await;

    for (name, upstream) in [("new", new), ("old", old)] {
        let call = seawall.post(&format!("/{name}/x?y=1")).body(noise(MIB));
        assert_eq!(call.await.text(), name);
        assert!(upstream.last().target == "/x?y=1" && upstream.last().body == noise(MIB));
    }
}

#[tokio::test]
async fn a_write_is_resent_after_a_refused_stream_but_not_after_a_broken_one() {
    let upstream = Upstream::in_turn([close(), ok(""), reset(), ok("")]).http2(100);
    let seawall = Seawall::before(&upstream, "{ http2: true, retry: { base_delay: 1ms } }").await;
    assert_eq!(seawall.post("/api/refused").await.status, 200);
    assert!(seawall.post("/api/broken").await.is_outcome_unknown());
    assert_eq!(upstream.targets(), ["/refused", "/refused", "/broken"]);
}

/// An HTTP/2 connection, from the server's side, frame by frame.
struct BareServer(Wire);

impl BareServer {
    async fn accept(listener: &TcpListener) -> Self {
        let mut wire = Wire::new(Box::new(soon("seawall", listener.accept()).await.unwrap().0));
        assert_eq!(wire.exactly(Frame::PREFACE.len()).await.unwrap(), Frame::PREFACE);
        wire.write(Frame::encode(Frame::SETTINGS, 0, 0, &[])).await.unwrap();
        wire.write(Frame::encode(Frame::SETTINGS, Frame::ACK, 0, &[])).await.unwrap();
        Self(wire)
    }

    /// The stream on which a request with this body comes next.
    async fn request(&mut self, body: &str) -> u32 {
        loop {
            let frame = soon("a frame", Frame::read(&mut self.0)).await.unwrap();
            if frame.kind == Frame::DATA && !frame.payload.is_empty() {
                assert_eq!(frame.payload, body);
                return frame.stream;
            }
        }
    }

    async fn answer(&mut self, stream: u32) {
        const STATUS_200: u8 = 0x88;
        let flags = Frame::END_HEADERS | Frame::END_STREAM;
        self.0.write(Frame::encode(Frame::HEADERS, flags, stream, &[STATUS_200])).await.unwrap();
    }
}

#[tokio::test]
async fn after_goaway_only_the_writes_past_its_last_stream_are_resent() {
    go_away_amid_three_writes(h2::Reason::NO_ERROR).await;
    go_away_amid_three_writes(h2::Reason::INTERNAL_ERROR).await;
}

async fn go_away_amid_three_writes(reason: h2::Reason) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let settings = format!("upstreams: {{ api: {{ url: 'http://{address}', http2: true }} }}");
    let seawall = Policy::new().set(&settings).set("workers: 1").start().await;
    let write = |body: &'static str| seawall.post("/api/orders").body(body).spawn();

    let answered = write("answered");
    let mut old = BareServer::accept(&listener).await;
    let first = old.request("answered").await;
    let lost = write("lost");
    let last = old.request("lost").await;
    let unprocessed = write("unprocessed");
    old.request("unprocessed").await;
    let goaway = [last.to_be_bytes(), u32::from(reason).to_be_bytes()].concat();
    old.0.write(Frame::encode(Frame::GOAWAY, 0, 0, &goaway)).await.unwrap();

    let mut new = BareServer::accept(&listener).await;
    let resent = new.request("unprocessed").await;
    new.answer(resent).await;
    assert_eq!(unprocessed.await.status, 200);
    old.answer(first).await;
    assert_eq!(answered.await.status, 200);
    drop(old);
    let lost = lost.await;
    assert_eq!((lost.is_outcome_unknown(), lost.attempts()), (true, 1));
}

#[tokio::test]
async fn long_streams_never_queue_behind_the_peers_stream_limit() {
    let upstream = Upstream::always(events().then(chunk("data: 1\n\n")).then(hold())).http2(2);
    let seawall = Policy::api(&upstream, "http2: true").set("workers: 1").start().await;
    let streams = (0..12).map(|_| seawall.get("/api/stream").open());
    for mut stream in futures_util::future::join_all(streams).await {
        stream.expect("data: 1\n\n").await;
    }
}

#[tokio::test]
async fn a_pool_of_dead_connections_does_not_fail_a_call() {
    for http2 in [false, true] {
        let upstream = Upstream::always(wait(ms(50)).then(ok("")));
        let upstream = if http2 { upstream.http2(100) } else { upstream };
        let settings = format!(
            "{{ http2: {http2}, timeout: {{ attempt: 1s }}, retry: {{ base_delay: 1ms }} }}"
        );
        let seawall = Policy::api(&upstream, &settings).set("workers: 1").start().await;
        together(vec![seawall.get("/api/warm"); 8]).await;

        // As when the name has moved, or a gateway has dropped its state: old connections go mute.
        let old = upstream.connections();
        upstream.script(move |seen| if seen.connection < old { hold() } else { ok("") });
        assert_eq!(seawall.get("/api/x").await.status, 200, "http2: {http2}");
    }
}
