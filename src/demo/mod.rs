//! Incidents played live against a fake provider, with and without seawall.
//!
//! `seawall demo` and the incident benchmark both run on this. A [`Scene`] is data; everything
//! that it measures crosses real sockets on loopback.

mod figure;
mod limit;
mod load;
mod provider;
mod scene;
mod stream;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
pub use figure::Figure;
use figure::Observations;
pub use limit::{Change, FakeLimiter, ProviderLimit, Shape};
use provider::FakeProvider;
pub use scene::Scene;
use serde_json::{Value, json};
pub use stream::chat_stream;
use tempfile::TempDir;
use tokio::net::TcpListener;

use crate::{policy, server::Server};

const ANY_PORT: &str = "127.0.0.1:0";
const UPSTREAM: &str = "provider";
/// Scenes open with a burst, and bursts that coincide would stall the app and bunch its calls.
const STAGGER: Duration = Duration::from_millis(600);

/// A scene that is ready to play: two fake providers, one of them behind a fresh seawall.
///
/// Setting a stage takes enough time to upset the timing of any scene that is playing meanwhile.
pub struct Stage<'a> {
    pub scene: &'a Scene,
    bare: FakeProvider,
    bare_front: SocketAddr,
    shielded: FakeProvider,
    _pooled: Vec<FakeProvider>,
    server: Arc<Server>,
    _state: TempDir,
}

pub struct Measured<'a> {
    pub figure: &'a Figure,
    /// None where the figure means nothing without seawall.
    pub without: Option<f64>,
    pub with: f64,
}

/// The incidents that the demo shows.
pub fn scenes() -> anyhow::Result<Vec<Scene>> {
    Scene::parse_all(include_str!("scenes.yaml"))
}

impl<'a> Stage<'a> {
    /// `seed` picks the sends that a fault with a `share` hits. `front` is given each provider's
    /// address, and returns the one to call: the same, or that of a gateway. With `redis`,
    /// seawall is a fleet of one at that URL.
    pub async fn set(
        scene: &'a Scene,
        seed: u64,
        redis: Option<&str>,
        mut front: impl AsyncFnMut(SocketAddr) -> anyhow::Result<SocketAddr>,
    ) -> anyhow::Result<Self> {
        let (bare, shielded) =
            (TcpListener::bind(ANY_PORT).await?, TcpListener::bind(ANY_PORT).await?);
        let url = format!("http://{}", front(shielded.local_addr()?).await?);
        let bare_front = front(bare.local_addr()?).await?;
        let state = tempfile::tempdir().context("cannot make a temporary folder")?;
        let with_preset = json!({ "provider": scene.preset, "url": url });
        let preset = policy::parse(&json!({ "upstreams": { UPSTREAM: with_preset } }).to_string())?;
        let preset = preset.upstream(UPSTREAM).context("the upstream is missing")?;
        let upstream = if scene.url_only { json!({ "url": url }) } else { with_preset };
        let (mut members, mut pooled) = (vec![upstream], Vec::new());
        for provider in scene.pooled_with.iter().cloned() {
            let listener = TcpListener::bind(ANY_PORT).await?;
            let url = format!("http://{}", listener.local_addr()?);
            members.push(json!({ "provider": scene.preset, "url": url }));
            pooled.push(FakeProvider::start(
                listener,
                &Scene { provider, ..scene.clone() },
                preset,
                seed,
            )?);
        }
        let mut upstreams = serving(members);
        upstreams[UPSTREAM]["hedge"] = scene.hedge.into();
        let store = match redis {
            Some(url) => json!({ "redis": url, "prefix": format!("scene-{}", fastrand::u64(..)) }),
            None => json!({ "path": state.path().join("state") }),
        };
        let policy = json!({
            "listen": ANY_PORT,
            "admin": { "listen": ANY_PORT },
            "workers": 1,
            "store": store,
            "upstreams": upstreams,
        });
        let policy = policy::parse(&policy.to_string())?;
        let bare = FakeProvider::start(bare, scene, preset, seed)?;
        let shielded = FakeProvider::start(shielded, scene, preset, seed)?;
        let (server, _admin_port) = Server::start(policy, Default::default()).await?;
        Ok(Self { scene, bare, bare_front, shielded, _pooled: pooled, server, _state: state })
    }

    /// Plays the scene with and without seawall, side by side. `position` is its place among the
    /// scenes that are playing together.
    pub async fn play(&self, position: u32) -> anyhow::Result<Vec<Measured<'a>>> {
        tokio::time::sleep(STAGGER * position).await;
        let (without, mut with) = tokio::join!(
            self.observe(&self.bare, format!("http://{}", self.bare_front)),
            self.observe(
                &self.shielded,
                format!("http://{}/{UPSTREAM}", self.server.addresses.proxy)
            ),
        );
        with.breaker_openings = breaker_openings(&self.server);
        let measure = |figure: &'a Figure| Measured {
            figure,
            without: figure.applies_without_seawall().then(|| figure.measure(self.scene, &without)),
            with: figure.measure(self.scene, &with),
        };
        Ok(self.scene.figures.iter().map(measure).collect())
    }

    async fn observe(&self, provider: &FakeProvider, base: String) -> Observations {
        let calls = load::drive(self.scene, provider.start_clock(), &base).await;
        Observations { calls, served: provider.served(), breaker_openings: 0 }
    }
}

/// A policy's `upstreams`: the one member itself, or a pool of them all.
fn serving(members: Vec<Value>) -> Value {
    if let [only] = &members[..] {
        return json!({ UPSTREAM: only });
    }
    let names = Vec::from_iter((0..members.len()).map(|number| format!("member{number}")));
    let pool = (UPSTREAM.to_owned(), json!({ "pool": names }));
    names.into_iter().zip(members).chain([pool]).collect()
}

fn breaker_openings(server: &Server) -> u64 {
    server.proxy.snapshot().upstreams().map(|it| it.state.metrics.breaker_openings()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_scene_is_measured_with_and_without_seawall() {
        let scene = scenes().unwrap().into_iter().find(|it| it.name == "Lost reply").unwrap();
        let stage = Stage::set(&scene, 0, None, async |provider| Ok(provider)).await.unwrap();
        let Measured { figure, without, with } = stage.play(0).await.unwrap().remove(0);

        assert_eq!((without, with), (Some(10.0), 0.0));
        assert!(figure.is_met_by(0.0) && !figure.is_met_by(10.0));
    }
}
