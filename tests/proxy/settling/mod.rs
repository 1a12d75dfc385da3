//! Settling: a write whose reply was lost is looked for at its provider.

mod content;
mod looks;
mod presets;
mod stored;

use std::sync::Arc;

use jiff::{Timestamp, fmt::rfc2822::DateTimePrinter};
use parking_lot::Mutex;

use crate::support::*;

const TEXTS: &str = "provider: twilio";
const TO: &str = "+15005550001";

/// A provider of texts. What becomes of each is said by its `x-fate` header.
struct Carrier {
    upstream: Upstream,
    state: Arc<Mutex<CarrierState>>,
}

struct CarrierState {
    texts: Vec<Value>,
    is_listing: bool,
    /// What the list shows of a body.
    shown: fn(&str) -> String,
    /// In place of the list.
    refusal: Option<Reply>,
    /// The provider's time at `started`. It runs on tokio's clock, which a test may pause.
    epoch: Timestamp,
    started: Instant,
}

impl CarrierState {
    fn now(&self) -> Timestamp {
        self.epoch + self.started.elapsed()
    }

    fn add(&mut self, from: &str, to: &str, body: &str, at: Timestamp) -> Value {
        let text = json!({
            "sid": format!("SM{}", self.texts.len() + 1),
            "from": from,
            "to": to,
            "body": (self.shown)(body),
            "direction": "outbound-api",
            "date_created": DateTimePrinter::new().timestamp_to_string(&at).unwrap(),
        });
        self.texts.push(text.clone());
        text
    }

    fn answer(&mut self, request: &Seen) -> Reply {
        if request.method == "GET" {
            let listed = Vec::from_iter(self.texts.iter().rev().filter(|_| self.is_listing));
            let list = status(200).json(json!({ "messages": listed }));
            let list = list.header("date", httpdate::fmt_http_date(self.now().try_into().unwrap()));
            return self.refusal.clone().unwrap_or(list);
        }
        let fate = request.header("x-fate").unwrap();
        if fate == "dropped" {
            return reset();
        }
        let field = |name| {
            let mut fields = form_urlencoded::parse(&request.body);
            fields.find(|(key, _)| key == name).unwrap_or_default().1
        };
        let text = self.add(&field("From"), &field("To"), &field("Body"), self.now());
        match fate {
            "answered" => status(201).json(text),
            "lost" => reset(),
            "failed" => twilio_error(500, 20500),
            "stalled" => hold(),
            _ => panic!("{fate} is no fate"),
        }
    }
}

impl Carrier {
    /// Its clock is years behind.
    fn new() -> Self {
        let state = Arc::new(Mutex::new(CarrierState {
            texts: Vec::new(),
            is_listing: true,
            shown: str::to_owned,
            refusal: None,
            epoch: Timestamp::from_second(1_500_000_000).unwrap(),
            started: Instant::now(),
        }));
        let shared = Arc::clone(&state);
        Self { upstream: Upstream::with(move |request| shared.lock().answer(request)), state }
    }

    fn set_listing(&self, is_listing: bool) {
        self.state.lock().is_listing = is_listing;
    }

    fn sends(&self) -> usize {
        self.upstream.count() - self.looks().len()
    }

    fn looks(&self) -> Vec<Seen> {
        self.upstream.seen().into_iter().filter(|request| request.method == "GET").collect()
    }
}

fn text(seawall: &impl Front, body: &str, fate: &str) -> Call {
    let call = seawall.post("/api/2010-04-01/Accounts/AC1/Messages.json").bearer("mine");
    call.header("x-fate", fate).form(&[("From", "+15005550006"), ("To", TO), ("Body", body)])
}

#[track_caller]
fn assert_settled(answer: &Answer, sid: &str) {
    assert_eq!((answer.status, answer.source()), (201, Some("settled")), "{answer:?}");
    assert_eq!((answer.class(), answer.is_outcome_unknown()), ("success", false));
    assert_eq!(answer.json()["sid"], sid);
}

#[track_caller]
fn assert_unknown(answer: &Answer) {
    assert!(answer.status >= 500 && answer.is_outcome_unknown(), "{answer:?}");
}
