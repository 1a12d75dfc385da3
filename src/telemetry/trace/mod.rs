//! A span for each call and each attempt, sent over OTLP when the `OTEL_*` variables ask.
//!
//! A call that is not traced has no [`Trace`], and its `traceparent` passes untouched.

mod context;
mod export;
mod otlp;
mod settings;

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use context::{Sampler, SpanContext, TRACEPARENT, TRACESTATE};
use export::SpanQueue;
use http::HeaderMap;
use parking_lot::Mutex;
use settings::TraceSettings;
use tokio_util::sync::CancellationToken;

static TRACER: OnceLock<Tracer> = OnceLock::new();

struct Tracer {
    sampler: Sampler,
    queue: Arc<SpanQueue>,
}

/// One call's spans. They end when both the call and its response body have dropped this.
pub struct Trace {
    queue: &'static SpanQueue,
    spans: Mutex<Spans>,
}

struct Spans {
    call: Span,
    attempt: Option<Span>,
}

#[derive(Clone)]
pub struct Span {
    context: SpanContext,
    parent: Option<u64>,
    state: Option<String>,
    kind: SpanKind,
    name: String,
    start: SystemTime,
    end: Option<SystemTime>,
    attributes: Vec<(&'static str, Attribute)>,
    failed: bool,
    /// False if the caller left before the result.
    has_result: bool,
}

/// The discriminants are OTLP's.
#[derive(Clone, Copy)]
enum SpanKind {
    Server = 2,
    Client = 3,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Attribute {
    Text(Cow<'static, str>),
    Number(u32),
    Flag(bool),
}

/// Gives the task that sends spans, if the environment asks for them.
pub(super) fn install(
    stopping: CancellationToken,
) -> anyhow::Result<Option<impl Future<Output = ()>>> {
    let Some(settings) = TraceSettings::read(super::exporters::variable)? else { return Ok(None) };
    let queue = Arc::<SpanQueue>::default();
    let _ = TRACER.set(Tracer { sampler: settings.sampler, queue: Arc::clone(&queue) });
    tracing::info!(message = "sending traces", host = settings.client.host());
    Ok(Some(export::run(settings, queue, stopping)))
}

impl Trace {
    /// Makes the call's span the parent that `headers` name, so that a failover or a queued
    /// delivery of the same request comes under it.
    #[inline]
    pub fn begin(headers: &mut HeaderMap) -> Option<Arc<Self>> {
        TRACER.get()?.begin(headers)
    }

    /// For a request that must not be changed.
    pub fn begin_unseen(headers: &HeaderMap) -> Option<Arc<Self>> {
        TRACER.get()?.begin(&mut headers.clone())
    }

    pub fn describe_call(&self, describe: impl FnOnce(&mut Span)) {
        describe(&mut self.spans.lock().call);
    }

    pub fn begin_attempt(&self) {
        self.end_attempt();
        let Spans { call, attempt } = &mut *self.spans.lock();
        *attempt = Some(call.child());
    }

    pub fn describe_attempt(&self, describe: impl FnOnce(&mut Span)) {
        if let Some(attempt) = &mut self.spans.lock().attempt {
            describe(attempt);
        }
    }

    /// Names the attempt's span as the parent, in the `headers` that go to the provider.
    pub fn propagate(&self, headers: &mut HeaderMap) {
        self.describe_attempt(|span| _ = headers.insert(&TRACEPARENT, span.context.header()));
    }

    pub fn end_attempt(&self) {
        let attempt = self.spans.lock().attempt.take();
        attempt.into_iter().for_each(|attempt| self.queue.add(attempt.ended()));
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.end_attempt();
        self.queue.add(self.spans.get_mut().call.clone().ended());
    }
}

impl Tracer {
    fn begin(&'static self, headers: &mut HeaderMap) -> Option<Arc<Trace>> {
        let parent = SpanContext::read(headers);
        let context = parent.map_or_else(SpanContext::root, SpanContext::child);
        if !self.sampler.samples(parent, context.trace) {
            return None;
        }
        if parent.is_none() {
            headers.remove(&TRACESTATE);
        }
        headers.insert(&TRACEPARENT, context.header());
        let call = Span {
            context,
            parent: parent.map(|parent| parent.span),
            state: context::state(headers),
            kind: SpanKind::Server,
            name: String::new(),
            start: SystemTime::now(),
            end: None,
            attributes: Vec::new(),
            failed: false,
            has_result: false,
        };
        Some(Arc::new(Trace { queue: &self.queue, spans: Spans { call, attempt: None }.into() }))
    }
}

impl Span {
    pub fn name(&mut self, name: String) {
        self.name = name;
    }

    /// Replaces any earlier value. `None` changes nothing.
    pub fn set(&mut self, key: &'static str, value: Option<impl Into<Attribute>>) {
        let Some(value) = value else { return };
        self.attributes.retain(|(other, _)| *other != key);
        self.attributes.push((key, value.into()));
    }

    /// `error` is the kind of failure, if the result counts as one.
    pub fn conclude(&mut self, error: Option<String>) {
        (self.has_result, self.failed) = (true, error.is_some());
        self.set("error.type", error);
    }

    /// It starts with the attributes that its parent has so far.
    fn child(&self) -> Self {
        Self {
            context: self.context.child(),
            parent: Some(self.context.span),
            kind: SpanKind::Client,
            start: SystemTime::now(),
            ..self.clone()
        }
    }

    fn ended(mut self) -> Self {
        self.set("seawall.cancelled", (!self.has_result).then_some(true));
        Self { end: Some(SystemTime::now().max(self.start)), ..self }
    }
}

impl From<&'static str> for Attribute {
    fn from(text: &'static str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Attribute {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

impl From<u32> for Attribute {
    fn from(number: u32) -> Self {
        Self::Number(number)
    }
}

impl From<bool> for Attribute {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}
