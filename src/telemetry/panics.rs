//! Makes a panic a line in the log, and so an event in Sentry.

use std::{panic, sync::Arc, thread};

use super::log::Log;

pub fn report_to(log: Arc<Log>) {
    panic::set_hook(Box::new(move |panic| {
        tracing::error!(
            message = "panic",
            location = panic.location().map(ToString::to_string),
            thread = thread::current().name(),
            // A message that was put together may quote a request, as a bad slice's does.
            cause = panic.payload().downcast_ref::<&'static str>().copied(),
        );
        log.flush();
    }));
}
