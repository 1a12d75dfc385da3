//! A real nginx in front of the fake provider, for the scenes whose limit is its `limit_req`.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    time::Duration,
};

use anyhow::Context;
use tempfile::TempDir;
use tokio::{
    net::TcpStream,
    process::{Child, Command},
};

/// Stops when dropped.
pub struct Nginx {
    pub address: SocketAddr,
    _process: Child,
    _folder: TempDir,
}

impl Nginx {
    pub async fn start(provider: SocketAddr, rate: f64, directives: &str) -> anyhow::Result<Self> {
        let folder = tempfile::tempdir()?;
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let config = config(address, provider, rate, directives);
        fs::write(folder.path().join("nginx.conf"), config)?;
        let nginx = Command::new("nginx")
            .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
            .arg(folder.path())
            .kill_on_drop(true)
            .spawn()
            .context("cannot start nginx, which must be on the PATH")?;
        for _ in 0..250 {
            if TcpStream::connect(address).await.is_ok() {
                return Ok(Self { address, _process: nginx, _folder: folder });
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        anyhow::bail!("nginx did not open its port")
    }
}

fn config(listen: SocketAddr, provider: SocketAddr, rate: f64, directives: &str) -> String {
    format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr crit;
        events {{ worker_connections 4096; }}
        http {{
            access_log off;
            client_body_temp_path .; proxy_temp_path .;
            fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
            limit_req_zone $server_port zone=calls:1m rate={rate}r/s;
            limit_req_status 429;
            server {{
                listen {listen} backlog=4096;
                location / {{ {directives} proxy_pass http://{provider}; }}
            }}
        }}"
    )
}
