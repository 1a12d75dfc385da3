//! The proxy as a [`tower::Service`]: a request in, a response out, whatever carries them.

use std::{
    convert::Infallible,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::{Request, Response, Version, request::Parts};
use hyper::body::Incoming;

use super::seats::{self, TIME_TO_GROW};
use crate::{
    durable::{self, Durable, queue},
    proxy::{
        Body, Call, Code, EarlyHead, Port, ProxyError, browser, intake, observe, pipeline, repeats,
        report::HungUp, response::respond,
    },
    util::memory::Promise,
};

/// Serves the requests of one connection. Dropping a call's future cancels the call.
#[derive(Clone)]
pub struct ProxyService(Arc<Endpoint>);

/// Marks a request whose connection has a seat for it.
#[derive(Clone)]
pub(super) struct Seated;

struct Endpoint {
    durable: Arc<Durable>,
    port: Port,
    over_limit: bool,
}

impl ProxyService {
    /// With `over_limit`, every call is told that there are too many connections.
    pub fn new(durable: Arc<Durable>, port: Port, over_limit: bool) -> Self {
        Self(Arc::new(Endpoint { durable, port, over_limit }))
    }
}

impl tower::Service<Request<Incoming>> for ProxyService {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    /// Always ready: admission needs the request, so it happens inside the call, with a deadline.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Incoming>) -> Self::Future {
        let (endpoint, (head, body)) = (Arc::clone(&self.0), request.into_parts());
        let origin =
            browser::allowed_origin(&head, &endpoint.durable.proxy.snapshot().policy.allow);
        Box::pin(async move {
            let mut response = match origin.as_ref().and_then(|_| browser::preflight(&head)) {
                Some(preflight) => preflight,
                None if queue::is_status_path(head.uri.path()) => {
                    Box::pin(endpoint.durable.job_status(&endpoint.port, head)).await
                }
                None if seats::is_plentiful(|| endpoint.durable.proxy.workload.open()) => {
                    endpoint.forward(head, body, false).await
                }
                None => Box::pin(endpoint.forward_when_seated(head, body)).await,
            };
            if let Some(origin) = origin {
                browser::add_cors_headers(response.headers_mut(), origin);
            }
            Ok(response)
        })
    }
}

pub(super) fn too_many_connections() -> ProxyError {
    Code::Overloaded.because("seawall has as many connections as limits.connections allows.")
}

impl Endpoint {
    /// The response carries any seat, for the connection to hold until the body has gone.
    async fn forward_when_seated(self: Arc<Self>, head: Parts, body: Incoming) -> Response<Body> {
        let (mut seat, mut is_refused) = (None, false);
        if !self.over_limit
            && head.extensions.get::<Seated>().is_none()
            && !seats::has_room()
            && let Some(call) = intake::preview(&self.durable.proxy, &self.port, head.clone())
        {
            // Over HTTP/2, part of its body comes whether or not it is read.
            let unread = if head.version == Version::HTTP_2 { seats::stream_window() } else { 0 };
            let waiting = pin!(seats::wait_as_call(&call, true));
            seat = Promise::new(unread as usize).during(TIME_TO_GROW, waiting).await;
            is_refused = seat.is_none();
        }
        let promise = (!is_refused).then(seats::promise_call);
        let answer = Box::pin(self.forward(head, body, is_refused));
        let Some(promise) = promise else { return answer.await };
        let mut response = promise.during(TIME_TO_GROW, answer).await;
        if let Some(seat) = seat {
            response.extensions_mut().insert(Arc::new(seat));
        }
        response
    }

    async fn forward(
        self: Arc<Self>,
        head: Parts,
        body: Incoming,
        is_refused: bool,
    ) -> Response<Body> {
        let Self { durable, port, over_limit } = &*self;
        let no_room = over_limit.then(too_many_connections).or(is_refused.then(seats::no_room));
        let mut call = match intake::receive(&durable.proxy, port, head, body, no_room).await {
            Ok(call) => call,
            Err(response) => return response,
        };
        if call.is_observed() {
            return Box::pin(observe::pass(&durable.proxy, port, call, durable::write_key)).await;
        }
        match EarlyHead::attach(&mut call) {
            Some(early) => early.race(Box::pin(self.answer(call))).await,
            None => self.answer(call).await,
        }
    }

    async fn answer(self: Arc<Self>, mut call: Box<Call>) -> Response<Body> {
        let Self { durable, port, .. } = &*self;
        if let Some(repeat) = repeats::hold_or_watch(&mut call) {
            if repeat.is_stand_in {
                durable.list_interrupted(&call, None);
            }
            let outcome = Box::pin(repeat.answer(&call)).await;
            respond(&call, port, outcome).await
        } else if Durable::concerns(&call) {
            let call = Durable::share(*call);
            let hung_up = HungUp::unless_answered(&call);
            let outcome = Box::pin(durable.run(&call)).await;
            hung_up.answered();
            respond(&call, port, outcome).await
        } else {
            let hung_up = HungUp::unless_answered(&call);
            let watch = durable.watch(&call);
            let outcome = pipeline::run(&durable.proxy, &call).await;
            watch.end(&outcome);
            hung_up.answered();
            respond(&call, port, outcome).await
        }
    }
}
