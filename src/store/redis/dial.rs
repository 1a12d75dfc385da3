//! Opens connections to one server, or to the Cluster that it turns out to belong to.

use std::time::Duration;

use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, Cmd, ConnectionAddr, ConnectionInfo,
    IntoConnectionInfo, RedisResult, TlsCertificates, Value,
    aio::{MultiplexedConnection, PubSub},
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    cluster_routing::{MultipleNodeRoutingInfo, RoutingInfo},
    cmd,
};

use crate::policy::{Secret, Tls};

/// For one node to accept a connection and greet.
const CONNECT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    pub async fn send(mut self, command: &Cmd) -> RedisResult<Value> {
        match &mut self {
            Self::Single(server) => command.query_async(server).await,
            Self::Cluster(cluster) => command.query_async(cluster).await,
        }
    }

    /// Replies with an array of each primary's reply.
    pub async fn send_to_primaries(self, command: &Cmd) -> RedisResult<Value> {
        let Self::Cluster(mut cluster) = self else {
            return Ok(Value::Array(vec![self.send(command).await?]));
        };
        let all = RoutingInfo::MultiNode((MultipleNodeRoutingInfo::AllMasters, None));
        let by_node = cluster.route_command(command.clone(), all).await?.extract_error()?;
        let replies = by_node.into_map_iter().into_iter().flatten();
        Ok(Value::Array(replies.map(|(_node, reply)| reply).collect()))
    }
}

pub struct Dialer {
    seed: ConnectionInfo,
    certificates: Option<TlsCertificates>,
    /// A Cluster's nodes as last seen, so that it is found again when the seed is the one to fail.
    nodes: Mutex<Vec<ConnectionInfo>>,
}

impl Dialer {
    pub fn new(url: &Secret, tls: &Tls) -> RedisResult<Self> {
        let certificates = (*tls != Tls::default()).then(|| TlsCertificates {
            root_cert: tls.ca.clone().map(String::into_bytes),
            client_tls: tls.client.as_ref().map(|(chain, key)| ClientTlsConfig {
                client_cert: chain.clone().into_bytes(),
                client_key: key.expose().into(),
            }),
        });
        let seed = url.expose().into_connection_info()?;
        let dialer = Self { seed, certificates, nodes: Mutex::default() };
        dialer.client(dialer.seed.clone())?;
        Ok(dialer)
    }

    pub fn address(&self) -> String {
        self.seed.addr().to_string()
    }

    pub fn password(&self) -> Option<&str> {
        self.seed.redis_settings().password()
    }

    pub async fn connect(&self) -> RedisResult<Connection> {
        if self.nodes.lock().is_empty() {
            let mut server = self.greet(self.seed.clone()).await?;
            // Unlike INFO, this is open to a restricted user. A lone server refuses it.
            match cmd("CLUSTER").arg("SLOTS").query_async::<Value>(&mut server).await {
                Ok(_) => {}
                Err(refusal) if refusal.code().is_some() => return Ok(Connection::Single(server)),
                Err(error) => return Err(error),
            }
        }
        let mut builder = ClusterClient::builder(self.known_nodes())
            .connection_timeout(CONNECT)
            .retries(4)
            .min_retry_wait(10)
            .max_retry_wait(50);
        if let Some(certificates) = &self.certificates {
            builder = builder.certs(certificates.clone());
        }
        let mut cluster = builder.build()?.get_async_connection().await?;
        let slots: Vec<Vec<Value>> = cmd("CLUSTER").arg("SLOTS").query_async(&mut cluster).await?;
        let mut nodes: Vec<_> = slots.iter().flatten().filter_map(host_and_port).collect();
        nodes.sort();
        nodes.dedup();
        *self.nodes.lock() = nodes.into_iter().map(|(host, port)| self.peer(host, port)).collect();
        Ok(Connection::Cluster(cluster))
    }

    /// Any node will do: a Cluster hands each message to all of them.
    pub async fn subscribe(&self, channel: &str) -> RedisResult<PubSub> {
        let node = fastrand::choice(self.known_nodes()).unwrap_or_else(|| self.seed.clone());
        let mut subscriber = self.client(node)?.get_async_pubsub().await?;
        subscriber.subscribe(channel).await?;
        Ok(subscriber)
    }

    async fn greet(&self, node: ConnectionInfo) -> RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT))
            .set_response_timeout(None);
        let client = self.client(node)?;
        let mut server = client.get_multiplexed_async_connection_with_config(&config).await?;
        // Fails without a needed password, and while the server loads its data.
        cmd("PING").exec_async(&mut server).await?;
        Ok(server)
    }

    fn client(&self, node: ConnectionInfo) -> RedisResult<Client> {
        match &self.certificates {
            Some(certificates) => Client::build_with_tls(node, certificates.clone()),
            None => Client::open(node),
        }
    }

    fn known_nodes(&self) -> Vec<ConnectionInfo> {
        [&self.seed].into_iter().chain(&*self.nodes.lock()).cloned().collect()
    }

    /// Another node, reached in the same way as the seed.
    fn peer(&self, host: String, port: u16) -> ConnectionInfo {
        self.seed.clone().set_addr(match *self.seed.addr() {
            ConnectionAddr::TcpTls { insecure, .. } => {
                ConnectionAddr::TcpTls { host, port, insecure, tls_params: None }
            }
            _ => ConnectionAddr::Tcp(host, port),
        })
    }
}

/// Of a node in the reply to CLUSTER SLOTS.
fn host_and_port(node: &Value) -> Option<(String, u16)> {
    let [Value::BulkString(host), Value::Int(port), ..] = node.as_sequence()? else { return None };
    let host = String::from_utf8(host.clone()).ok().filter(|host| !host.is_empty())?;
    Some((host, u16::try_from(*port).ok()?))
}
