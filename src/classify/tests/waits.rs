use proptest::prelude::*;

use super::*;
use crate::policy::{Timeout, Unit};

fn wait(route: &Route, pairs: &[(&str, &str)]) -> Option<Duration> {
    judge(route, 429, pairs, "").wait
}

fn reset(route: &Route, text: &str) -> Option<Duration> {
    wait(route, &[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", text)])
}

#[test]
fn every_way_to_write_a_wait_means_the_same() {
    let route = route("", "/");
    proptest!(seeded(), |(millis in 0..200_000_000u64)| {
        let exact = Duration::from_millis(millis);
        let (seconds, fraction) = (millis / 1000, millis % 1000);
        let unix = 1_788_264_000_000 + millis;
        for text in [
            format!("{seconds}.{fraction:03}"),
            format!("{seconds}.{fraction:03}s"),
            format!("{millis}ms"),
            format!("{}h{}m{}.{fraction:03}s", seconds / 3600, seconds / 60 % 60, seconds % 60),
            format!("{}.{fraction:03}", unix / 1000),
            unix.to_string(),
            jiff::Timestamp::from_millisecond(unix as i64).unwrap().to_string(),
        ] {
            for found in [wait(&route, &[("retry-after", &text)]), reset(&route, &text)] {
                prop_assert!(found.unwrap().abs_diff(exact) < Duration::from_micros(1), "{text}");
            }
        }
        prop_assert_eq!(wait(&route, &[("retry-after-ms", &millis.to_string())]), Some(exact));
        let date = httpdate::fmt_http_date(noon() + exact);
        prop_assert_eq!(wait(&route, &[("retry-after", &date)]), Some(Duration::from_secs(seconds)));
    });
}

#[test]
fn no_text_gives_a_wait_too_long_to_add_to_a_time() {
    let route = route("", "/");
    proptest!(seeded(), |(text in "[0-9]{0,40}[-+.eE:TZhms ]{0,2}[0-9]{0,12}[hms]?")| {
        let by_name = ["retry-after", "retry-after-ms"].map(|it| wait(&route, &[(it, &text)]));
        for found in by_name.into_iter().chain([reset(&route, &text)]) {
            prop_assert!(found <= Some(Timeout::NEVER));
        }
    });
}

#[test]
fn huge_waits_saturate() {
    let route = route("", "/");
    for text in ["1000000000".into(), "9".repeat(30), "9".repeat(400), "9".repeat(30) + "s"] {
        assert_eq!(wait(&route, &[("retry-after", &text)]), Some(Timeout::NEVER), "{text}");
    }
}

#[test]
fn junk_is_no_hint_and_gives_way_to_the_next() {
    let route = route("", "/");
    for junk in ["-1", "-5s", "NaN", "inf", "soon", "", "1.2.3", "0x10", "s"] {
        assert_eq!(wait(&route, &[("retry-after", junk)]), None, "{junk}");
        assert_eq!(reset(&route, junk), None, "{junk}");
        let both = [("retry-after-ms", junk), ("retry-after", "2")];
        assert_eq!(wait(&route, &both), Some(Duration::from_secs(2)), "{junk}");
    }
}

#[test]
fn clock_times_count_from_the_providers_clock() {
    let route = route("", "/");
    let until = ("retry-after", "Tue, 01 Sep 2026 11:00:07 GMT");
    let behind = ("date", "Tue, 01 Sep 2026 11:00:00 GMT");
    assert_eq!(wait(&route, &[until, behind]), Some(Duration::from_secs(7)));
    assert_eq!(wait(&route, &[until]), Some(Duration::ZERO));
}

#[test]
fn allowances_are_read_without_the_clock_unless_they_name_a_time() {
    let headers = headers(&[
        ("x-ratelimit-remaining-requests", "-1"),
        ("x-ratelimit-limit-tokens", "30000, 30000;w=60"),
        ("x-ratelimit-remaining-tokens", "29000.0"),
        ("x-ratelimit-reset-tokens", "6m0s"),
    ]);
    let found = allowances(&route("provider: openai", "/"), &headers, || panic!("read the clock"));
    let reset = Some(Duration::from_secs(360));
    let tokens = Allowance { unit: Unit::Tokens, limit: Some(30000), remaining: 29000, reset };
    assert_eq!(*found, [tokens]);
}

#[test]
fn the_standard_header_gives_the_wait_of_its_longest_spent_limit() {
    let route = route("", "/");
    for (text, seconds) in [
        (r#""default";r=0;t=20"#, Some(20)),
        (r#""a, b"; r=0; t=2, "hour";r=0;t=9;pk=:YQ==:, day;r=5;t=900"#, Some(9)),
        ("limit=100, remaining=0, reset=7", Some(7)),
        (r#""default";r=1;t=20"#, None),
        (r#""default";r=0"#, None),
        (r#""default";r=0;t=-1"#, None),
        (r#""default;r=0;t=20"#, None),
    ] {
        let verdict = judge(&route, 429, &[("ratelimit", text)], "");
        assert_eq!(verdict.wait, seconds.map(Duration::from_secs), "{text}");
        assert!(!verdict.wait_is_refill);
    }
    let spent = ("ratelimit", "a;r=0;t=999999999999999");
    assert_eq!(wait(&route, &[spent]), Some(Timeout::NEVER));
    assert_eq!(wait(&route, &[spent, ("retry-after", "2")]), Some(Duration::from_secs(2)));
}

#[test]
fn the_standard_header_reports_requests_under_the_policy_of_its_name() {
    let headers = headers(&[
        ("ratelimit", r#""minute";r=7;t=30, "bytes";r=500;t=1"#),
        ("ratelimit-policy", r#""bytes";q=900;qu="content-bytes", "minute";q=50;w=60"#),
    ]);
    let reset = Some(Duration::from_secs(30));
    let requests = Allowance { unit: Unit::Requests, limit: Some(50), remaining: 7, reset };
    assert_eq!(*allowances(&route("", "/"), &headers, noon), [requests]);
}
