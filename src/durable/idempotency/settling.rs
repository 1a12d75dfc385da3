//! A key whose write is being looked for: its repeats wait, and it keeps the record that is found.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::Claim;
use crate::{
    proxy::{Call, Inquiry, Outcome},
    store::{self, FencingToken, KeyId, KeyOutcome},
};

/// Each with the claim that it follows.
#[derive(Default)]
pub struct KeyInquiries(Mutex<HashMap<KeyId, (FencingToken, Inquiry)>>);

impl KeyInquiries {
    /// For a repeat that the store says is of unknown outcome.
    pub(super) async fn answer(&self, call: &Call, key: KeyId) -> Option<Outcome> {
        let (_, inquiry) = self.0.lock().get(&key).cloned()?;
        inquiry.answer_for_repeat(call).await.map(Outcome::settled)
    }
}

impl Claim<'_> {
    /// Stores the key as unknown, and later the record in its place. Shutdown does not wait for that.
    pub(super) async fn settle_by_inquiry(&self, inquiry: Inquiry, tell_caller: impl FnOnce()) {
        let (durable, key, token) = (Arc::clone(self.durable), self.key, self.token);
        durable.key_inquiries.0.lock().insert(key.id, (token, inquiry.clone()));
        self.settle(KeyOutcome::Unknown, tell_caller).await;
        tokio::spawn(async move {
            if let Some(record) = inquiry.ended().await {
                let (store, outcome) =
                    (durable.store.once_opened().await, KeyOutcome::Happened(record.into()));
                store::retry_until_ok(|| store.settle(&key, token, &outcome, durable.now())).await;
            }
            let mut inquiries = durable.key_inquiries.0.lock();
            if inquiries.get(&key.id).is_some_and(|(claim, _)| *claim == token) {
                inquiries.remove(&key.id);
            }
        });
    }
}
