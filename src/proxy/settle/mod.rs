//! Settling: finds out whether a write whose reply was lost happened, by asking its provider.
//!
//! ```text
//! send → no reply → [ wait → look → one record that is surely its own? ]* → that record is the answer
//! ```
//!
//! **Found is proof; not found never is.** Lists lag, so nothing here concludes that a write did not
//! happen, and nothing is sent again. `sent` follows a write through its sends, `inquiry` times the
//! looks, `search` judges what they bring, and `look` sends one.

mod inquiry;
mod look;
mod search;
mod sent;
mod state;

use http::{HeaderValue, Response};
pub use inquiry::Inquiry;
pub(super) use sent::CallSettling;
pub use state::Settling;

use super::{Call, Outcome, Source, headers};
use crate::{
    policy::{Canned, Class},
    resend::SendHistory,
};

/// Gives the caller of a lost write its record in place of `failure`, if it is found in time.
pub(super) async fn for_caller(call: &Call, inquiry: Inquiry, failure: Outcome) -> Outcome {
    // The SDK of a caller that leaves meanwhile has had no answer, whatever the provider said.
    let was_unanswered = call.watched.as_ref().is_some_and(|it| it.is_unanswered());
    call.set_unanswered(true);
    let Some(record) = inquiry.answer_for(call).await else {
        call.set_unanswered(was_unanswered);
        return failure;
    };
    call.set_unanswered(false);
    call.set_history(SendHistory::default());
    let Outcome { attempts, failed_attempts, .. } = failure;
    Outcome { attempts, failed_attempts, ..Outcome::settled(record) }
}

impl Outcome {
    pub fn settled(record: Canned) -> Self {
        Self::new(Ok(Response::from(record)), Class::Success, Some(Source::Settled))
    }
}

/// Marks a record as one, wherever it is stored.
fn source_header() -> (http::HeaderName, HeaderValue) {
    (headers::SOURCE.clone(), HeaderValue::from_static(Source::Settled.into()))
}
