//! `seawall digest`: the week's errors, from Prometheus.

mod prometheus;
mod render;
mod week;

use anyhow::{Context, ensure};
use http::Method;
use prometheus::Prometheus;

use super::client::{plain, runtime};
use crate::upstream::Client;

const TOKEN_VARIABLE: &str = "SEAWALL_PROMETHEUS_TOKEN";

#[derive(clap::Args)]
pub(super) struct DigestArgs {
    /// Such as http://prometheus:9090. A bearer token is read from SEAWALL_PROMETHEUS_TOKEN
    #[arg(long, value_name = "URL")]
    prometheus: String,
    /// Count only the series with these labels, such as 'namespace="shop"'
    #[arg(long, value_name = "MATCHERS", default_value = "", hide_default_value = true)]
    selector: String,
    /// Also post the digest to this incoming webhook
    #[arg(long, value_name = "URL", env = "SEAWALL_SLACK_WEBHOOK", hide_env_values = true)]
    slack_webhook: Option<String>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &DigestArgs) -> anyhow::Result<()> {
    let mut client = Client::new(&args.prometheus).context("--prometheus")?;
    if let Some(token) = std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.is_empty()) {
        client = client.with_bearer(&token).context(TOKEN_VARIABLE)?;
    }
    let webhook = args.slack_webhook.as_deref().map(str::trim).filter(|url| !url.is_empty());
    let slack = webhook.map(Client::new).transpose().context("--slack-webhook")?;

    let runtime = runtime()?;
    let digest = runtime.block_on(week::read(&Prometheus::new(client), &args.selector))?;
    super::print(match args.json {
        true => serde_json::to_string_pretty(&digest)? + "\n",
        false => render::terminal(&digest),
    })?;

    let Some(slack) = slack else { return Ok(()) };
    let answer = runtime.block_on(slack.send(Method::POST, "", render::slack(&digest).to_string()));
    let answer = answer.context("cannot post to Slack")?;
    let (status, words) = (answer.status(), String::from_utf8_lossy(answer.body()));
    // Slack's reason is one word. Another server's page may quote the webhook's secret path.
    let reason =
        words.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_').then_some(words);
    ensure!(status.is_success(), "Slack answered {status} {}", plain(&reason.unwrap_or_default()));
    Ok(())
}
