//! The log: JSON lines on standard error, or readable text on a terminal.
//!
//! A call only hands a record to a thread. If that falls behind, records are dropped and counted.

use std::{
    fmt::{self, Write as _},
    hash::{Hash, Hasher},
    io::{IsTerminal, Write},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use serde_json::{Map, Value};
use tokio::time::Instant;
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::{Field, Visit},
    level_filters::LevelFilter,
    span,
};

use super::{burst_filter::BurstFilter, sentry};

const MAX_QUEUED: usize = 4096;
const MAX_FLUSH: Duration = Duration::from_secs(1);
/// Events of one place in the code that agree in these fields are of one kind.
const KIND_FIELDS: [&str; 6] = ["message", "upstream", "route", "class", "rule", "code"];

pub struct Log {
    level: RwLock<Level>,
    burst_filter: Mutex<BurstFilter<LogRecord>>,
    queue: SyncSender<LogCommand>,
    dropped: AtomicU64,
}

struct LogRecord {
    at: jiff::Timestamp,
    level: Level,
    fields: Map<String, Value>,
}

enum LogCommand {
    Write(LogRecord),
    Flush(SyncSender<()>),
}

impl Log {
    /// Becomes the destination of seawall's `tracing` events.
    pub fn install(level: Level) -> anyhow::Result<Arc<Self>> {
        let (queue, queued) = mpsc::sync_channel(MAX_QUEUED);
        let log = Arc::new(Self {
            level: level.into(),
            burst_filter: Mutex::default(),
            queue,
            dropped: 0.into(),
        });
        let writer = Arc::clone(&log);
        std::thread::Builder::new().name("log".into()).spawn(move || writer.write(&queued))?;
        tracing::subscriber::set_global_default(Arc::clone(&log))?;
        Ok(log)
    }

    pub fn set_level(&self, level: Level) {
        *self.level.write() = level;
        tracing::callsite::rebuild_interest_cache();
    }

    /// Waits a moment for what is queued to be written.
    pub fn flush(&self) {
        let (done, flushed) = mpsc::sync_channel(1);
        if self.queue.try_send(LogCommand::Flush(done)).is_ok() {
            let _ = flushed.recv_timeout(MAX_FLUSH);
        }
    }

    fn write(&self, queued: &Receiver<LogCommand>) {
        let as_text = std::io::stderr().is_terminal();
        let write = |record: LogRecord| {
            let line = if as_text { record.text() } else { record.json() };
            // There is nowhere left to report a log that cannot be written.
            let _ = std::io::stderr().write_all((line + "\n").as_bytes());
        };
        loop {
            let next_end = self.burst_filter.lock().next_end();
            let message = match next_end {
                Some(end) => queued.recv_timeout(end - Instant::now()),
                None => queued.recv().map_err(|_| RecvTimeoutError::Disconnected),
            };
            let flush = match message {
                Ok(LogCommand::Write(record)) => {
                    write(record);
                    None
                }
                Ok(LogCommand::Flush(done)) => Some(done),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            let summaries = self.burst_filter.lock().summarise(flush.is_none().then(Instant::now));
            for (record, count) in summaries {
                write(record.counted("suppressed", count));
            }
            if let count @ 1.. = self.dropped.swap(0, Relaxed) {
                let fields = Map::from_iter([("message".into(), "the log fell behind".into())]);
                write(
                    LogRecord { at: jiff::Timestamp::now(), level: Level::WARN, fields }
                        .counted("dropped", count),
                );
            }
            if let Some(done) = flush {
                let _ = done.send(());
            }
        }
    }
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // The libraries' own events may quote requests.
        metadata.is_event()
            && metadata.target().starts_with("seawall")
            && *metadata.level() <= *self.level.read()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some((*self.level.read()).into())
    }

    fn event(&self, event: &Event<'_>) {
        if *event.metadata().level() == Level::ERROR {
            sentry::error(|| LogRecord::of(event).fields);
        }
        let mut kind = KindHasher(std::hash::BuildHasher::build_hasher(
            &foldhash::fast::FixedState::with_seed(0),
        ));
        event.metadata().callsite().hash(&mut kind.0);
        event.record(&mut kind);
        let describe = || {
            let mut record = LogRecord::of(event);
            record.fields.retain(|name, _| KIND_FIELDS.contains(&name.as_str()));
            record
        };
        // Debug lines are never suppressed.
        let admitted = *event.metadata().level() >= Level::DEBUG
            || self.burst_filter.lock().admits(kind.0.finish(), Instant::now(), describe);
        if admitted && self.queue.try_send(LogCommand::Write(LogRecord::of(event))).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    // No span is ever enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

struct KindHasher<H>(H);

impl<H: Hasher> Visit for KindHasher<H> {
    fn record_str(&mut self, field: &Field, value: &str) {
        if KIND_FIELDS.contains(&field.name()) {
            value.hash(&mut self.0);
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {}
}

impl LogRecord {
    fn of(event: &Event<'_>) -> Self {
        let mut record = Self {
            at: jiff::Timestamp::now(),
            level: *event.metadata().level(),
            fields: Map::new(),
        };
        event.record(&mut record);
        record
    }

    fn counted(mut self, name: &str, count: u64) -> Self {
        self.at = jiff::Timestamp::now();
        self.fields.insert(name.into(), count.into());
        self
    }

    fn json(self) -> String {
        let mut line = Map::new();
        line.insert("timestamp".into(), format!("{:.3}", self.at).into());
        line.insert("level".into(), self.level.as_str().to_ascii_lowercase().into());
        line.insert("service".into(), "seawall".into());
        line.extend(self.fields);
        Value::Object(line).to_string()
    }

    fn text(mut self) -> String {
        let message = self.fields.shift_remove("message").unwrap_or_default();
        let (time, message) =
            (self.at.strftime("%H:%M:%S%.3fZ"), message.as_str().unwrap_or_default());
        let mut line = format!("{time} {:5} {}", self.level, message.escape_debug());
        for (name, value) in &self.fields {
            let _ = match value.as_str() {
                Some(word) if word.bytes().all(|byte| byte.is_ascii_graphic()) => {
                    write!(line, " {name}={word}")
                }
                Some(text) => write!(line, " {name}={text:?}"),
                None => write!(line, " {name}={value}"),
            };
        }
        line
    }

    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        self.fields.insert(field.name().into(), value.into());
    }
}

impl Visit for LogRecord {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set(field, format!("{value:?}"));
    }
}
