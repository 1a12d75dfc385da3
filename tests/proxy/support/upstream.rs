//! An upstream that follows a script, and records what it saw and when.

use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use http::HeaderMap;
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpSocket},
    sync::{Notify, mpsc, watch},
};
use tokio_rustls::TlsAcceptor;

use super::*;

/// A request, as the upstream got it.
#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    /// The path and query.
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
    pub at: Instant,
    /// Counted from 0, in the order accepted.
    pub connection: usize,
}

impl Seen {
    pub fn header(&self, name: &str) -> Option<&str> {
        only(&self.headers, name)
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

/// A call that has reached a [`hold`], and now does what the test tells it.
pub struct Held {
    pub request: Seen,
    cues: mpsc::UnboundedSender<Reply>,
}

impl Held {
    pub fn send(&self, reply: Reply) {
        let _ = self.cues.send(reply);
    }

    /// Resolves when seawall has given the call up.
    pub async fn abandoned(&self) {
        soon("seawall to hang up", self.cues.closed()).await;
    }
}

type Script = Box<dyn FnMut(&Seen) -> Reply + Send>;

pub struct Upstream {
    pub address: SocketAddr,
    /// Bound but not listening: it refuses connections, and nobody else can take the port.
    dormant: Mutex<Option<TcpSocket>>,
    held: tokio::sync::Mutex<mpsc::UnboundedReceiver<Held>>,
    pub(super) stage: Arc<Stage>,
}

/// What an upstream shares with its connections.
pub struct Stage {
    script: Mutex<Script>,
    seen: watch::Sender<Vec<Seen>>,
    held: mpsc::UnboundedSender<Held>,
    reading: watch::Sender<bool>,
    /// Bytes a second, or 0 for no limit.
    read_rate: AtomicUsize,
    connections: AtomicUsize,
    disconnect: Notify,
    tls: Mutex<Option<TlsAcceptor>>,
    http2_streams: Mutex<Option<u32>>,
}

impl Upstream {
    /// Refuses connections until [`Upstream::come_up`], and then answers 200.
    pub fn down() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let (sender, receiver) = mpsc::unbounded_channel();
        let stage = Stage {
            script: Mutex::new(Box::new(|_| status(200))),
            seen: watch::Sender::default(),
            held: sender,
            reading: watch::Sender::new(true),
            read_rate: AtomicUsize::new(0),
            connections: AtomicUsize::new(0),
            disconnect: Notify::new(),
            tls: Mutex::default(),
            http2_streams: Mutex::default(),
        };
        Self {
            address: socket.local_addr().unwrap(),
            dormant: Mutex::new(Some(socket)),
            held: receiver.into(),
            stage: Arc::new(stage),
        }
    }

    pub fn come_up(&self) {
        let listener = self.dormant.lock().take().unwrap().listen(1024).unwrap();
        tokio::spawn(self.stage.clone().accept(listener));
    }

    pub fn with(script: impl FnMut(&Seen) -> Reply + Send + 'static) -> Self {
        let upstream = Self::down();
        upstream.script(script);
        upstream.come_up();
        upstream
    }

    pub fn always(reply: Reply) -> Self {
        Self::in_turn([reply])
    }

    /// The last reply repeats.
    pub fn in_turn(replies: impl IntoIterator<Item = Reply>) -> Self {
        Self::with(turns(replies))
    }

    /// Replaces the script. The last reply repeats.
    pub fn now(&self, replies: impl IntoIterator<Item = Reply>) {
        self.script(turns(replies));
    }

    pub fn script(&self, script: impl FnMut(&Seen) -> Reply + Send + 'static) {
        *self.stage.script.lock() = Box::new(script);
    }

    pub fn tls(self, config: rustls::ServerConfig) -> Self {
        *self.stage.tls.lock() = Some(Arc::new(config).into());
        self
    }

    /// Speaks only HTTP/2, with this many streams at once on a connection.
    pub fn http2(self, streams: u32) -> Self {
        *self.stage.http2_streams.lock() = Some(streams);
        self
    }

    /// While false, HTTP/1.1 request bodies are left unread.
    pub fn set_reading(&self, reading: bool) {
        self.stage.reading.send_replace(reading);
    }

    /// Reads request bodies no faster than this.
    pub fn read_at(&self, bytes_per_second: usize) {
        self.stage.read_rate.store(bytes_per_second, SeqCst);
    }

    /// Closes every connection that is open now.
    pub async fn disconnect(&self) {
        self.stage.disconnect.notify_waiters();
        tokio::task::yield_now().await;
    }

    pub fn url(&self) -> String {
        let scheme = if self.stage.tls.lock().is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.address)
    }

    /// The requests that were read whole.
    pub fn seen(&self) -> Vec<Seen> {
        self.stage.seen.borrow().clone()
    }

    pub fn count(&self) -> usize {
        self.stage.seen.borrow().len()
    }

    pub fn last(&self) -> Seen {
        self.stage.seen.borrow().last().expect("the upstream saw no request").clone()
    }

    pub fn targets(&self) -> Vec<String> {
        self.seen().into_iter().map(|request| request.target).collect()
    }

    /// The time from each request to the next.
    pub fn gaps(&self) -> Vec<Duration> {
        self.seen().windows(2).map(|pair| pair[1].at - pair[0].at).collect()
    }

    pub fn connections(&self) -> usize {
        self.stage.connections.load(SeqCst)
    }

    /// Waits until this many requests have come.
    pub async fn has_seen(&self, count: usize) {
        let mut seen = self.stage.seen.subscribe();
        soon(&format!("request {count}"), seen.wait_for(|seen| seen.len() >= count)).await.unwrap();
    }

    /// Waits for the next call that reaches a [`hold`].
    pub async fn held(&self) -> Held {
        soon("a call to reach the upstream", self.held.lock().await.recv()).await.unwrap()
    }
}

fn turns(replies: impl IntoIterator<Item = Reply>) -> impl FnMut(&Seen) -> Reply + 'static {
    let mut replies: VecDeque<_> = replies.into_iter().collect();
    move |_| if replies.len() > 1 { replies.pop_front().unwrap() } else { replies[0].clone() }
}

impl Stage {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        while let Ok((socket, _)) = listener.accept().await {
            let _ = socket.set_nodelay(true);
            self.take_on(socket);
        }
    }

    pub(super) fn take_on(self: &Arc<Self>, socket: impl Socket + 'static) {
        let (stage, connection) = (self.clone(), self.connections.fetch_add(1, SeqCst));
        tokio::spawn(async move {
            tokio::select! {
                _ = stage.serve(socket, connection) => {}
                () = stage.disconnect.notified() => {}
            }
        });
    }

    async fn serve(
        self: &Arc<Self>,
        socket: impl Socket + 'static,
        connection: usize,
    ) -> io::Result<()> {
        let (tls, http2_streams) = (self.tls.lock().clone(), *self.http2_streams.lock());
        let socket: Box<dyn Socket> = match tls {
            Some(acceptor) => Box::new(acceptor.accept(socket).await?),
            None => Box::new(socket),
        };
        match http2_streams {
            Some(streams) => serve_http2(self, socket, connection, streams).await,
            None => self.serve_http1(Wire::new(socket), connection).await,
        }
    }

    async fn serve_http1(&self, mut wire: Wire, connection: usize) -> io::Result<()> {
        loop {
            let (line, headers) = wire.head().await?;
            let at = Instant::now();
            let mut words = line.split(' ').map(String::from);
            let (method, target) = (words.next().unwrap(), words.next().unwrap());
            let _ = self.reading.subscribe().wait_for(|reading| *reading).await;
            wire.framing = Framing::of(&headers).unwrap_or(Framing::Length(0));
            let mut body = Vec::new();
            while let Some(piece) = wire.piece().await? {
                body.extend_from_slice(&piece);
                self.pace(at, body.len()).await;
            }
            let (body, trailers) = (body.into(), std::mem::take(&mut wire.trailers));
            let request = Seen { method, target, headers, body, trailers, at, connection };
            self.play(request, &mut wire).await?;
        }
    }

    /// Waits until a body that began at `at` may have come this far.
    pub async fn pace(&self, at: Instant, read: usize) {
        if let Some(millis) = (1000 * read).checked_div(self.read_rate.load(SeqCst)) {
            tokio::time::sleep_until(at + ms(millis as u64)).await;
        }
    }

    /// Records a request, and answers it by the script. An error ends the connection or stream.
    pub async fn play(&self, request: Seen, link: &mut impl Link) -> io::Result<()> {
        let mut steps = VecDeque::from(self.script.lock()(&request).0);
        self.seen.send_modify(|seen| seen.push(request.clone()));
        let (cue, mut cues) = mpsc::unbounded_channel();
        let (mut holding, mut answered) = (false, false);
        loop {
            match steps.pop_front() {
                Some(Step::Wait(time)) => sleep(time).await,
                Some(Step::Hold) => {
                    holding = true;
                    let _ = self.held.send(Held { request: request.clone(), cues: cue.clone() });
                }
                Some(step) => {
                    answered |= matches!(step, Step::Head { body: Some(_), .. } | Step::End { .. });
                    link.perform(step).await?;
                }
                None if answered || !holding => return Ok(()),
                None => tokio::select! {
                    Some(reply) = cues.recv() => steps.extend(reply.0),
                    () = link.abandoned() => return Err(io::ErrorKind::BrokenPipe.into()),
                },
            }
        }
    }
}

/// The way back to seawall, in either version of HTTP.
pub trait Link {
    async fn perform(&mut self, step: Step) -> io::Result<()>;
    async fn abandoned(&mut self);
}

impl Link for Wire {
    async fn perform(&mut self, step: Step) -> io::Result<()> {
        match step {
            Step::Head { status, mut headers, body } => {
                headers.push(match &body {
                    Some(body) => ("content-length".into(), body.len().to_string()),
                    None => ("transfer-encoding".into(), "chunked".into()),
                });
                let head = encode_head(&format!("HTTP/1.1 {status} Scripted"), &headers);
                self.write([head.as_bytes(), &body.unwrap_or_default()].concat()).await
            }
            Step::Chunk(data) => self.write(encode_chunk(&data)).await,
            Step::End { trailers } => self.write(encode_head("0", &trailers)).await,
            Step::Raw(bytes) => self.write(bytes).await,
            Step::Echo => loop {
                let bytes = self.up_to(usize::MAX).await?;
                self.write(bytes).await?;
            },
            Step::Close => Err(io::ErrorKind::ConnectionAborted.into()),
            Step::Reset => {
                self.spoil();
                Err(io::ErrorKind::ConnectionReset.into())
            }
            Step::Wait(_) | Step::Hold => unreachable!("the stage takes these steps itself"),
        }
    }

    async fn abandoned(&mut self) {
        self.closed().await;
    }
}
