//! A provider that fails in every way, and writes down what reached it.

use std::{io, sync::Arc, time::Duration};

use async_trait::async_trait;
use fastrand::Rng;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream, duplex},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::millis;
use crate::{
    policy::Target,
    upstream::{BoxError, Dial, Dialed, Protocols},
};

/// Every whole body ends with this.
pub const END: &str = "[DONE]\n\n";

pub const TURN: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    Succeed,
    SucceedAndClose,
    Stream,
    Fail,
    FailUnprocessed,
    Throttle(Option<Duration>),
    Refuse,
    Hang,
    Close,
    CutBody,
    CutStream,
    EndStreamEarly,
    StallStream,
    StreamAnError,
}

#[derive(Clone, Debug)]
pub struct Arrival {
    pub at: Instant,
    pub spare: bool,
    pub call: usize,
    pub copy: usize,
    /// The process that sent it.
    pub life: usize,
    pub credential: String,
    pub key: String,
    pub body: String,
    pub act: Act,
    pub carried_out: bool,
    /// When the wait for an answer ended, and whether seawall was still there to get it.
    pub ended: Option<(Instant, bool)>,
}

/// Which the provider has. The narrower kinds make calls wait and go again.
#[derive(Clone, Copy, Debug)]
pub enum Faults {
    All,
    /// Lost replies, and calls that are turned away.
    Passing,
    Unprocessed,
    /// Writes of unknown outcome, many of which were not carried out.
    Ambiguous,
    /// Few of any kind, but it takes one call in each `TURN`, and queues the rest.
    Overload,
}

pub struct Provider(Mutex<State>);

struct State {
    rng: Rng,
    fault_rate: f64,
    faults: Faults,
    next_turn: Instant,
    started: Instant,
    /// The primary, and the spare.
    honours_keys: [bool; 2],
    arrivals: Vec<Arrival>,
}

struct Line {
    provider: Arc<Provider>,
    spare: bool,
    life: usize,
    killed: CancellationToken,
}

impl State {
    /// A provider that honours a key acts once under it, and does not then refuse what it has done.
    fn receive(&mut self, mut arrival: Arrival) -> (usize, Arrival) {
        let is_same = |it: &Arrival| {
            (it.call, it.spare, &it.key) == (arrival.call, arrival.spare, &arrival.key)
        };
        let is_repeat = self.honours_keys[usize::from(arrival.spare)]
            && !arrival.key.is_empty()
            && self.arrivals.iter().any(|it| it.carried_out && is_same(it));
        if is_repeat && arrival.act == Act::Refuse {
            arrival.act = Act::Succeed;
        }
        let has_effect =
            arrival.act.may_have_had_effect() && (arrival.act != Act::Fail || self.rng.bool());
        arrival.carried_out = has_effect && !is_repeat;
        self.arrivals.push(arrival.clone());
        (self.arrivals.len() - 1, arrival)
    }

    /// The id of the record that an arrival made, or that the first under its key did.
    fn record_of(&self, index: usize) -> usize {
        let own = &self.arrivals[index];
        let made_it = |it: &Arrival| {
            it.carried_out && (it.call, it.spare, &it.key) == (own.call, own.spare, &own.key)
        };
        self.arrivals[..=index].iter().rposition(made_it).unwrap_or(index)
    }

    /// The answer to a look. Each record shows after a lag of its own, and is dated in seconds.
    fn list(&mut self, credential: &str) -> String {
        if self.rng.f64() < self.fault_rate / 3.0 {
            return sized(self.rng.choice([403, 429, 500, 500]).unwrap(), "", "{}");
        }
        let second = |at: Instant| 1_500_000_000 + (at - self.started).as_secs();
        let records = self.arrivals.iter().enumerate().filter_map(|(id, it)| {
            let is_listed =
                it.at.elapsed() >= Duration::from_millis([0, 300, 1500, 5000, 9000][id % 5]);
            (is_listed && it.carried_out && !it.spare && it.credential == credential)
                .then_some(())?;
            let mut record: serde_json::Value = it.body.parse().unwrap();
            (record["id"], record["at"]) = (id.into(), second(it.at).into());
            Some(record)
        });
        let now = std::time::UNIX_EPOCH + Duration::from_secs(second(Instant::now()));
        let date = format!("date: {}\r\n", httpdate::fmt_http_date(now));
        sized(200, &date, &serde_json::Value::from_iter(records).to_string())
    }
}

impl Arrival {
    /// Whether it was waiting for the head of its answer then.
    pub fn is_open_at(&self, time: Instant) -> bool {
        self.at <= time && self.ended.is_none_or(|(end, _)| end > time)
    }
}

impl Act {
    pub fn may_have_had_effect(self) -> bool {
        !matches!(self, Self::FailUnprocessed | Self::Throttle(_) | Self::Refuse)
    }
}

impl Provider {
    pub fn new(mut rng: Rng, faults: Faults, honours_keys: [bool; 2]) -> Arc<Self> {
        let fault_rate = match faults {
            Faults::Overload => 0.02,
            _ => rng.choice([0.1, 0.5, 0.9]).unwrap(),
        };
        let state = State {
            rng,
            fault_rate,
            faults,
            next_turn: Instant::now(),
            started: Instant::now(),
            honours_keys,
            arrivals: Vec::new(),
        };
        Arc::new(Self(Mutex::new(state)))
    }

    pub fn dial(
        self: &Arc<Self>,
        target: &Target,
        life: usize,
        killed: &CancellationToken,
    ) -> Box<dyn Dial> {
        let (spare, killed) = (target.authority == "spare", killed.clone());
        Box::new(Line { provider: Arc::clone(self), spare, life, killed })
    }

    pub fn recover(&self) {
        self.0.lock().fault_rate = 0.0;
    }

    pub fn arrivals(&self) -> Vec<Arrival> {
        self.0.lock().arrivals.clone()
    }

    fn pick(&self) -> (Act, Duration) {
        let State { rng, fault_rate, faults, next_turn, .. } = &mut *self.0.lock();
        if *fault_rate == 0.0 {
            return (Act::Succeed, Duration::ZERO);
        }
        let wait = Some(millis(rng, &[100, 1000, 5000, 100_000]));
        let all = [
            Act::Fail,
            Act::Fail,
            Act::FailUnprocessed,
            Act::Throttle(None),
            Act::Throttle(wait),
            Act::Throttle(wait),
            Act::Refuse,
            Act::Hang,
            Act::Close,
            Act::CutBody,
            Act::CutStream,
            Act::EndStreamEarly,
            Act::StallStream,
            Act::StreamAnError,
        ];
        let good = [Act::Succeed, Act::Succeed, Act::SucceedAndClose, Act::Stream];
        let busy = [Act::Close, Act::FailUnprocessed, Act::Throttle(wait), Act::Throttle(wait)];
        let acts: &[Act] = match faults {
            _ if rng.f64() >= *fault_rate => &good,
            Faults::All | Faults::Overload => &all,
            Faults::Ambiguous => &[Act::Fail, Act::Fail, Act::Fail, Act::Close, Act::Hang],
            Faults::Passing => &busy,
            Faults::Unprocessed => &busy[1..],
        };
        if let Faults::Overload = faults {
            *next_turn = Instant::now().max(*next_turn) + TURN;
            return (*rng.choice(acts).unwrap(), *next_turn - Instant::now() + 4 * TURN);
        }
        (*rng.choice(acts).unwrap(), millis(rng, &[0, 0, 7, 153, 911]))
    }

    async fn serve(
        self: Arc<Self>,
        pipe: DuplexStream,
        spare: bool,
        life: usize,
    ) -> io::Result<()> {
        let mut pipe = BufReader::new(pipe);
        while let Some((head, body)) = read_request(&mut pipe).await? {
            if head.starts_with("GET /list") {
                let list = self.0.lock().list(header(&head, "authorization"));
                pipe.write_all(list.as_bytes()).await?;
                continue;
            }
            let (act, delay) = self.pick();
            let (credential, key) =
                (header(&head, "authorization"), header(&head, "idempotency-key"));
            let call = header(&head, "x-call").parse().unwrap();
            let (credential, key) = (credential.to_owned(), key.to_owned());
            let copy = header(&head, "x-correlation-id").parse().unwrap();
            let (at, carried_out, ended) = (Instant::now(), false, None);
            let (index, arrival) = self.0.lock().receive(Arrival {
                at,
                spare,
                call,
                copy,
                life,
                credential,
                key,
                body,
                act,
                carried_out,
                ended,
            });
            let id = self.0.lock().record_of(index);
            let delay = if act == Act::Hang { Duration::MAX } else { delay };
            let gone = timeout(delay, pipe.fill_buf()).await.is_ok();
            self.0.lock().arrivals[index].ended = Some((Instant::now(), !gone));
            if gone || !perform(&mut pipe, &arrival, id).await? {
                break;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Dial for Line {
    async fn dial(&self, _: Protocols) -> Result<Dialed, BoxError> {
        let (delay, refused) = {
            let State { rng, fault_rate, .. } = &mut *self.provider.0.lock();
            let faulty = rng.f64() < *fault_rate / 3.0;
            (millis(rng, if faulty { &[0, 10_000] } else { &[0, 3, 31] }), faulty)
        };
        sleep(delay).await;
        if refused {
            return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
        }
        let (ours, theirs) = duplex(4096);
        let serving = Arc::clone(&self.provider).serve(theirs, self.spare, self.life);
        tokio::spawn(self.killed.clone().run_until_cancelled_owned(serving));
        Ok(Dialed { io: Box::new(ours), http2: false })
    }
}

fn header<'h>(head: &'h str, name: &str) -> &'h str {
    head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap_or_default()
}

async fn read_request(pipe: &mut BufReader<DuplexStream>) -> io::Result<Option<(String, String)>> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if pipe.read_line(&mut head).await? == 0 {
            return Ok(None);
        }
    }
    let mut body = vec![0; header(&head, "content-length").parse().unwrap_or(0)];
    pipe.read_exact(&mut body).await?;
    Ok(Some((head, String::from_utf8(body).unwrap())))
}

fn sized(status: u16, headers: &str, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\n{headers}content-length: {}\r\n\r\n{body}", body.len())
}

/// Says whether the connection stays open.
async fn perform(
    pipe: &mut BufReader<DuplexStream>,
    arrival: &Arrival,
    id: usize,
) -> io::Result<bool> {
    let whose = format!("for <{}>", arrival.credential);
    let error = |code: &str| format!(r#"{{"code":"{code}","note":"{whose}"}}"#);
    let chunk = |text: &str| format!("{:x}\r\n{text}\r\n", text.len());
    let events =
        "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";
    let started = format!("{events}{}", chunk(&format!("data: {whose}\n\n")));
    let whole = sized(200, "", &format!(r#"{{"id":{id}}} {whose} {END}"#));

    let (first, rest) = match arrival.act {
        Act::Succeed | Act::SucceedAndClose => (whole, None),
        Act::Fail => (sized(500, "", &error("broken")), None),
        Act::FailUnprocessed => (sized(503, "", &error("not_processed")), None),
        Act::Refuse => (sized(400, "", &error("hopeless")), None),
        Act::Throttle(wait) => {
            let hint = wait.map(|wait| format!("retry-after-ms: {}\r\n", wait.as_millis()));
            (sized(429, &hint.unwrap_or_default(), &error("slow_down")), None)
        }
        Act::Hang | Act::Close => return Ok(false),
        Act::CutBody => (whole[..whole.len() - 4].to_owned(), None),
        Act::Stream => (started, Some(chunk(&format!("data: {END}")) + &chunk(""))),
        Act::CutStream => (started, Some(chunk("data: half"))),
        Act::EndStreamEarly => (started, Some(chunk(""))),
        Act::StallStream => (started, None),
        Act::StreamAnError => {
            (format!("{events}{}{}", chunk("data: {\"error\":{}}\n\n"), chunk("")), None)
        }
    };
    pipe.write_all(first.as_bytes()).await?;
    if let Some(rest) = rest {
        sleep(Duration::from_millis(83)).await;
        pipe.write_all(rest.as_bytes()).await?;
    }
    Ok(!matches!(arrival.act, Act::SucceedAndClose | Act::CutBody | Act::CutStream))
}
