//! Calls and answers in the providers' own forms, for an upstream named `api`.

use super::*;

pub const OPENAI: &str = "{ provider: openai, retry: { base_delay: 1ms } }";
pub const ANTHROPIC: &str = "{ provider: anthropic, retry: { base_delay: 1ms } }";
pub const STRIPE: &str = "{ provider: stripe, retry: { base_delay: 1ms } }";
pub const TWILIO: &str = "{ provider: twilio, settle: off, retry: { base_delay: 1ms } }";
/// A service with no preset.
pub const PLAIN: &str = "retry: { base_delay: 1ms }";
/// One 429 pauses its credential.
pub const PAUSES: &str =
    "rules: [{ name: busy, when: { status: 429 }, class: throttled, pause: [credential] }]";

impl Seawall {
    pub fn chat(&self, model: &str) -> Call {
        let body = json!({ "model": model, "messages": [{ "role": "user", "content": "Hi" }] });
        self.post("/api/v1/chat/completions").json(body)
    }

    pub fn anthropic_message(&self) -> Call {
        self.post("/api/v1/messages").json(json!({ "model": "m", "max_tokens": 9, "messages": [] }))
    }

    pub fn text_message(&self, from: &str, to: &str) -> Call {
        let call = self.post("/api/2010-04-01/Accounts/AC1/Messages.json");
        call.form(&[("From", from), ("To", to), ("Body", "Hi")])
    }

    pub fn charge(&self) -> Call {
        self.post("/api/v1/charges").form(&[("amount", "100"), ("currency", "usd")])
    }
}

/// The form that OpenAI, Stripe and many plain services share.
pub fn error(status_code: u16, code: &str, message: &str) -> Reply {
    status(status_code).json(json!({ "error": { "code": code, "message": message } }))
}

pub fn twilio_error(status_code: u16, code: u32) -> Reply {
    status(status_code).json(json!({ "code": code, "message": "No", "status": status_code }))
}

/// As [`Answer::assert_error`], in the numbers that stand for seawall's codes before Twilio.
#[track_caller]
pub fn assert_twilio_error(answer: &Answer, status_code: u16, number: u32) {
    assert_eq!((answer.status, answer.source()), (status_code, Some("proxy")), "{answer:?}");
    assert_eq!(answer.json()["code"], number, "{answer:?}");
}

pub fn throttle(wait_ms: u64) -> Reply {
    status(429).header("retry-after-ms", wait_ms)
}
