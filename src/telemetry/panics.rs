//! Makes a panic a line in the log, and so an event in Sentry.

use std::{panic, sync::Arc, thread};

use super::log::Log;

pub fn report_to(log: Arc<Log>) {
    panic::set_hook(Box::new(move |panic| {
        tracing::error!(
            message = "panic",
            location = panic.location().map(ToString::to_string),
            thread = thread::current().name(),
            // Only a literal message is logged: a formatted one may quote a request.
            cause = panic.payload().downcast_ref::<&'static str>().copied(),
        );
        log.flush();
    }));
}

#[cfg(test)]
mod tests {
    use std::{env, process::Command};

    use super::*;

    const AS_CHILD: &str = "SEAWALL_TEST_PANICS";

    /// The hook and the log belong to the whole process, so the panic gets one of its own.
    #[test]
    fn a_panic_is_an_error_with_its_place_and_nothing_that_it_quotes() {
        if let Ok(secret) = env::var(AS_CHILD) {
            report_to(Log::install(tracing::Level::ERROR).unwrap());
            panic!("cannot slice {secret}");
        }
        let mut child = Command::new(env::current_exe().unwrap());
        let output = child.arg(thread::current().name().unwrap()).env(AS_CHILD, "hunter2").output();
        let log = String::from_utf8(output.unwrap().stderr).unwrap();
        let line: serde_json::Value = serde_json::from_str(&log).unwrap();
        assert_eq!([&line["level"], &line["message"]], ["error", "panic"]);
        assert!(line["location"].as_str().unwrap().starts_with(file!()));
        assert!(!log.contains("hunter2"));
    }
}
