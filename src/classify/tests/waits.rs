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
