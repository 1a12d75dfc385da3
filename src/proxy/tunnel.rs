//! WebSocket upgrades: the handshake is an ordinary call, and then bytes pass both ways.

use std::time::Duration;

use http::{Response, request::Parts};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::copy_bidirectional;

use super::{Body, Proxy, Work, headers};
use crate::net;

/// The caller's half, which is ready once it has been answered 101.
#[derive(Clone)]
pub struct Upgrade {
    caller: OnUpgrade,
    work: Work,
}

impl Upgrade {
    pub fn take(proxy: &Proxy, head: &mut Parts) -> Option<Box<Self>> {
        let caller = head.extensions.remove()?;
        Some(Box::new(Self { caller, work: proxy.workload.begin() }))
    }

    /// The tunnel keeps its slot for as long as it is open, `longest` at most.
    pub fn open(
        &self,
        response: &mut Response<Body>,
        permit: impl Send + 'static,
        longest: Duration,
    ) {
        headers::set_websocket_upgrade(response.headers_mut());
        let (caller, provider) = (self.caller.clone(), hyper::upgrade::on(response));
        let held = (permit, self.work.clone());
        tokio::spawn(tokio::time::timeout(longest, async move {
            let _held = held;
            if let (Ok(caller), Ok(provider)) = tokio::join!(caller, provider) {
                let (mut caller, mut provider) = (TokioIo::new(caller), TokioIo::new(provider));
                // Either side may leave as it likes; the other then sees its socket close.
                let _ = net::unheld(copy_bidirectional(&mut caller, &mut provider)).await;
            }
        }));
    }
}
