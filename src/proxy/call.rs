//! One call, apart from the connection that brought it.

use std::{
    borrow::Cow,
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method, Request,
    header::HOST,
    uri::{Authority, PathAndQuery},
};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    EarlyHead, LiveRoute, Priority, Proxy, ReplayBody, admission::Charge, headers, relay::Names,
    repeats::WatchedWrite, report, settle::CallSettling, tunnel::Upgrade,
};
use crate::{
    classify::{Outline, RequestView},
    policy::{Effect, Selector},
    resend::{self, Destination, SendHistory, SendResult},
    store::{JobId, Time},
    telemetry::trace::Trace,
    upstream::{Pool, RequestBody},
    util::Digest,
};

/// The most that `http::Uri` holds.
const MAX_TARGET: usize = u16::MAX as usize - 1;

static MODEL: LazyLock<Option<Selector>> = LazyLock::new(|| "json.model".parse().ok());

pub struct Call {
    pub route: Arc<LiveRoute>,
    /// The one of the upstream's `hosts` that the caller named, if any.
    pub host: Option<Authority>,
    pub method: Method,
    /// The path and query, without the prefix that named the upstream.
    pub target: PathAndQuery,
    /// No path followed the prefix, so the call is for the base path itself, as a webhook's is.
    pub is_bare: bool,
    /// What goes to the provider, but for the policy's `headers`.
    pub headers: HeaderMap,
    pub payload: ReplayBody,
    pub id: HeaderValue,
    /// The idempotency key, if the caller sent none and seawall made one.
    pub made_key: Option<HeaderValue>,
    pub priority: Priority,
    /// It is a round of the queue, and nobody waits for it.
    pub is_queued: bool,
    pub began: Instant,
    /// From `seawall-timeout`.
    pub timeout: Option<Duration>,
    /// For the log, from the header that `log.user_id_header` names.
    pub user: Option<HeaderValue>,
    /// For a call that outlives its caller. Once cancelled, the send in flight finishes and no other starts.
    pub abandoned: Option<CancellationToken>,
    /// The `Host` by which the caller reached seawall.
    pub(super) addressed_as: Option<HeaderValue>,
    pub send_hook: Option<Arc<dyn SendHook>>,
    /// Present if the call's repeats are to be held, should it get no answer.
    pub(super) watched: Option<Arc<WatchedWrite>>,
    /// Whether it is a client's own retry of a final failure. Found out only if it fails too.
    pub(super) is_client_retry: OnceLock<bool>,
    /// Present if the caller may get a stream's head before the call is decided.
    pub(super) early_head: Option<Arc<EarlyHead>>,
    /// What a pool's own limits charged for the call, which its members' sends correct.
    pub(super) pool_charge: OnceLock<Arc<Charge>>,
    /// The id under which it is stored, or listed as an unknown outcome.
    pub record: OnceLock<JobId>,
    /// It is a hedge of another call, or that call's part at a spare or at a pool's member.
    pub(super) is_part: bool,
    pub(super) settling: CallSettling,
    /// It is seawall's own read, in search of a lost write.
    pub(super) is_look: bool,
    history: Mutex<SendHistory>,
    is_unanswered: AtomicBool,
    /// The same, shared between a call and its parts once it has any.
    part_is_unanswered: OnceLock<Arc<AtomicBool>>,
    /// How long the provider has spent taking the body, which does not count as the call's time.
    upload_time: Mutex<Duration>,
    pub(super) upgrade: Option<Box<Upgrade>>,
    pub(super) pool: Arc<Pool>,
    pub(super) trace: Option<Arc<Trace>>,
    /// These are kept, since finding each may take a scan of the body.
    effect: OnceLock<Effect>,
    pub(super) names: OnceLock<Box<Names>>,
    /// Shared with the parts of the call that have the same body.
    outline: OnceLock<Arc<Outline>>,
}

/// Lets whoever owns a call note each send somewhere that outlasts the process.
#[async_trait]
pub trait SendHook: Send + Sync {
    /// Called with a connection in hand. To return false, first abandon the call: nothing is sent.
    async fn before_send(&self, call: &Call) -> bool;

    /// Called when a send has failed or was not made after all, before the call waits for anything.
    async fn after_send(&self, call: &Call);
}

impl Call {
    /// Gives the request a correlation id, and an idempotency key if the provider honours one.
    pub fn new(
        proxy: &Proxy,
        route: Arc<LiveRoute>,
        host: Option<Authority>,
        method: Method,
        target: PathAndQuery,
        headers: HeaderMap,
        payload: ReplayBody,
    ) -> Self {
        let mut call = Self::untraced(proxy, route, host, method, target, headers, payload);
        call.begin_trace();
        call
    }

    /// For a call that may never be made, and should then leave no span.
    pub(super) fn untraced(
        proxy: &Proxy,
        route: Arc<LiveRoute>,
        host: Option<Authority>,
        method: Method,
        target: PathAndQuery,
        headers: HeaderMap,
        payload: ReplayBody,
    ) -> Self {
        let pool = match &host {
            Some(host) => proxy.pool_for_host(&route, host),
            None => Arc::clone(&route.pool),
        };
        Self::through(pool, route, host, method, target, headers, payload)
    }

    /// Another request to this call's address, under the same route. Nobody waits for it.
    pub(super) fn beside(
        &self,
        method: Method,
        target: PathAndQuery,
        headers: HeaderMap,
        body: Bytes,
    ) -> Self {
        let (pool, route, host) = (self.pool.clone(), self.route.clone(), self.host.clone());
        Self::through(pool, route, host, method, target, headers, body.into())
    }

    fn through(
        pool: Arc<Pool>,
        route: Arc<LiveRoute>,
        host: Option<Authority>,
        method: Method,
        target: PathAndQuery,
        mut headers: HeaderMap,
        payload: ReplayBody,
    ) -> Self {
        let is_enforced = route.shadow.is_none();
        let id = match is_enforced {
            true => headers::ensure_correlation_id(&mut headers),
            false => headers::correlation_id(headers.get(&headers::CORRELATION_ID)),
        };
        let keys = resend::provider_keys(&route.policy).filter(|_| is_enforced);
        let made_key = keys.and_then(|keys| {
            let wanted = route.policy.effect_of(&method) == Effect::Write
                && headers.get(&keys.header).is_none_or(HeaderValue::is_empty);
            let key = wanted.then(headers::unique_key)?;
            headers.insert(&keys.header, key.clone());
            Some(key)
        });
        let addressed_as = headers.insert(HOST, pool.host().clone());
        Self {
            addressed_as,
            route,
            host,
            method,
            target,
            is_bare: false,
            headers,
            payload,
            id,
            made_key,
            priority: Priority::Normal,
            is_queued: false,
            began: Instant::now(),
            timeout: None,
            user: None,
            abandoned: None,
            send_hook: None,
            watched: None,
            is_client_retry: OnceLock::new(),
            early_head: None,
            pool_charge: OnceLock::new(),
            record: OnceLock::new(),
            is_part: false,
            settling: CallSettling::default(),
            is_look: false,
            history: Mutex::default(),
            is_unanswered: AtomicBool::new(false),
            part_is_unanswered: OnceLock::new(),
            upload_time: Mutex::default(),
            upgrade: None,
            pool,
            trace: None,
            effect: OnceLock::new(),
            names: OnceLock::new(),
            outline: OnceLock::new(),
        }
    }

    pub(super) fn begin_trace(&mut self) {
        self.trace = match self.is_observed() {
            false => Trace::begin(&mut self.headers),
            true => Trace::begin_unseen(&self.headers),
        };
        self.trace.iter().for_each(|it| report::began(it, &self.route, &self.method, &self.id));
    }

    /// Makes this call's attempts spans of the call that it is a part of.
    pub(super) fn share_trace(&mut self, origin: &Self) {
        self.trace.clone_from(&origin.trace);
    }

    /// A call of its own that asks the same of the same upstream.
    pub(super) fn copy(&self, proxy: &Proxy) -> Self {
        self.copy_on(proxy, Arc::clone(&self.route))
    }

    pub(super) fn copy_on(&self, proxy: &Proxy, route: Arc<LiveRoute>) -> Self {
        let (host, method) = (self.host.clone(), self.method.clone());
        let (target, headers) = (self.target.clone(), self.headers.clone());
        let mut copy =
            Self::untraced(proxy, route, host, method, target, headers, self.payload.share());
        copy.inherit(self);
        copy
    }

    /// Takes on what stays the same wherever `origin` is sent.
    pub(super) fn inherit(&mut self, origin: &Self) {
        (self.priority, self.user) = (origin.priority, origin.user.clone());
        (self.abandoned, self.send_hook) = (origin.abandoned.clone(), origin.send_hook.clone());
        (self.watched, self.is_bare) = (origin.watched.clone(), origin.is_bare);
        self.settling = CallSettling::of_relayed(&origin.settling);
        self.early_head = origin.early_head.clone();
        self.is_client_retry = origin.is_client_retry.clone();
        if self.is_of_pool() {
            self.pool_charge = origin.pool_charge.clone();
        }
        let body = |call: &Self| call.payload.bytes().map(|bytes| bytes.as_ptr_range());
        if let Some(outline) = origin.outline().filter(|_| body(self) == body(origin)) {
            self.outline = Arc::clone(outline).into();
        }
        self.is_part = true;
        self.part_is_unanswered =
            origin.part_is_unanswered.get_or_init(Arc::default).clone().into();
        self.resume(origin.history());
    }

    /// The call's time starts when its body is in: a slow upload is not the provider's doing.
    pub(super) fn set_payload(&mut self, payload: ReplayBody) {
        self.payload = payload;
        (self.effect, self.names, self.outline) = Default::default();
        self.began = Instant::now();
    }

    pub fn view(&self) -> RequestView<'_> {
        let body = self.payload.bytes().map(|bytes| &bytes[..]);
        RequestView::new(&self.route.policy, &self.method, &self.target, &self.headers, body)
            .with_outline(self.outline().map(Arc::as_ref))
    }

    fn outline(&self) -> Option<&Arc<Outline>> {
        let body = self.payload.bytes().filter(|bytes| !bytes.is_empty());
        body.map(|_| self.outline.get_or_init(Arc::default))
    }

    /// Whose call this is or may be, to which address and by which method. Answers that seawall keeps are
    /// keyed under it, so that none crosses to another caller.
    pub fn identity(&self, view: &RequestView) -> Digest {
        let target = self.pool.target();
        let (upstream, address) = (&*self.route.upstream.name, target.authority.as_str());
        let (base, slash) = (&target.base_path, if self.is_bare { "" } else { "/" });
        let parts = [upstream, address, base, slash, self.host_name(), self.method.as_str()];
        let known = Digest::of(parts.map(str::as_bytes)).and(&view.credential().0.to_le_bytes());
        known.mix(view.doubts())
    }

    pub fn effect(&self) -> Effect {
        if !RequestView::effect_needs_body(&self.route.policy, &self.method, &self.target) {
            return self.route.policy.effect_of(&self.method);
        }
        *self.effect.get_or_init(|| self.view().effect())
    }

    pub(super) fn model(&self) -> Option<Cow<'_, [u8]>> {
        MODEL.as_ref().and_then(|model| self.view().get(model))
    }

    /// Whether it is a member's part of a call to a pool.
    pub(super) fn is_of_pool(&self) -> bool {
        self.route.is_in_pool
    }

    pub fn repeat_is_harmless(&self) -> bool {
        resend::repeat_is_harmless(&self.route.policy, self.effect())
    }

    pub fn destination(&self) -> Destination<'_> {
        Destination {
            upstream: &self.route.upstream.name,
            address: self.pool.target().authority.as_str(),
            route: &self.route.policy,
            effect: self.effect(),
            headers: &self.headers,
        }
    }

    pub fn history(&self) -> SendHistory {
        self.history.lock().clone()
    }

    /// Takes over from the sends of an earlier round, or of another upstream.
    pub fn resume(&mut self, history: SendHistory) {
        // The provider would take a repeat under a new key for a new call.
        if self.made_key.is_some()
            && let Some(key) = history.key_at(&self.route.upstream.name)
            && let Some(keys) = resend::provider_keys(&self.route.policy)
        {
            self.headers.insert(&keys.header, key.clone());
            self.made_key = Some(key);
        }
        self.set_history(history);
    }

    pub(super) fn set_history(&self, history: SendHistory) {
        *self.history.lock() = history;
    }

    pub(super) fn record_send(&self, result: SendResult) {
        self.history.lock().record(&self.destination(), result);
    }

    /// Whether the latest send may have been carried out, and has had no answer so far.
    pub(super) fn set_unanswered(&self, is_unanswered: bool) {
        self.watched.iter().for_each(|write| write.set_unanswered(is_unanswered));
        let shared = self.part_is_unanswered.get().filter(|_| self.is_part);
        shared.map_or(&self.is_unanswered, |shared| shared).store(is_unanswered, Relaxed);
    }

    /// Whether it may have had an effect, were it to end here and now.
    pub fn may_have_happened(&self) -> bool {
        let is_unanswered = self.is_unanswered.load(Relaxed)
            || self.part_is_unanswered.get().is_some_and(|shared| shared.load(Relaxed));
        is_unanswered && self.effect() != Effect::None || self.history.lock().is_unknown()
    }

    /// Made on first use, so it may be asked for before anything is stored or listed.
    pub fn record_id(&self) -> JobId {
        *self.record.get_or_init(|| JobId::new(Time::now()))
    }

    /// Whether it is a round of the queue, or a part of one.
    pub fn is_round(&self) -> bool {
        self.send_hook.is_some()
    }

    /// The idempotency key, whoever honours it. One of absurd length is not worth keeping.
    pub fn key_text(&self) -> Option<&str> {
        const MAX_KEY_TEXT: usize = 512;
        let key = self.headers.get(&self.route.policy.idempotency.as_ref()?.header)?;
        str::from_utf8(key.as_bytes()).ok().filter(|key| (1..=MAX_KEY_TEXT).contains(&key.len()))
    }

    /// Such a call gains no header of seawall's, and goes to [`super::observe`].
    pub fn is_observed(&self) -> bool {
        self.route.shadow.is_some()
    }

    pub fn is_upgrade(&self) -> bool {
        self.upgrade.is_some()
    }

    pub fn host_name(&self) -> &str {
        self.host.as_ref().map_or("", Authority::as_str)
    }

    /// What followed the prefix, as the caller wrote it.
    pub fn rest(&self) -> &str {
        &self.target.as_str()[usize::from(self.is_bare)..]
    }

    /// Whether the base path and the call's own make a URI together. If not, it must not be sent.
    pub(super) fn fits_base_path(&self) -> bool {
        self.pool.target().base_path.len() + self.target.as_str().len() <= MAX_TARGET
    }

    fn time_allowed(&self) -> Duration {
        let total = self.route.policy.timeout.total;
        self.timeout.map_or(total, |timeout| timeout.min(total))
    }

    pub(super) fn add_upload_time(&self, time: Duration) {
        *self.upload_time.lock() += time;
    }

    pub fn deadline(&self) -> Instant {
        self.began + *self.upload_time.lock() + self.time_allowed()
    }

    pub fn last_start(&self) -> Instant {
        self.last_start_of(self.effect())
    }

    pub(super) fn last_start_of(&self, effect: Effect) -> Instant {
        let time = resend::time_to_start(&self.route.policy, effect, self.time_allowed());
        self.began + *self.upload_time.lock() + time
    }

    /// How long the caller's SDK says that it will wait to hear anything.
    pub(super) fn patience(&self) -> Option<Duration> {
        let stated = self.route.policy.throttle.patience_from.iter().filter_map(|name| {
            let seconds: f64 = self.headers.get(name)?.to_str().ok()?.parse().ok()?;
            // SDKs round down to whole seconds, so 0 is some part of one.
            Duration::try_from_secs_f64(if seconds == 0.0 { 1.0 } else { seconds }).ok()
        });
        stated.min()
    }

    /// When waiting, in line or for a retry, stops being of use to the caller.
    pub(super) fn wait_until(&self) -> Instant {
        let heard_at = self.early_head.as_ref().and_then(|early| early.last_passed());
        let patience =
            self.patience().and_then(|it| heard_at.unwrap_or(self.began).checked_add(it));
        // In a long line, every call would otherwise get its turn just too late to be answered.
        let for_the_answer = self.route.answer_time.with_margin().min(self.time_allowed() / 2);
        let last = self.last_start().min(self.deadline() - for_the_answer);
        patience.map_or(last, |end| end.min(last))
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.abandoned.as_ref().is_some_and(CancellationToken::is_cancelled)
    }

    /// Waits for something, or gives `None` as soon as the call is abandoned.
    pub async fn wait_for<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        let _waiting = (self.route.state.waiting.count(), self.payload.count_as_held_up(self));
        match &self.abandoned {
            Some(token) => token.run_until_cancelled(wait).await,
            None => Some(wait.await),
        }
    }

    /// The request for one attempt, which is about to be sent.
    pub(super) fn request(&self) -> Request<RequestBody> {
        self.set_unanswered(true);
        self.watched.iter().for_each(|write| write.note_on_wire());
        let mut request = Request::new(self.payload.body());
        *request.method_mut() = self.method.clone();
        let base = &self.pool.target().base_path;
        let joined = (!base.is_empty()).then(|| [base, self.rest()].concat().try_into().ok());
        *request.uri_mut() = joined.flatten().unwrap_or_else(|| self.target.clone().into());

        let headers = request.headers_mut();
        *headers = self.headers.clone();
        for (name, value) in self.route.policy.headers.iter() {
            headers.insert(name, value.clone());
        }
        self.payload.frame(&self.method, headers);
        if let Some(trace) = self.trace.as_ref().filter(|_| !self.is_observed()) {
            trace.propagate(headers);
        }
        if self.upgrade.is_some() {
            headers::set_websocket_upgrade(headers);
        }
        request
    }
}
