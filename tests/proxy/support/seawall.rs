//! The real binary, running in a folder of its own. It is killed when dropped.

use std::{
    collections::HashMap,
    fs,
    net::SocketAddr,
    path::Path,
    process::{ExitStatus, Stdio},
};
#[cfg(target_os = "linux")]
use std::{path::PathBuf, time::Duration};

use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    sync::watch,
};

use super::*;

pub const POLICY_FILE: &str = "policy.yaml";
const BINARY: &str = env!("CARGO_BIN_EXE_seawall");
/// Whatever a peer does, seawall must live within this. Past it, it aborts and the test fails.
const MEMORY_CAP_KIB: usize = 512 << 10;

pub struct Seawall {
    pub address: SocketAddr,
    pub admin: SocketAddr,
    /// The ports that upstreams have to themselves, by name.
    pub ports: HashMap<String, SocketAddr>,
    process: Process,
    command: Command,
    folder: TempDir,
}

impl Seawall {
    /// Starts seawall with one upstream, named `api`.
    pub async fn before(upstream: &Upstream, settings: &str) -> Self {
        Policy::api(upstream, settings).start().await
    }

    /// Runs the file or folder at `path`, which the caller has put into `folder`.
    pub async fn start_in(folder: TempDir, path: &str, policy: &Policy) -> Self {
        for (name, contents) in &policy.files {
            fs::write(folder.path().join(name), contents).unwrap();
        }
        let limit = policy.descriptors.map(|n| format!("ulimit -n {n} &&")).unwrap_or_default();
        let script = format!("ulimit -d {MEMORY_CAP_KIB} && {limit} exec \"$0\" run \"$1\"");
        let mut command = Command::new("/bin/sh");
        command.args(["-c", &script, BINARY, path]);
        command.current_dir(folder.path()).env_clear().envs(policy.env.iter().cloned());
        command.env("HOME", folder.path()).env("XDG_STATE_HOME", folder.path().join("state"));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        let process = Process::spawn(command.kill_on_drop(true));
        let (address, admin, ports) = process.ready().await;
        Self { address, admin, ports, process, command, folder }
    }

    /// Kills it, if it still runs, and starts it again on the same state. The ports change.
    pub async fn restart(&mut self) {
        self.kill().await;
        self.process = Process::spawn(&mut self.command);
        (self.address, self.admin, self.ports) = self.process.ready().await;
    }

    pub async fn kill(&mut self) {
        let _ = self.process.child.kill().await;
    }

    /// Sends a signal such as `TERM` or `HUP`.
    pub async fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.pid());
        assert!(Command::new("/bin/sh").args(["-c", &kill]).status().await.unwrap().success());
    }

    /// Waits until it has ended and all its logs are read.
    pub async fn exited(&mut self) -> ExitStatus {
        let status = soon("seawall to exit", self.process.child.wait()).await.unwrap();
        self.process.reading.send_replace(true);
        let _ = self.process.lines.wait_for(|_| false).await;
        status
    }

    /// Ends it in good order, so that its logs are complete.
    pub async fn stop(&mut self) {
        self.signal("TERM").await;
        assert!(self.exited().await.success());
    }

    pub fn pid(&self) -> u32 {
        self.process.child.id().expect("seawall has exited")
    }

    /// Holds the policy, and the state under `state`.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Replaces the policy file in one step.
    pub fn write_policy(&self, yaml: &str) {
        let draft = self.folder().join(".draft");
        fs::write(&draft, yaml).unwrap();
        fs::rename(draft, self.folder().join(POLICY_FILE)).unwrap();
    }

    /// Puts a new policy in place, and waits until it serves.
    pub async fn reload(&self, policy: &Policy) {
        let reloads =
            || self.logs().iter().filter(|line| line["message"] == "policy reloaded").count();
        let before = reloads();
        self.write_policy(&policy.yaml());
        self.signal("HUP").await;
        eventually("a reload", async || reloads() > before).await;
    }

    pub fn admin_call(&self, method: &str, target: &str) -> Call {
        Call::new(self.admin, method, target)
    }

    pub async fn metrics(&self) -> String {
        self.admin_call("GET", "/metrics").await.text().into()
    }

    /// The sum of the series that match, say, `seawall_requests_total{class="success"}`.
    pub async fn metric(&self, selector: &str) -> f64 {
        sum(&self.metrics().await, selector)
    }

    pub async fn metric_reaches(&self, selector: &str, value: impl Into<f64>) {
        let value = value.into();
        let what = format!("{selector} to be {value}");
        eventually(&what, async || self.metric(selector).await == value).await;
    }

    /// The state of the breaker of the upstream `api`.
    pub async fn breaker(&self) -> &'static str {
        let metrics = self.metrics().await;
        let is_current = |state: &&str| {
            let series = format!(r#"seawall_breaker_state{{upstream="api",state="{state}"}}"#);
            sum(&metrics, &series) == 1.0
        };
        ["closed", "open", "half_open"].into_iter().find(is_current).expect("no breaker state")
    }

    pub async fn breaker_becomes(&self, state: &str) {
        eventually(&format!("a {state} breaker"), async || self.breaker().await == state).await;
    }

    /// Waits until no call holds a slot, a place in line or a buffer.
    pub async fn comes_to_rest(&self) {
        for gauge in ["seawall_in_flight", "seawall_waiting", "seawall_buffered_bytes"] {
            assert!(self.metrics().await.contains(gauge), "there is no {gauge}");
            self.metric_reaches(gauge, 0).await;
        }
    }

    /// Sends a call that has to wait, and returns once it stands in line.
    pub async fn line_up(&self, call: Call) -> Pending {
        let ahead = self.metric("seawall_waiting").await;
        let pending = call.spawn();
        self.metric_reaches("seawall_waiting", ahead + 1.0).await;
        pending
    }

    /// Everything written to stderr so far.
    pub fn log_text(&self) -> String {
        self.process.lines.borrow().join("\n")
    }

    pub fn logs(&self) -> Vec<Value> {
        let lines = self.process.lines.borrow();
        lines.iter().map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    /// Waits for the first log line that matches.
    pub async fn logged(&self, matches: impl Fn(&Value) -> bool) -> Value {
        self.process.logged(matches).await
    }

    /// Leaves the log pipe to fill up.
    pub fn stop_reading_logs(&self) {
        self.process.reading.send_replace(false);
    }

    /// The most memory that it has held, in bytes.
    #[cfg(target_os = "linux")]
    pub fn peak_memory(&self) -> usize {
        let status = fs::read_to_string(self.proc("status")).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * KIB
    }

    /// The processor time that it uses from now until `span` is over.
    #[cfg(target_os = "linux")]
    pub async fn cpu_time_in(&self, span: Duration) -> Duration {
        let before = self.cpu_time();
        sleep(span).await;
        self.cpu_time() - before
    }

    #[cfg(target_os = "linux")]
    fn cpu_time(&self) -> Duration {
        let stat = fs::read_to_string(self.proc("stat")).unwrap();
        let user_and_system = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
        ms(10 * user_and_system.map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>())
    }

    #[cfg(target_os = "linux")]
    pub fn proc(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid()).into()
    }
}

impl Front for Seawall {
    fn call(&self, method: &str, target: &str) -> Call {
        Call::new(self.address, method, target)
    }
}

pub(super) fn sum(metrics: &str, selector: &str) -> f64 {
    let (name, wanted) = split_series(selector);
    let samples = metrics.lines().filter_map(|line| line.rsplit_once(' '));
    let matching = samples.filter(|(series, _)| {
        let (found, labels) = split_series(series);
        found == name && wanted.iter().all(|label| labels.contains(label))
    });
    matching.map(|(_, value)| value.parse::<f64>().unwrap()).sum()
}

fn split_series(series: &str) -> (&str, Vec<&str>) {
    match series.trim_end_matches('}').split_once('{') {
        Some((name, labels)) => (name, labels.split(',').collect()),
        None => (series, Vec::new()),
    }
}

struct Process {
    child: Child,
    lines: watch::Receiver<Vec<String>>,
    reading: watch::Sender<bool>,
}

impl Process {
    fn spawn(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let mut stderr = BufReader::new(child.stderr.take().unwrap()).lines();
        let (log, lines) = watch::channel(Vec::new());
        let (reading, mut may_read) = watch::channel(true);
        tokio::spawn(async move {
            while let Ok(Some(line)) = stderr.next_line().await {
                log.send_modify(|lines| lines.push(line));
                let _ = may_read.wait_for(|reading| *reading).await;
            }
        });
        Self { child, lines, reading }
    }

    async fn logged(&self, matches: impl Fn(&Value) -> bool) -> Value {
        let find = |lines: &Vec<String>| {
            lines.iter().filter_map(|line| serde_json::from_str(line).ok()).find(&matches)
        };
        let mut lines = self.lines.clone();
        let found = soon("a log line", lines.wait_for(|lines| find(lines).is_some())).await;
        find(&found.expect("seawall has exited")).unwrap()
    }

    async fn ready(&self) -> (SocketAddr, SocketAddr, HashMap<String, SocketAddr>) {
        let ready = self.logged(|line| line["message"] == "ready").await;
        let field = |name: &str| ready[name].as_str().unwrap_or_default();
        let ports = field("ports").split(',').filter_map(|port| port.split_once('='));
        let ports = ports.map(|(name, address)| (name.into(), reachable(address))).collect();
        (reachable(field("listen")), reachable(field("admin")), ports)
    }
}

/// A port that is bound to every address is still called over loopback.
fn reachable(bound: &str) -> SocketAddr {
    ([127, 0, 0, 1], bound.parse::<SocketAddr>().unwrap().port()).into()
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let lines = self.lines.borrow();
            let last = &lines[lines.len().saturating_sub(20)..];
            eprintln!("seawall's last words:\n{}", last.join("\n"));
        }
    }
}
