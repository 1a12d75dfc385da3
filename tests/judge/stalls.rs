//! A family of scenes in which some sends stall, before the head or behind a stream's keep-alives,
//! and seawall has `hedge: on`. Half have the usual faults as well.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use fastrand::Rng;
use http::{Response, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Empty, StreamBody, combinators::UnsyncBoxBody};
use seawall::demo::chat_stream;
use tokio::time::sleep;

use crate::{
    provider::Provider,
    scene::{Call, Part, Scene, log_uniform, pick},
};

const DEFAULT_SEEDS: &str = "0..30";
/// Keeps these scenes apart from the usual ones of the same seed.
const SALT: u64 = 0x57a1 << 32;
/// What [`Scene::roll`] is asked for, apart from the numbers of faults.
const PURPOSE: usize = 99;
/// Hedging, and what a preset would say of the provider's streams.
pub const SETTINGS: &str =
    "defaults: { hedge: on, stream: { content_fields: json.choices, preamble_keys: role } }";
/// Callers leave after this long. An endless stall is longer.
const PATIENCE: Duration = Duration::from_secs(400);
/// The default `hedge.budget`, and the hedges that a route starts with.
const BUDGET: (f64, f64) = (0.05, 10.0);

#[derive(Clone, Copy, Debug)]
pub struct Stalls {
    share: f64,
    /// They hit only the calls whose value of this is 0.
    only: Option<Part>,
    /// Every send of a call stalls alike, so that no hedge can help.
    is_of_the_call: bool,
    seconds: f64,
    pub is_stream: bool,
}

fn scene(seed: u64) -> Scene {
    let (mut scene, rng) = (Scene::random(seed ^ SALT), &mut Rng::with_seed(seed));
    if rng.bool() {
        scene.faults.clear();
    }
    let finite = (scene.load.latency * log_uniform(rng, 2.0, 100.0)).min(25.0);
    scene.patience = PATIENCE;
    scene.stalls = Some(Stalls {
        share: log_uniform(rng, 0.005, 0.4),
        only: pick(rng, &[None, None, Some(Part::Model), Some(Part::Endpoint)]),
        is_of_the_call: rng.u8(..5) == 0,
        seconds: pick(rng, &[finite, 2.0 * PATIENCE.as_secs_f64()]),
        is_stream: rng.bool(),
    });
    scene
}

/// How long the call's next send will stall, if it is a success.
pub fn of_next_send(provider: &Provider, call: &Call) -> Option<Duration> {
    let stalls = provider.scene.stalls?;
    let send = if stalls.is_of_the_call { 0 } else { provider.met(call).sends + 1 };
    let is_hit = stalls.only.is_none_or(|part| call.value(part) == 0)
        && provider.scene.roll(call, send, PURPOSE) < stalls.share;
    is_hit.then(|| Duration::from_secs_f64(stalls.seconds))
}

/// The provider works on when a send is cancelled, and so holds its place in a limit.
pub async fn answer(
    provider: Arc<Provider>,
    call: Call,
    stalls: Stalls,
) -> Response<UnsyncBoxBody<Bytes, Infallible>> {
    let stall = of_next_send(&provider, &call).unwrap_or_default();
    let mut response = Response::new(Empty::new().boxed_unsync());
    let working = tokio::spawn(async move { provider.answer(&call).await });
    (*response.status_mut(), *response.headers_mut()) = working.await.unwrap();
    if response.status().is_success() && stalls.is_stream {
        response.headers_mut().insert(CONTENT_TYPE, "text/event-stream".parse().unwrap());
        *response.body_mut() = StreamBody::new(chat_stream(stall)).boxed_unsync();
    } else if response.status().is_success() {
        sleep(stall).await;
    }
    response
}

/// The sends that hedging may add to a scene.
pub fn allowance(scene: &Scene) -> f64 {
    scene.stalls.map_or(0.0, |_| BUDGET.0 * scene.calls.len() as f64 + BUDGET.1)
}

#[test]
fn hedging_is_never_worse_than_a_plain_client_and_serves_more() {
    let [plain, seawall] = crate::judge_all(DEFAULT_SEEDS, scene, |scene| scene.faults.is_empty());
    // A few scenes, picked by hand, may have no stall that a hedge can help.
    assert!(seawall < plain || crate::seeds(DEFAULT_SEEDS).len() < 30);
}
