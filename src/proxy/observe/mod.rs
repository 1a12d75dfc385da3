//! `mode: observe`: a call is sent once, as it came, and its answer passes as it is.
//!
//! ```text
//! ask the shadow → send → pass the answer through a tap
//!                                └ classify → metrics, and tell the shadow
//! ```
//!
//! This path shares only the connections with the pipeline. So no timeout, guard, fallback or store
//! can touch an observed call, and neither can one that is added later.

mod observation;
mod shadow;
mod tap;
mod writes;

use std::{io, sync::Arc};

use http::{Response, StatusCode, Version, header::LOCATION};
use observation::Observation;
pub(super) use tap::Tap;
use tokio::time::Instant;
pub use writes::WriteKey;

use super::{
    Body, Call, Code, Outcome, Port, Proxy, address, admission::PoolLine, attempt::Attempt,
    balancer, headers, latency::SendTimer, report, response, streaming_body::lost,
};
use crate::{
    guard::NegativeCache,
    policy::Timeout,
    upstream::{Delivery, Freshness, ResponseBody, SendError, SendFailure},
    util::memory,
};

/// What the shadows of all upstreams remember.
pub(super) struct ShadowMemory {
    pub refusals: NegativeCache,
    writes: writes::RecentWrites,
}

impl Default for ShadowMemory {
    fn default() -> Self {
        let refusals = NegativeCache::new(NegativeCache::MAX_BYTES.min(memory::share(3)));
        Self { refusals, writes: Default::default() }
    }
}

/// Finds the key under which the store would have recorded a call.
pub type KeyFinder = fn(&Call) -> Option<WriteKey>;

pub async fn pass(
    proxy: &Arc<Proxy>,
    port: &Port,
    call: Box<Call>,
    find_key: KeyFinder,
) -> Response<Body> {
    let (call, pool) = match &call.route.policy.pool {
        None => (call, None),
        Some(pool) => match balancer::at_first_member(proxy, &call, pool) {
            Some(mut moved) => {
                moved.share_trace(&call);
                moved.id = call.id.clone();
                (Box::new(moved), Some(call))
            }
            None => return refuse(&call, Code::BadRequest, balancer::NO_MEMBER),
        },
    };
    if !call.fits_base_path() {
        return refuse(&call, Code::HeadTooLarge, super::pipeline::TOO_LONG);
    }
    let mut observation = Box::new(Observation::begin(proxy, call, pool, find_key));
    let sent = send(&observation.call).await;
    let (mut head, body) = match sent {
        Ok(answer) => answer.into_parts(),
        Err(error) => {
            let (route, id) = (Arc::clone(&observation.call.route), observation.call.id.clone());
            let attempt = Attempt::broken(observation.call.payload.assign_blame(error));
            return response::render(Some(&route.policy), &id, observation.fail(attempt));
        }
    };
    let call = &observation.call;
    headers::strip_hop_by_hop(&mut head.headers);
    head.version = Version::HTTP_11;
    // Left as it is, it would lead the caller elsewhere than the provider meant.
    if let Some(location) = head.headers.get_mut(LOCATION)
        && let Some(rewritten) = match call.is_of_pool() {
            true => address::away_from_seawall(location, call),
            false => address::relocate(location, call, port),
        }
    {
        *location = rewritten;
    }
    let upgrade = call.upgrade.clone().filter(|_| head.status == StatusCode::SWITCHING_PROTOCOLS);
    observation.head_arrived(head.status);
    let body = Tap::wrap(observation, &head, body);
    let mut answer = Response::from_parts(head, body);
    upgrade.inspect(|upgrade| upgrade.open(&mut answer, (), Timeout::NEVER));
    answer
}

/// For a call that has nowhere to go.
fn refuse(call: &Call, code: Code, message: &'static str) -> Response<Body> {
    let mut outcome: Outcome = report::refused(call, code.because(message));
    report::ended(call, &mut outcome);
    response::render(Some(&call.route.policy), &call.id, outcome)
}

/// Waits for as long as the caller does.
async fn send(call: &Call) -> Result<Response<ResponseBody>, SendError> {
    let (pool, protocols) = (&call.pool, call.pool.protocols(call.is_upgrade()));
    let timer = SendTimer::of(call, || PoolLine::traits(call));
    timer.iter().for_each(|timer| timer.start(call));
    report::sending(call, 0);
    let mut reused = pool.reuse(protocols, Freshness::Recent, Instant::now(), || false);
    let answer = loop {
        let is_new = reused.is_none();
        let connection = match reused.take() {
            Some(connection) => connection,
            None => pool.open(protocols, Instant::now() + Timeout::NEVER).await?,
        };
        // A pooled connection that was closing took nothing, and the caller must not pay for it.
        let may_try_new = |error: &SendError| {
            !is_new && error.delivery == Delivery::NotSent && call.payload.why_spent().is_none()
        };
        match pool.send(connection, call.request()).await {
            Ok(answer) => break answer,
            Err(SendFailure::Failed(error)) if !may_try_new(&error) => return Err(error),
            Err(SendFailure::Closed) if is_new => {
                return Err(SendError::unreachable(&io::Error::other("closed as it opened")));
            }
            Err(_) => {}
        }
    };
    if answer.status() == StatusCode::SWITCHING_PROTOCOLS && !call.is_upgrade() {
        return Err(lost("an upgrade that nobody asked for"));
    }
    timer.inspect(|timer| timer.stop(answer.status().is_success()));
    Ok(answer)
}
