//! Real servers on loopback, which end with their test.

use std::{
    cell::Cell,
    net::TcpListener,
    process::{Child, Command, Stdio},
    time::Duration,
};

use redis::{Cmd, cmd};
use tempfile::TempDir;

use crate::{
    policy::{Secret, Tls},
    store::{
        Backend, MasterKey, Time,
        behaviour::Site,
        redis::{Link, Redis},
    },
};

const SLOTS: usize = 16384;

pub struct RedisServer {
    process: Child,
    port: u16,
    bus_port: u16,
    folder: TempDir,
}

impl RedisServer {
    fn start(in_cluster: bool) -> Self {
        // Another test may take a port between its choice and its use.
        (0..5).find_map(|_| Self::try_start(in_cluster)).expect("redis-server does not start")
    }

    fn try_start(in_cluster: bool) -> Option<Self> {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [port, bus_port] = listeners.map(|it| it.local_addr().unwrap().port());
        let folder = TempDir::new().unwrap();
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--save", "", "--logfile", "log"]);
        command.args(["--port", &port.to_string()]);
        if in_cluster {
            command.args(["--cluster-enabled", "yes", "--cluster-port", &bus_port.to_string()]);
        }
        let process = command.current_dir(&folder).stdin(Stdio::null()).spawn();
        let log = folder.path().join("log");
        let process = process.expect("these tests need redis-server on the PATH");
        let mut server = Self { process, port, bus_port, folder };
        let is_ready = || std::fs::read_to_string(&log).is_ok_and(|it| it.contains("Ready to"));
        wait_until(|| is_ready() || server.process.try_wait().unwrap().is_some());
        is_ready().then_some(server)
    }

    fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn ask<T: redis::FromRedisValue>(&self, command: &Cmd) -> T {
        let client = redis::Client::open(self.url()).unwrap();
        command.query(&mut client.get_connection().unwrap()).unwrap()
    }
}

impl Drop for RedisServer {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
        // See `strict.lua`.
        let log = std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
        assert!(!log.contains("undeclared key") || std::thread::panicking(), "{log}");
    }
}

fn wait_until(mut condition: impl FnMut() -> bool) {
    let mut tries = (0..6000).inspect(|_| std::thread::sleep(Duration::from_millis(10)));
    assert!(tries.any(|_| condition()), "Redis did not get ready");
}

pub struct Servers {
    pub nodes: Vec<RedisServer>,
    last_opened: Cell<Option<Time>>,
}

impl Servers {
    pub fn single() -> Self {
        Self { nodes: vec![RedisServer::start(false)], last_opened: Cell::new(None) }
    }

    /// As a managed service that lets no script read the clock or the server's state.
    pub fn restricted() -> Self {
        let servers = Self::single();
        let denied = ("-time", "-info", "-config");
        servers.nodes[0].ask::<()>(cmd("ACL").arg(("SETUSER", "default", denied)));
        servers
    }

    pub fn cluster() -> Self {
        let nodes = Vec::from_iter((0..3).map(|_| RedisServer::start(true)));
        for (index, node) in nodes.iter().enumerate() {
            let (first, last) = (index * SLOTS / 3, (index + 1) * SLOTS / 3 - 1);
            node.ask::<()>(cmd("CLUSTER").arg("ADDSLOTSRANGE").arg(first).arg(last));
            node.ask::<()>(cmd("CLUSTER").arg("SET-CONFIG-EPOCH").arg(index + 1));
            for RedisServer { port, bus_port, .. } in &nodes[..index] {
                node.ask::<()>(cmd("CLUSTER").arg("MEET").arg(("127.0.0.1", port, bus_port)));
            }
        }
        let info = |node: &RedisServer| node.ask::<String>(cmd("CLUSTER").arg("INFO"));
        wait_until(|| nodes.iter().all(|node| info(node).contains("cluster_state:ok")));
        Self { nodes, last_opened: Cell::new(None) }
    }

    pub fn link(&self) -> Link {
        Link::new(&Secret::new(self.nodes[0].url()), "test", &Tls::default()).unwrap()
    }

    pub async fn replica(&self, max_size: u64) -> Redis {
        let key = MasterKey::parse(&"ab".repeat(32), "the test").unwrap();
        let store = Redis::open(self.link(), key, max_size).await.unwrap();
        // On a busy machine, opening may have given up waiting.
        for _ in 0..30 {
            if store.checked_for_new_work().is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
                let _ = store.maintain(Time::now()).await;
            }
        }
        store
    }

    /// As if other replicas had gone on beating for this long.
    pub async fn pass(&self, span: Duration) {
        let mut tick = cmd("HINCRBY");
        tick.arg("test:{store}:meta").arg("clock").arg(span.as_millis() as u64);
        self.link().query::<()>(&tick).await.unwrap();
    }
}

impl Site for Servers {
    async fn open(&self, max_size: u64, now: Time) -> Box<dyn Backend> {
        if let Some(last) = self.last_opened.replace(Some(now)) {
            self.pass(now.since(last)).await;
        }
        Box::new(self.replica(max_size).await)
    }
}
