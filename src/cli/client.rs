//! What the commands that call the admin API share.

use std::{borrow::Cow, time::Duration};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use comfy_table::{Table, presets};
use http::{Method, Response, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::{policy::suggest, upstream::Client};

/// Not a flag, which would show in the list of processes.
const TOKEN_VARIABLE: &str = "SEAWALL_ADMIN_TOKEN";
const DEFAULT_ADMIN: &str = "http://127.0.0.1:7411";

#[derive(clap::Args)]
#[command(next_help_heading = "Admin API")]
pub(super) struct AdminArgs {
    /// seawall's admin port: a URL, HOST:PORT or PORT. A token is read from SEAWALL_ADMIN_TOKEN
    #[arg(long, global = true, value_name = "URL", default_value = DEFAULT_ADMIN)]
    #[arg(env = "SEAWALL_ADMIN", hide_env_values = true)]
    admin: String,
    /// Print the answer as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

pub(super) struct Admin {
    client: Client,
    runtime: Runtime,
}

impl AdminArgs {
    pub fn is_default(&self) -> bool {
        self.admin == DEFAULT_ADMIN
    }

    pub fn connect(&self) -> anyhow::Result<Admin> {
        let mut client = Client::new(&admin_url(&self.admin)).context("--admin")?;
        if let Some(token) = std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.is_empty()) {
            client = client.with_bearer(&token).context(TOKEN_VARIABLE)?;
        }
        Ok(Admin { client, runtime: runtime()? })
    }

    /// Prints an answer as it came with `--json`, and otherwise in `words`.
    pub fn print<T: DeserializeOwned>(
        &self,
        answer: Value,
        words: impl FnOnce(T) -> String,
    ) -> anyhow::Result<()> {
        if self.json {
            return super::print(format!("{answer:#}\n"));
        }
        let answer = serde_json::from_value(answer);
        super::print(words(answer.context("the server may be another version of seawall")?))
    }
}

impl Admin {
    pub fn within(mut self, timeout: Duration) -> Self {
        self.client.timeout = timeout;
        self
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.read(&self.send(Method::GET, path, Vec::new())?)
    }

    pub fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> anyhow::Result<T> {
        self.read(&self.send(Method::POST, path, serde_json::to_vec(body)?)?)
    }

    /// Any answer, whatever its status.
    pub fn send(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> anyhow::Result<Response<Bytes>> {
        let answer = self.runtime.block_on(self.client.send(method, path, body));
        answer.context("cannot reach seawall (is it running, and is --admin its admin port?)")
    }

    pub fn read<T: DeserializeOwned>(&self, answer: &Response<Bytes>) -> anyhow::Result<T> {
        let (status, host) = (answer.status(), self.client.host());
        if status.is_success() {
            let read = serde_json::from_slice(answer.body());
            return read.with_context(|| format!("{host} did not answer as an admin port does"));
        }
        let body: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
        match body["error"]["message"].as_str().map(plain) {
            _ if answer.headers().contains_key("seawall-class")
                && status == StatusCode::NOT_FOUND =>
            {
                bail!("{host} is seawall's proxy port; --admin needs the one in admin.listen")
            }
            Some(message) if status == StatusCode::UNAUTHORIZED => {
                bail!("{message} Put it in {TOKEN_VARIABLE}.")
            }
            Some(message) => bail!("{message}"),
            None => bail!("{host} answered {status}; is it seawall's admin port?"),
        }
    }
}

/// Also takes what `admin.listen` does. In a URL, a port alone would be read as an IPv4 address.
fn admin_url(given: &str) -> String {
    match given.trim() {
        url if url.contains("://") => url.into(),
        port if port.parse::<u64>().is_ok() => format!("http://127.0.0.1:{port}"),
        address => format!("http://{address}"),
    }
}

pub(super) fn runtime() -> std::io::Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// Escapes control and bidirectional characters, so that callers' text is safe to print on a
/// terminal.
pub(super) fn plain(text: &str) -> Cow<'_, str> {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let is_obeyed = |c: char| c.is_control() || reorders(c);
    if !text.contains(is_obeyed) {
        return text.into();
    }
    let escape = |c: char| if is_obeyed(c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

/// Aligned columns, each cell made [`plain`].
pub(super) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell).into_owned())));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

/// Leaves only the one that is named in an answer's list of `upstreams`.
pub(super) fn keep_upstream(answer: &mut Value, name: Option<&str>) -> anyhow::Result<()> {
    let upstreams = answer.get_mut("upstreams").and_then(Value::as_array_mut);
    let Some((name, upstreams)) = name.zip(upstreams) else { return Ok(()) };
    let advice = suggest(name, upstreams.iter().filter_map(|upstream| upstream["name"].as_str()));
    upstreams.retain(|upstream| upstream["name"] == name);
    ensure!(!upstreams.is_empty(), "no upstream is named `{name}`; {}", plain(&advice));
    Ok(())
}

/// A line for each entry, with the title beside the first.
pub(super) fn section(title: &str, entries: Vec<String>) -> impl Iterator<Item = String> {
    let titles = [title].into_iter().chain(std::iter::repeat(""));
    titles.zip(entries).map(|(title, entry)| format!("  {title:9}{entry}"))
}

pub(super) fn plain_lines(lines: &[String]) -> String {
    lines.iter().map(|line| plain(line).into_owned() + "\n").collect()
}

pub(super) fn upstream_path(upstream: &str, action: &str) -> String {
    format!("/api/upstreams/{}/{action}", utf8_percent_encode(upstream, NON_ALPHANUMERIC))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_alone_is_on_loopback() {
        for given in ["7411", " 7411\n", "127.0.0.1:7411", "http://127.0.0.1:7411"] {
            assert_eq!(admin_url(given), "http://127.0.0.1:7411");
        }
    }

    #[test]
    fn escapes_what_a_terminal_would_obey_and_nothing_else() {
        assert_eq!(plain("a\x1b[2J\r\n\u{9b}\u{202e}"), r"a\u{1b}[2J\r\n\u{9b}\u{202e}");
        assert_eq!(plain(r#"模型 "é" \ 4o"#), r#"模型 "é" \ 4o"#);
    }
}
