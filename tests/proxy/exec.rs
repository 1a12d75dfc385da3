//! `seawall exec` around shell scripts. The suite in tests/e2e has real SDKs, and a terminal.

use std::{
    fs,
    os::unix::process::ExitStatusExt,
    process::{Output, Stdio},
};

use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use crate::support::*;

const POLICY: &str = "
    listen: 127.0.0.1:7410
    upstreams:
      llm: { url: 'http://llm.invalid', sdk_env: LLM_URL, sdk_path: /v1 }
      sms: { url: 'https://sms.invalid', intercept: true }
      crm: { url: 'http://crm.invalid' }
";

struct Exec {
    folder: TempDir,
    command: Command,
}

impl Exec {
    /// `prelude` runs in the shell that then becomes seawall.
    fn after(prelude: &str, policy: &str, app: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join(POLICY_FILE), policy).unwrap();
        let mut command = Command::new("/bin/sh");
        command.args([
            "-c",
            &format!("{prelude}\nexec \"$0\" \"$@\""),
            env!("CARGO_BIN_EXE_seawall"),
        ]);
        command.args(["exec", POLICY_FILE, "--"]).args(app).current_dir(&folder).env_clear();
        command
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", folder.path())
            .env("TMPDIR", folder.path());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        Self { folder, command }
    }

    fn script(script: &str) -> Self {
        Self::after("", POLICY, &["sh", "-c", script])
    }

    async fn output(&mut self) -> Output {
        soon("seawall to end", self.command.output()).await.unwrap()
    }

    async fn stdout(&mut self) -> String {
        String::from_utf8(self.output().await.stdout).unwrap()
    }

    /// Also gives the first line that the app writes.
    async fn start(&mut self) -> (Child, String, Lines<BufReader<ChildStdout>>) {
        let mut child = self.command.stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        (child, soon("the app", lines.next_line()).await.unwrap().unwrap(), lines)
    }
}

fn send(signal: rustix::process::Signal, child: &Child) {
    let pid = rustix::process::Pid::from_raw(child.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(pid, signal).unwrap();
}

#[tokio::test]
async fn it_ends_as_the_app_did() {
    for (script, code, signal) in [
        ("exit 0", Some(0), None),
        ("exit 42", Some(42), None),
        ("kill -TERM $$", None, Some(15)),
        ("kill -KILL $$", Some(137), None),
    ] {
        let Output { status, stdout, .. } = Exec::script(script).output().await;
        assert_eq!((status.code(), status.signal(), stdout.len()), (code, signal, 0), "{script}");
    }
    for (program, code) in [("no-such-app", 127), ("./policy.yaml", 126)] {
        let Output { status, stderr, .. } = Exec::after("", POLICY, &[program]).output().await;
        assert_eq!(status.code(), Some(code));
        assert!(String::from_utf8(stderr).unwrap().contains(&format!("cannot run {program:?}")));
    }
}

#[tokio::test]
async fn a_bad_policy_or_an_unusable_proxy_starts_no_app() {
    for (prelude, policy, cause) in [
        ("", "upstreams: { api: { url: 'http://127.0.0.1:1', intercept: true } }", "no host name"),
        ("export https_proxy=socks5://proxy.invalid", POLICY, "only through an http:// proxy"),
    ] {
        let output = Exec::after(prelude, policy, &["echo", "ran"]).output().await;
        assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
        assert!(String::from_utf8(output.stderr).unwrap().contains(cause));
    }
}

#[tokio::test]
async fn signals_are_passed_on_and_the_apps_last_calls_are_served() {
    use rustix::process::Signal;
    let upstream = Upstream::always(ok("served"));
    let script = "for s in HUP USR1 TERM; do trap \"echo $s\" $s; done; trap 'exit 7' USR2; \
                  echo $SEAWALL_URL; while :; do sleep 0.02; done";
    let mut exec = Exec::after("", &Policy::api(&upstream, "").yaml(), &["sh", "-c", script]);
    let (mut child, url, mut lines) = exec.start().await;
    for (signal, name) in [(Signal::HUP, "HUP"), (Signal::USR1, "USR1"), (Signal::TERM, "TERM")] {
        send(signal, &child);
        assert_eq!(soon(name, lines.next_line()).await.unwrap().unwrap(), name);
    }
    let address = url.trim_start_matches("http://").parse().unwrap();
    assert_eq!(Call::new(address, "GET", "/api/x").await.text(), "served");
    send(Signal::USR2, &child);
    assert_eq!(soon("the end", child.wait()).await.unwrap().code(), Some(7));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_app_inherits_nohup_and_its_limit_on_files() {
    let app = ["sh", "-c", "kill -HUP $$; ulimit -Sn"];
    assert_eq!(Exec::after("trap '' HUP; ulimit -Sn 300", POLICY, &app).stdout().await, "300\n");
}

#[tokio::test]
async fn it_sets_the_variables_and_says_what_they_do_not_reach() {
    let script = "echo $SEAWALL_URL $LLM_URL $HTTP_PROXY $https_proxy $NO_PROXY";
    let mut exec = Exec::after("export no_proxy=corp.invalid", POLICY, &["sh", "-c", script]);
    let Output { stdout, stderr, .. } = exec.output().await;
    let (stdout, notice) = (String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap());
    let url = stdout.split(' ').next().unwrap();
    assert!(url.starts_with("http://127.0.0.1:") && !url.ends_with(":7410"));
    assert_eq!(
        stdout,
        format!("{url} {url}/llm/v1 {url} {url} localhost,127.0.0.1,::1,corp.invalid\n")
    );
    for words in ["llm is reached by LLM_URL", "by intercepting sms.invalid", "crm is not reached"]
    {
        assert!(notice.contains(words), "{notice}");
    }

    let plain = POLICY.replace("intercept: true", "intercept: off");
    let app = ["sh", "-c", "echo $LLM_URL$HTTPS_PROXY$SSL_CERT_FILE"];
    let mut exec = Exec::after("export LLM_URL=http://other.invalid", &plain, &app);
    assert_eq!(exec.stdout().await, "http://other.invalid\n");
}

#[tokio::test]
async fn the_app_keeps_its_own_roots_and_can_find_no_key() {
    let script = "grep -c BEGIN $SEAWALL_CA_FILE $NODE_EXTRA_CA_CERTS -h; grep -rl 'PRIVATE KEY' .";
    let mut exec = Exec::after("export NODE_EXTRA_CA_CERTS=own.pem", POLICY, &["sh", "-c", script]);
    fs::write(exec.folder.path().join("own.pem"), Authority::new().pem).unwrap();
    assert_eq!(exec.stdout().await, "1\n2\n");
    let mut left = fs::read_dir(&exec.folder).unwrap().map(|entry| entry.unwrap().file_name());
    assert!(!left.any(|name| name.to_str().unwrap().starts_with("seawall-")));
}

#[tokio::test]
async fn the_apps_own_proxy_and_roots_still_apply() {
    let authority = Authority::new();
    let upstream = Upstream::always(ok("secure")).tls(authority.issue("sms.invalid").server());
    let (secure, plain) = (Tunnel::to(&upstream).await, Upstream::always(ok("plain")));
    let prelude =
        format!("export HTTPS_PROXY={} http_proxy=http://me:pw@{}", secure.address, plain.address);
    let mut exec = Exec::after(&prelude, POLICY, &["sh", "-c", "echo $HTTP_PROXY; read line"]);
    exec.command.env("NODE_EXTRA_CA_CERTS", "ca.pem");
    fs::write(exec.folder.path().join("ca.pem"), &authority.pem).unwrap();
    let (mut child, url, _) = exec.start().await;
    let call = |method, target| Call::new(url["http://".len()..].parse().unwrap(), method, target);

    assert_eq!(call("GET", "https://sms.invalid/x").await.text(), "secure");
    assert_eq!(call("CONNECT", "other.invalid:443").open().await.head.status, 200);
    assert_eq!(secure.destinations(), ["sms.invalid:443", "other.invalid:443"]);
    assert_eq!(call("GET", "http://other.invalid/x").await.text(), "plain");
    assert_eq!(plain.targets(), ["http://other.invalid/x"]);
    assert_eq!(plain.last().header("proxy-authorization"), Some("Basic bWU6cHc="));

    child.stdin.take().unwrap().write_all(b"\n").await.unwrap();
    assert!(soon("the end", child.wait()).await.unwrap().success());
}
