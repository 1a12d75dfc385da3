//! A connection to Redis that opens when first used and mends itself.
//!
//! Every wait is bounded. Once Redis has refused a connection or let a reply time out, commands
//! fail at once, unsent, while a background task reconnects.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use futures_util::StreamExt;
use redis::{
    Cmd, ErrorKind, FromRedisValue, RedisError, RedisResult, RetryMethod, ToRedisArgs, Value, cmd,
};
use tokio::{
    runtime,
    sync::{mpsc, watch},
    time::{sleep, timeout},
};

use super::dial::{Connection, Dialer};
use crate::{
    policy::{self, Secret, Tls},
    store::{Error, OpenError},
};

/// For a reply, with a second more for each [`SLOW_BYTES_PER_SECOND`] sent.
const REPLY: Duration = Duration::from_secs(2);
const SLOW_BYTES_PER_SECOND: usize = 8 << 20;
/// For finding a whole Cluster, in which some nodes may be mute.
const DIAL: Duration = Duration::from_secs(5);
const REDIAL_AFTER: Duration = Duration::from_millis(200);
/// Messages that wait for a subscriber.
const INBOX: usize = 1024;

/// A failed command. The text never holds the password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    #[error("cannot reach Redis: {0}")]
    Unreachable(String),
    #[error("Redis does not let seawall in: {0}")]
    Denied(String),
    #[error("Redis has no room")]
    Full,
    #[error("Redis refused a command: {0}")]
    Refused(String),
    /// The only kind after which the command may have run, or may yet.
    #[error("Redis did not answer: {0}")]
    Unanswered(String),
}

impl LinkError {
    pub(super) fn misshapen() -> Self {
        Self::Unanswered("a reply of another shape".into())
    }
}

impl From<LinkError> for Error {
    fn from(fault: LinkError) -> Self {
        match fault {
            LinkError::Full => Self::Full,
            LinkError::Unanswered(_) => Self::Unsure(fault.to_string()),
            _ => Self::Failed(fault.to_string()),
        }
    }
}

/// Lua that must be safe to run twice: a command is sent again if its connection drops. It may touch
/// only its `KEYS`, and gets the time from `lua/clock.lua`.
pub struct Script {
    source: String,
    sha: String,
}

impl Script {
    pub fn new(source: &str) -> Self {
        let source = [include_str!("lua/clock.lua"), source].concat();
        #[cfg(test)]
        let source = [include_str!("tests/strict.lua"), &source].concat();
        Self { sha: redis::Script::new(&source).get_hash().into(), source }
    }
}

#[derive(Debug, PartialEq)]
pub enum Heard {
    /// The subscription has begun, or begun again. What was published before it is lost.
    Subscribed,
    Message(Bytes),
}

/// Clones share one connection.
#[derive(Clone)]
pub struct Link(Arc<LinkShared>);

struct LinkShared {
    dialer: Dialer,
    prefix: String,
    state: watch::Sender<LinkState>,
    /// Runs the connection, whichever thread uses it.
    runtime: runtime::Handle,
}

enum LinkState {
    Unused,
    /// Commands wait for the result.
    Connecting,
    Up(Arc<Connection>),
    Down(LinkError),
}

impl Link {
    /// `None` unless the store is Redis. Needs a runtime, and connects to nothing yet.
    pub fn to(store: &policy::StoreSettings) -> Result<Option<Self>, OpenError> {
        let policy::StoreLocation::Redis { url, prefix, tls } = &store.backend else {
            return Ok(None);
        };
        Self::new(url, prefix, tls).map(Some)
    }

    pub fn new(url: &Secret, prefix: &str, tls: &Tls) -> Result<Self, OpenError> {
        let dialer =
            Dialer::new(url, tls).map_err(|cause| OpenError::unusable("`store.redis`", cause))?;
        Ok(Self(Arc::new(LinkShared {
            dialer,
            prefix: prefix.into(),
            state: watch::Sender::new(LinkState::Unused),
            runtime: runtime::Handle::current(),
        })))
    }

    /// The host and port, for messages.
    pub fn address(&self) -> String {
        self.0.dialer.address()
    }

    /// The full name of a key or a channel. A `{tag}` in `name` chooses its Cluster slot.
    pub fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}:{name}", self.0.prefix)
    }

    /// The command must be safe to run twice.
    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, LinkError> {
        self.exchange(command, |connection| connection.send(command)).await
    }

    /// One reply from a lone server, or one from each primary of a Cluster.
    pub async fn query_primaries<T: FromRedisValue>(
        &self,
        command: &Cmd,
    ) -> Result<Vec<T>, LinkError> {
        self.exchange(command, |connection| connection.send_to_primaries(command)).await
    }

    /// `keys` are full names in one slot, at least one. `args` may be a tuple.
    pub async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[impl AsRef<str> + Sync],
        args: impl ToRedisArgs + Send + Sync,
    ) -> Result<T, LinkError> {
        let call = |verb, script: &str| {
            let mut command = cmd(verb);
            command.arg(script).arg(keys.len());
            for key in keys {
                command.arg(key.as_ref());
            }
            command.arg(&args).arg(jiff::Timestamp::now().as_microsecond());
            command
        };
        let (call, by_sha) = (&call, &call("EVALSHA", &script.sha));
        self.exchange(by_sha, |connection| async move {
            match connection.clone().send(by_sha).await {
                // Unlike SCRIPT LOAD, this needs only the node that holds the keys.
                Err(error) if error.code() == Some("NOSCRIPT") => {
                    connection.send(&call("EVAL", &script.source)).await
                }
                reply => reply,
            }
        })
        .await
    }

    /// Listens to the channel of this full name, on a connection of its own, until the receiver
    /// is dropped.
    pub fn subscribe(&self, channel: String) -> mpsc::Receiver<Heard> {
        let (inbox, receiver) = mpsc::channel(INBOX);
        let shared = Arc::clone(&self.0);
        self.0.runtime.spawn(async move {
            while !inbox.is_closed() {
                listen(&shared.dialer, &channel, &inbox).await;
                sleep(REDIAL_AFTER).await;
            }
        });
        receiver
    }

    /// Tries a second connection if the first was closed, as an idle one often has been.
    async fn exchange<T: FromRedisValue, F: Future<Output = RedisResult<Value>>>(
        &self,
        command: &Cmd,
        send: impl Fn(Connection) -> F,
    ) -> Result<T, LinkError> {
        let patience = patience(command);
        let reply = match self.attempt(patience, &send).await {
            Err(lost @ LinkError::Unanswered(_)) => {
                self.attempt(patience, &send).await.map_err(|_| lost)?
            }
            reply => reply?,
        };
        T::from_redis_value(reply).map_err(|_| LinkError::misshapen())
    }

    async fn attempt<F: Future<Output = RedisResult<Value>>>(
        &self,
        patience: Duration,
        send: impl Fn(Connection) -> F,
    ) -> Result<Value, LinkError> {
        let connection = self.connection().await?;
        let is_in_use =
            |state: &LinkState| matches!(state, LinkState::Up(it) if Arc::ptr_eq(it, &connection));
        let error = match timeout(patience, send(Connection::clone(&connection))).await {
            Ok(Ok(reply)) => return Ok(reply),
            Ok(Err(error)) => error,
            Err(_) => {
                let cause = format!("no reply within {patience:?}");
                self.redial_if(is_in_use, LinkState::Down(LinkError::Unreachable(cause.clone())));
                return Err(LinkError::Unanswered(cause));
            }
        };
        let cause = self.0.describe(&error);
        let is_passing = !matches!(error.retry_method(), RetryMethod::NoRetry);
        Err(match (error.code(), &*connection) {
            (Some("OOM"), _) => LinkError::Full,
            // After a failover, the server's name leads to the new primary.
            (Some("READONLY"), Connection::Single(_)) => {
                self.redial_if(is_in_use, LinkState::Connecting);
                LinkError::Refused(cause)
            }
            // The Cluster client gives these up after tries of its own, of which one may have run.
            (Some(_), Connection::Cluster(_)) if is_passing => LinkError::Unanswered(cause),
            (Some(_), _) => LinkError::Refused(cause),
            (None, _) => {
                self.redial_if(is_in_use, LinkState::Connecting);
                LinkError::Unanswered(cause)
            }
        })
    }

    async fn connection(&self) -> Result<Arc<Connection>, LinkError> {
        if let LinkState::Up(connection) = &*self.0.state.borrow() {
            return Ok(Arc::clone(connection));
        }
        self.redial_if(|state| matches!(state, LinkState::Unused), LinkState::Connecting);
        let mut states = self.0.state.subscribe();
        let settled = states.wait_for(|state| !matches!(state, LinkState::Connecting));
        match timeout(REPLY, settled).await.ok().and_then(Result::ok).as_deref() {
            Some(LinkState::Up(connection)) => Ok(Arc::clone(connection)),
            Some(LinkState::Down(fault)) => Err(fault.clone()),
            _ => Err(LinkError::Unreachable(format!("no connection within {REPLY:?}"))),
        }
    }

    /// Of all the commands that fail together, only the first starts a new connection.
    fn redial_if(&self, is_due: impl FnOnce(&LinkState) -> bool, meanwhile: LinkState) {
        self.0.state.send_if_modified(|state| {
            let is_due = is_due(state);
            if is_due {
                *state = meanwhile;
                self.0.runtime.spawn(redial(Arc::downgrade(&self.0)));
            }
            is_due
        });
    }
}

impl LinkShared {
    /// A server that does not know a command quotes its arguments, even those of AUTH.
    fn describe(&self, error: &RedisError) -> String {
        match self.dialer.password().filter(|password| !password.is_empty()) {
            Some(password) => error.to_string().replace(password, "***"),
            None => error.to_string(),
        }
    }
}

fn patience(command: &Cmd) -> Duration {
    let size = |arg| if let redis::Arg::Simple(bytes) = arg { <[u8]>::len(bytes) } else { 0 };
    let bytes: usize = command.args_iter().map(size).sum();
    REPLY + Duration::from_secs((bytes / SLOW_BYTES_PER_SECOND) as u64)
}

async fn redial(link: Weak<LinkShared>) {
    while let Some(shared) = link.upgrade() {
        let fault = match timeout(DIAL, shared.dialer.connect()).await {
            Ok(Ok(connection)) => {
                shared.state.send_replace(LinkState::Up(Arc::new(connection)));
                return;
            }
            Ok(Err(error)) if is_denial(&error) => LinkError::Denied(shared.describe(&error)),
            Ok(Err(error)) => LinkError::Unreachable(shared.describe(&error)),
            Err(_) => LinkError::Unreachable(format!("no connection within {DIAL:?}")),
        };
        shared.state.send_replace(LinkState::Down(fault));
        drop(shared);
        // Spread out, so that a fleet does not return to a recovering server all at once.
        sleep(REDIAL_AFTER.mul_f64(0.5 + fastrand::f64())).await;
    }
}

fn is_denial(error: &RedisError) -> bool {
    error.kind() == ErrorKind::AuthenticationFailed
        || matches!(error.code(), Some("NOAUTH" | "WRONGPASS" | "NOPERM"))
}

/// Returns when the connection is lost or mute, or nobody listens any more.
async fn listen(dialer: &Dialer, channel: &str, inbox: &mpsc::Sender<Heard>) -> Option<()> {
    let subscriber = timeout(REPLY, dialer.subscribe(channel)).await.ok()?.ok()?;
    let (mut commands, mut messages) = subscriber.split();
    inbox.send(Heard::Subscribed).await.ok()?;
    while !inbox.is_closed() {
        match timeout(REPLY, messages.next()).await {
            Ok(message) => {
                let payload = Bytes::copy_from_slice(message?.get_payload_bytes());
                inbox.send(Heard::Message(payload)).await.ok()?;
            }
            Err(_quiet) => drop(timeout(REPLY, commands.ping::<Value>()).await.ok()?.ok()?),
        }
    }
    None
}
