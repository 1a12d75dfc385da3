use crate::support::*;

#[tokio::test]
async fn the_client_and_the_upstream_understand_each_other() {
    let upstream = Upstream::in_turn([status(503), events().then(hold())]);
    let first = Call::new(upstream.address, "POST", "/a").body("hello").chunked().await;
    assert_eq!(first.status, 503);
    assert_eq!(upstream.last().text(), "hello");

    let mut stream = Call::new(upstream.address, "GET", "/b").open().await;
    let held = upstream.held().await;
    held.send(chunk("one"));
    stream.expect("one").await;
    held.send(reset());
    assert!(stream.rest().await.is_err());
}
