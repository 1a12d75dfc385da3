//! Calls that name no upstream, or a host that several list.

use crate::support::*;

const BY_HOST: &str = "/api.twilio.com/x";

#[tokio::test]
async fn a_mistyped_base_url_is_counted_and_listed_without_its_path() {
    let upstream = Upstream::always(ok(""));
    let seawall = Policy::new().upstream("orders", &upstream, "").start().await;
    let series = r#"seawall_unrouted_total{code="unknown_upstream"}"#;
    assert!(seawall.metrics().await.contains(&format!("{series} 0")));
    for target in ["/hunter2/x", "/odrers/hunter2"] {
        seawall.get(target).await.assert_error(404, "unknown_upstream");
    }
    seawall.get("/orders/x").await;

    assert_eq!(seawall.metric(series).await, 2.0);
    let listed = seawall.admin_call("GET", "/api/failures").await;
    assert!(!listed.text().contains("hunter2"));
    let newest = &listed.json()["failures"][0];
    assert_eq!(newest["code"], "unknown_upstream");
    assert!(newest["unrouted"].as_str().unwrap().ends_with("Did you mean /orders/?"));
}

#[tokio::test]
async fn a_second_upstream_leaves_the_first_its_host_across_a_restart() {
    let (first, second) = (Upstream::always(ok("first")), Upstream::always(ok("second")));
    let policy = Policy::new().upstream("twilio", &first, TWILIO);
    let mut seawall = policy.start().await;
    seawall.reload(&policy.upstream("marketing", &second, TWILIO)).await;
    assert_eq!(seawall.get(BY_HOST).await.text(), "first");
    assert_eq!(seawall.get("/marketing/x").await.text(), "second");
    seawall.restart().await;
    assert_eq!(seawall.get(BY_HOST).await.text(), "first");
}

#[tokio::test]
async fn an_edit_that_would_take_a_host_in_use_is_refused_until_it_is_handed_over() {
    let (first, second) = (Upstream::always(ok("first")), Upstream::always(ok("second")));
    let policy = Policy::new().upstream("sms", &first, TWILIO);
    let seawall = policy.start().await;
    seawall.get(BY_HOST).await;

    let both = policy.upstream("twilio", &second, TWILIO);
    seawall.write_policy(&both.yaml());
    seawall.logged(|line| line.to_string().contains("`twilio` would take the calls")).await;
    assert_eq!(seawall.get(BY_HOST).await.text(), "first");

    seawall.reload(&both.upstream("sms", &first, "hosts: off")).await;
    assert_eq!(seawall.get(BY_HOST).await.text(), "second");
}
