use std::sync::Arc;

use http::{Method, StatusCode};
use proptest::prelude::*;

use super::{SendResult::*, *};
use crate::policy::{self, Canned, ExampleRequest, Upstream};

const KEYED: &str = "idempotency: { handled_by: upstream, ttl: 10m }";
const NOW: Duration = Duration::ZERO;

fn upstream(name: &str, settings: &str) -> Arc<Upstream> {
    let yaml = format!("upstreams: {{ {name}: {{ url: 'http://{name}', {settings} }} }}");
    policy::parse(&yaml).unwrap().upstreams.remove(0)
}

fn key(text: &str) -> HeaderMap {
    HeaderMap::from_iter([("idempotency-key".parse().unwrap(), text.parse().unwrap())])
}

fn post<'a>(upstream: &'a Upstream, headers: &'a HeaderMap) -> Destination<'a> {
    let route = &*upstream.routes[0];
    let (address, effect) = (route.target.authority.as_str(), route.usual_effect(&Method::POST));
    Destination { upstream: &upstream.name, address, route, effect, headers }
}

fn after(to: &Destination, results: &[SendResult]) -> SendHistory {
    let mut history = SendHistory::default();
    results.iter().for_each(|&result| history.record(to, result));
    history
}

fn resend(settings: &str, method: Method, status: u16, wait: &str) -> Result<(), Obstacle> {
    let (path, headers, body) = ("/".parse().unwrap(), HeaderMap::new(), Default::default());
    let request = ExampleRequest { method, path, headers, body };
    let mut response =
        Canned::copy_of(StatusCode::from_u16(status).unwrap(), &request.headers, b"");
    response.headers.insert("retry-after", wait.parse().unwrap());
    explain(&upstream("api", settings), &request, &response).resend
}

#[test]
fn a_write_is_resent_only_if_unprocessed_or_harmless() {
    let unsafe_cases = [
        ("", Method::POST),
        ("", Method::PATCH),
        ("effect: write", Method::GET),
        ("idempotency: { handled_by: seawall }", Method::POST),
    ];
    for (settings, method) in unsafe_cases {
        assert_eq!(resend(settings, method, 503, ""), Err(Obstacle::Unsafe), "{settings}");
    }
    assert_eq!(resend("", Method::GET, 400, ""), Err(Obstacle::Final));
    let safe_cases = [
        ("", Method::POST, 429),
        ("", Method::PUT, 503),
        ("effect: none", Method::POST, 503),
        (KEYED, Method::POST, 503),
        ("retry: { risk_duplicates: true }", Method::POST, 503),
    ];
    for (settings, method, status) in safe_cases {
        assert_eq!(resend(settings, method, status, ""), Ok(()), "{settings}");
    }
}

#[test]
fn a_wait_that_a_live_call_would_not_sit_through_is_no_resend() {
    assert_eq!(resend("", Method::GET, 429, "30"), Ok(()));
    assert_eq!(resend("", Method::GET, 429, "60"), Err(Obstacle::Wait));
    assert_eq!(resend("throttle: { max_wait: 60s }", Method::GET, 429, "60"), Ok(()));
    assert_eq!(resend("", Method::GET, 503, "89"), Ok(()));
    assert_eq!(resend("", Method::GET, 503, "90"), Err(Obstacle::Wait));
    assert_eq!(resend("timeout: { total: 30s }", Method::POST, 429, "19"), Ok(()));
    assert_eq!(resend("timeout: { total: 30s }", Method::POST, 429, "20"), Err(Obstacle::Wait));
    assert_eq!(resend("retry: off", Method::GET, 503, ""), Err(Obstacle::Attempts));
}

#[test]
fn a_failure_that_is_no_throttle_waits_for_a_reset_only_before_its_last_attempt() {
    let (main, headers) = (upstream("main", ""), HeaderMap::new());
    let (backoff, reset) = (Duration::from_millis(100), Duration::from_secs(9));
    let wait = |class, sends| {
        let verdict = Verdict {
            class,
            rule: None,
            wait: Some(reset),
            wait_is_refill: true,
            processed: false,
            retryable: true,
            message: None,
        };
        let time_left = Duration::from_secs(60);
        let clock =
            CallClock { sends, age: NOW, time_left, is_paced: false, has_soft_limit: false };
        retry(&SendHistory::default(), &post(&main, &headers), &verdict, backoff, clock)
    };
    assert_eq!(wait(Class::Transient, 1), Ok(backoff));
    assert_eq!(wait(Class::Transient, 2), Ok(reset));
    assert_eq!(wait(Class::Throttled, 1), Ok(reset));
}

#[test]
fn an_unknown_write_goes_again_only_under_its_key_while_the_provider_keeps_that() {
    let (main, first, second) = (upstream("main", KEYED), key("a"), key("b"));
    let history = after(&post(&main, &first), &[MaybeProcessed, NotProcessed]);
    assert!(history.allows(&post(&main, &first), Duration::from_secs(599)));
    assert!(!history.allows(&post(&main, &first), Duration::from_secs(600)));
    assert!(!history.allows(&post(&main, &second), NOW));
    assert!(!history.allows(&Destination { address: "moved", ..post(&main, &first) }, NOW));
}

#[test]
fn a_key_that_the_provider_honours_only_since_a_reload_makes_nothing_safe() {
    let (before, now, headers) = (upstream("main", ""), upstream("main", KEYED), key("a"));
    let history = after(&post(&before, &headers), &[MaybeProcessed]);
    assert!(!history.allows(&post(&now, &headers), NOW));
}

#[test]
fn only_a_rejection_under_the_same_key_makes_the_outcome_known() {
    let headers = key("a");
    let cases = [(KEYED, false), ("retry: { risk_duplicates: true }", true)];
    for (settings, stays_unknown) in cases {
        let main = upstream("main", settings);
        let history = after(&post(&main, &headers), &[MaybeProcessed, Rejected]);
        assert_eq!(history.is_unknown(), stays_unknown, "{settings}");
    }
}

#[test]
fn a_record_with_no_place_allows_no_write_until_it_is_given_one() {
    let (main, headers) = (upstream("main", KEYED), key("a"));
    let mut history: SendHistory = serde_json::from_str(r#"{"unknown":true}"#).unwrap();
    assert!(!history.allows(&post(&main, &headers), NOW));
    history.assume_sent_to(&post(&main, &headers));
    assert!(history.allows(&post(&main, &headers), NOW));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(12),
        ..ProptestConfig::default()
    })]

    /// A provider that honours keys acts once for each, and any other once for each send.
    #[test]
    fn sends_that_are_allowed_never_write_twice(
        keyed in any::<[bool; 2]>(),
        sends in prop::collection::vec((0..2usize, 0..2usize, 0..3usize, any::<bool>()), 1..20),
    ) {
        let settings = keyed.map(|keyed| if keyed { KEYED } else { "" });
        let upstreams = [upstream("main", settings[0]), upstream("spare", settings[1])];
        let (keys, mut history, mut writes) = ([key("a"), key("b")], SendHistory::default(), vec![]);
        for (place, key, result, acts) in sends {
            let to = post(&upstreams[place], &keys[key]);
            if !history.allows(&to, NOW) {
                continue;
            }
            let is_replay = keyed[place] && writes.contains(&(place, key));
            let result = match [NotProcessed, Rejected, MaybeProcessed][result] {
                Rejected if is_replay => MaybeProcessed,
                result => result,
            };
            if result == MaybeProcessed && acts && !is_replay {
                writes.push((place, key));
            }
            history.record(&to, result);
            history = serde_json::from_str(&serde_json::to_string(&history).unwrap()).unwrap();
            prop_assert!(writes.len() <= usize::from(history.is_unknown()));
        }
    }
}
