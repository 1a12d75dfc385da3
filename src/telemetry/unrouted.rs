//! Counts the calls that were refused before they had an upstream.

use std::{collections::BTreeMap, sync::LazyLock};

use parking_lot::Mutex;

use super::Scrape;

/// The codes that are alerted on start at 0, since a series that first appears at 1 shows no increase.
static BY_CODE: LazyLock<Mutex<BTreeMap<&'static str, u64>>> = LazyLock::new(|| {
    Mutex::new(["unknown_upstream", "forbidden", "bad_request"].map(|code| (code, 0)).into())
});

pub fn count(code: &'static str) {
    *BY_CODE.lock().entry(code).or_default() += 1;
}

pub fn add_to(scrape: &mut Scrape) {
    let help = "Calls refused before they had an upstream.";
    for (code, count) in BY_CODE.lock().iter() {
        scrape.counter("seawall_unrouted_total", help, &[("code", code)], *count);
    }
}
