//! The standard `OTEL_*` variables.

use std::{str::FromStr, time::Duration};

use anyhow::{Context, bail, ensure};
use http::{
    HeaderName, HeaderValue,
    header::{CONTENT_ENCODING, CONTENT_TYPE},
};
use indexmap::IndexMap;
use percent_encoding::percent_decode_str;

use super::{context::Sampler, otlp::Encoding};
use crate::{
    policy::{Secret, Tls},
    upstream::Client,
};

const GRPC_PORT: &str = ":4317";

pub(super) struct TraceSettings {
    pub client: Client,
    pub encoding: Encoding,
    pub gzip: bool,
    pub sampler: Sampler,
    pub resource: IndexMap<String, String>,
    /// How long a span waits for others to share its request.
    pub delay: Duration,
}

struct OtelVariables<F>(F);

impl TraceSettings {
    /// `None` unless traces are asked for.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> anyhow::Result<Option<Self>> {
        let variables = OtelVariables(variable);
        let Some(endpoint) = variables.endpoint()? else { return Ok(None) };
        let encoding = match variables.exporter("PROTOCOL").as_deref() {
            None | Some("http/protobuf") => Encoding::Protobuf,
            Some("http/json") => Encoding::Json,
            Some(other) => bail!(
                "seawall does not speak the OTLP protocol {other}. Set OTEL_EXPORTER_OTLP_PROTOCOL \
                 to http/protobuf, and give the collector's HTTP port, usually 4318"
            ),
        };
        let gzip = match variables.exporter("COMPRESSION").as_deref() {
            None | Some("none") => false,
            Some("gzip") => true,
            Some(other) => bail!("OTEL_EXPORTER_OTLP_COMPRESSION is {other}, not gzip or none"),
        };

        let mut client =
            Client::with_tls(&endpoint, variables.tls()?).context("OTEL_EXPORTER_OTLP_ENDPOINT")?;
        if client.host().ends_with(GRPC_PORT) {
            tracing::warn!("traces go over HTTP, but port 4317 is usually for gRPC; try 4318");
        }
        for (name, value) in pairs(variables.exporter("HEADERS"), "OTEL_EXPORTER_OTLP_HEADERS")? {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            let (name, value) = header.context("OTEL_EXPORTER_OTLP_HEADERS holds a bad header")?;
            client.headers.insert(name, value);
        }
        client.headers.insert(CONTENT_TYPE, HeaderValue::from_static(encoding.content_type()));
        if gzip {
            client.headers.insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let timeout = number::<u32>(variables.exporter("TIMEOUT"), "OTEL_EXPORTER_OTLP_TIMEOUT")?;
        client.timeout =
            Duration::from_millis(timeout.filter(|&it| it > 0).unwrap_or(10_000).into());
        let delay = variables.number::<u32>("OTEL_BSP_SCHEDULE_DELAY")?.unwrap_or(1000);

        let (sampler, resource) = (variables.sampler()?, variables.resource()?);
        let delay = Duration::from_millis(delay.into());
        Ok(Some(Self { client, encoding, gzip, sampler, resource, delay }))
    }
}

impl<F: Fn(&str) -> Option<String>> OtelVariables<F> {
    fn word(&self, name: &str) -> Option<String> {
        self.0(name).map(|word| word.to_ascii_lowercase())
    }

    fn number<T: FromStr>(&self, name: &str) -> anyhow::Result<Option<T>> {
        number(self.0(name), name)
    }

    /// The setting for traces, or else the one for all signals.
    fn exporter(&self, key: &str) -> Option<String> {
        self.0(&format!("OTEL_EXPORTER_OTLP_TRACES_{key}"))
            .or_else(|| self.0(&format!("OTEL_EXPORTER_OTLP_{key}")))
    }

    fn endpoint(&self) -> anyhow::Result<Option<String>> {
        let exporters = self.word("OTEL_TRACES_EXPORTER");
        let disabled = self.word("OTEL_SDK_DISABLED").as_deref() == Some("true");
        if disabled || exporters.as_deref() == Some("none") {
            return Ok(None);
        }
        if let Some(names) = &exporters {
            let has_otlp = names.split(',').any(|name| name.trim() == "otlp");
            ensure!(has_otlp, "OTEL_TRACES_EXPORTER is {names}, and seawall has only otlp");
        }
        let base = self.0("OTEL_EXPORTER_OTLP_ENDPOINT");
        let base = base.or(exporters.map(|_| "http://localhost:4318".into()));
        let for_traces = base.map(|base| format!("{}/v1/traces", base.trim_end_matches('/')));
        Ok(self.0("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").or(for_traces))
    }

    fn tls(&self) -> anyhow::Result<Tls> {
        let read = |key: &str| {
            let text = self.exporter(key).map(std::fs::read_to_string).transpose();
            text.with_context(|| format!("cannot read the file in OTEL_EXPORTER_OTLP_{key}"))
        };
        let client = read("CLIENT_CERTIFICATE")?.zip(read("CLIENT_KEY")?.map(Secret::new));
        Ok(Tls { ca: read("CERTIFICATE")?, client })
    }

    fn sampler(&self) -> anyhow::Result<Sampler> {
        let name = self.word("OTEL_TRACES_SAMPLER").unwrap_or("parentbased_always_on".into());
        let at_root = name.strip_prefix("parentbased_");
        let ratio = match at_root.unwrap_or(&name) {
            "always_on" => 1.0,
            "always_off" => 0.0,
            "traceidratio" => self.number("OTEL_TRACES_SAMPLER_ARG")?.unwrap_or(1.0),
            _ => bail!(
                "OTEL_TRACES_SAMPLER is {name}. seawall has always_on, always_off and \
                 traceidratio, each also with parentbased_ before it"
            ),
        };
        ensure!((0.0..=1.0).contains(&ratio), "OTEL_TRACES_SAMPLER_ARG must be from 0 to 1");
        Ok(Sampler { follows_parent: at_root.is_some(), ratio })
    }

    fn resource(&self) -> anyhow::Result<IndexMap<String, String>> {
        let own = [("service.name", "seawall"), ("service.version", env!("CARGO_PKG_VERSION"))];
        let mut resource = IndexMap::from_iter(own.map(|(key, value)| (key.into(), value.into())));
        resource.extend(pairs(self.0("OTEL_RESOURCE_ATTRIBUTES"), "OTEL_RESOURCE_ATTRIBUTES")?);
        resource.extend(self.0("OTEL_SERVICE_NAME").map(|name| ("service.name".into(), name)));
        Ok(resource)
    }
}

fn number<T: FromStr>(text: Option<String>, name: &str) -> anyhow::Result<Option<T>> {
    let parse = |text: String| text.parse().ok().with_context(|| format!("{name} is not a number"));
    text.map(parse).transpose()
}

/// `a=1,b=two%20words`. The error does not quote the text, which may hold a key.
fn pairs(text: Option<String>, name: &str) -> anyhow::Result<Vec<(String, String)>> {
    let decode = |text: &str| percent_decode_str(text.trim()).decode_utf8_lossy().into_owned();
    let pair = |pair: &str| pair.split_once('=').map(|(key, value)| (decode(key), decode(value)));
    let text = text.unwrap_or_default();
    let pairs: Option<_> = text.split(',').filter(|it| !it.trim().is_empty()).map(pair).collect();
    pairs.with_context(|| format!("{name} must have the form a=1,b=2"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT=http://all:4318/base/";

    fn variables<'v>(set: &'v [&str]) -> impl Fn(&str) -> Option<String> + 'v {
        |name| set.iter().find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()))
    }

    #[test]
    fn finds_the_endpoint_as_the_standard_says() {
        let endpoint = |set: &[&str]| OtelVariables(variables(set)).endpoint().unwrap();
        assert_eq!(endpoint(&["OTEL_SERVICE_NAME=shop"]), None);
        assert_eq!(endpoint(&[ENDPOINT, "OTEL_SDK_DISABLED=TRUE"]), None);
        assert_eq!(endpoint(&[ENDPOINT, "OTEL_TRACES_EXPORTER=none"]), None);
        assert_eq!(endpoint(&[ENDPOINT]).unwrap(), "http://all:4318/base/v1/traces");
        let own = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=http://own/spans";
        assert_eq!(endpoint(&[ENDPOINT, own]).unwrap(), "http://own/spans");
        let by_name = "OTEL_TRACES_EXPORTER=console, otlp";
        assert_eq!(endpoint(&[by_name]).unwrap(), "http://localhost:4318/v1/traces");
    }

    #[test]
    fn names_the_variable_that_is_wrong_and_quotes_no_header() {
        for wrong in [
            "OTEL_EXPORTER_OTLP_PROTOCOL=grpc",
            "OTEL_EXPORTER_OTLP_HEADERS=hunter2",
            "OTEL_EXPORTER_OTLP_HEADERS=key=hunter2%0A",
            "OTEL_EXPORTER_OTLP_COMPRESSION=zstd",
            "OTEL_EXPORTER_OTLP_TIMEOUT=10s",
            "OTEL_EXPORTER_OTLP_ENDPOINT=collector:4318",
            "OTEL_TRACES_EXPORTER=zipkin",
            "OTEL_TRACES_SAMPLER=xray",
            "OTEL_TRACES_SAMPLER_ARG=NaN",
        ] {
            let set = [wrong, ENDPOINT, "OTEL_TRACES_SAMPLER=traceidratio"];
            let error = format!("{:#}", TraceSettings::read(variables(&set)).err().unwrap());
            let name = wrong.split_once('=').unwrap().0;
            assert!(error.contains(name) && !error.contains("hunter2"), "{wrong}: {error}");
        }
    }
}
