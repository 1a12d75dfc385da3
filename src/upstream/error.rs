//! Errors state facts; the attempt loop draws the conclusions.

use std::{error::Error, io, sync::Arc};

/// What the provider may have seen. Any doubt means `MaybeSent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    NotSent,
    MaybeSent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Fault {
    Unreachable,
    Timeout,
    ConnectionLost,
    /// The caller's upload stalled or broke off.
    CallerFailed,
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct SendError {
    pub fault: Fault,
    pub delivery: Delivery,
    /// True if the cause lies with seawall or the caller, so it must not count against the
    /// provider.
    pub excused: bool,
    /// For the log. It names no path, header or body.
    pub cause: String,
}

impl SendError {
    pub fn unreachable(cause: &(dyn Error + 'static)) -> Self {
        let (excused, cause) = (chain(cause).any(is_out_of_descriptors), describe(cause));
        Self { fault: Fault::Unreachable, delivery: Delivery::NotSent, excused, cause }
    }

    pub fn connect_timeout() -> Self {
        Self::unreachable(&io::Error::other("no connection within timeout.connect"))
    }

    /// `key` names the timeout that ran out.
    pub fn timeout(key: &str) -> Self {
        let cause = format!("timeout.{key} ran out");
        Self { fault: Fault::Timeout, delivery: Delivery::MaybeSent, excused: false, cause }
    }

    pub fn lost(cause: &(dyn Error + 'static)) -> Self {
        let cause = describe(cause);
        Self { fault: Fault::ConnectionLost, delivery: Delivery::MaybeSent, excused: false, cause }
    }

    /// The error of a request that hyper took and did not hand back.
    pub(super) fn of_request(error: &hyper::Error) -> Self {
        let lost = Self::lost(error);
        if chain(error).any(never_reached_the_application) {
            Self { delivery: Delivery::NotSent, ..lost }
        } else if error.is_user() {
            Self { fault: Fault::CallerFailed, ..lost }
        } else {
            lost
        }
    }
}

/// RFC 9113, section 8.7. h2 gives the peer's GOAWAY as the error only of streams above its last id.
fn never_reached_the_application(error: &(dyn Error + 'static)) -> bool {
    error.downcast_ref::<h2::Error>().is_some_and(|error| {
        error.is_remote()
            && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM))
    })
}

fn is_out_of_descriptors(error: &(dyn Error + 'static)) -> bool {
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    // The calls that share a look-up share its error.
    let shared = || error.downcast_ref::<Arc<io::Error>>().map(Arc::as_ref);
    let code = error.downcast_ref().or_else(shared).and_then(io::Error::raw_os_error);
    matches!(code, Some(ENFILE | EMFILE))
}

fn chain<'e>(error: &'e (dyn Error + 'static)) -> impl Iterator<Item = &'e (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

fn describe(error: &(dyn Error + 'static)) -> String {
    let is_cut = |error: &io::Error| error.kind() == io::ErrorKind::UnexpectedEof;
    let part = |error: &(dyn Error + 'static)| match error.downcast_ref::<h2::Error>() {
        // The text of a GOAWAY is the provider's, and may quote a request.
        Some(error) if error.is_go_away() => "GOAWAY".to_owned(),
        // The TLS library's words for this are a link to its manual.
        _ if error.downcast_ref().is_some_and(is_cut) => "closed early".to_owned(),
        _ => error.to_string(),
    };
    Vec::from_iter(chain(error).map(part)).join(": ")
}
