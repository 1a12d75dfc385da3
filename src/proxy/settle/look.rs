//! One read at the provider, with the write's own address and credentials.
//!
//! It passes the limits, pauses and slots of the write's route, behind all calls, and teaches the
//! pacer. Nothing else hears of it: no breaker, no memory of refusals, and no metric that alerts.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, uri::PathAndQuery};
use http_body_util::{BodyExt, Limited};
use tokio::time::{Instant, timeout};

use crate::{
    classify,
    policy::Class,
    proxy::{Call, Priority, address, admission::Admission, attempt::exchange},
    upstream::Freshness,
};

const TIME_ALLOWED: Duration = Duration::from_secs(15);
const MAX_ANSWER: usize = 8 << 20;

pub struct Listing {
    pub headers: HeaderMap,
    pub body: Bytes,
    pub asked_at: Instant,
    pub answered_at: Instant,
}

pub enum Miss {
    /// With the wait that the provider asked for.
    NotYet(Option<Duration>),
    /// Another look would go the same way.
    Hopeless(&'static str),
}

pub async fn get(write: &Call, target: &PathAndQuery) -> Result<Listing, Miss> {
    let mut headers = write.headers.clone();
    let keys = write.route.policy.idempotency.as_ref().map(|keys| &keys.header);
    let of_the_write =
        |name: &&HeaderName| is_about_one_request(name.as_str()) || Some(*name) == keys;
    write.headers.keys().filter(of_the_write).for_each(|name| _ = headers.remove(name));
    let mut look = write.beside(Method::GET, target.clone(), headers, Bytes::new());
    (look.is_look, look.priority) = (true, Priority::Low);
    if address::check_stays_inside(target.path()).is_err() || !look.fits_base_path() {
        return Err(Miss::Hopeless("bad_path"));
    }
    timeout(TIME_ALLOWED, send(&look)).await.unwrap_or(Err(Miss::NotYet(None)))
}

fn is_about_one_request(name: &str) -> bool {
    name.starts_with("content-")
        || name.starts_with("if-")
        || matches!(name, "accept-encoding" | "digest" | "idempotency-key" | "prefer" | "trailer")
}

async fn send(look: &Call) -> Result<Listing, Miss> {
    let mut admission = Admission::new(look);
    admission.breaker.stand_aside();
    let mut permit = admission.admit(look).await.map_err(|_| Miss::NotYet(None))?;
    let asked_at = Instant::now();
    let is_paused = || admission.is_paused(look, Instant::now());
    let Some(attempt) = exchange::run(look, Freshness::Recent, is_paused, || {}).await else {
        admission.refund();
        return Err(Miss::NotYet(None));
    };
    let answered_at = Instant::now();
    admission.learn(look, &mut permit, &attempt, answered_at);
    let (class, wait) = (attempt.verdict.class, attempt.wait());
    let (head, body) = match attempt.result {
        Ok(answer) if class == Class::Success => answer.into_parts(),
        _ if attempt.injected || matches!(class, Class::Transient | Class::Throttled) => {
            return Err(Miss::NotYet(wait));
        }
        _ => return Err(Miss::Hopeless("refused")),
    };
    let body = Limited::new(body, MAX_ANSWER).collect().await.map_err(|_| Miss::NotYet(None))?;
    let body = classify::decode_whole(&head.headers, &body.to_bytes(), MAX_ANSWER);
    Ok(Listing {
        body: body.ok_or(Miss::Hopeless("no_list"))?,
        headers: head.headers,
        asked_at,
        answered_at,
    })
}
