//! Addresses, and the files that secure them.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    rc::Rc,
    sync::Arc,
};

use http::uri::Authority;
use rustls::{
    RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use serde_json::{Value as Json, json};
use url::Url;

use super::{
    read::{FromYaml, ON, Scalar, SharedList},
    reader::Reader,
    scalars::text_or_number,
    schema::{Definitions, or_words},
};
use crate::policy::{
    model::{Secret, is_host_name},
    yaml::{tree::Node, variables::is_variable_name},
};

impl Scalar for SocketAddr {
    const EXPECTED: &str = "an IP address and a port, such as 127.0.0.1:7410 or 0.0.0.0:7410";

    fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase();
        match text.strip_prefix("localhost:").unwrap_or(&text).parse() {
            Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
            Err(_) => text.parse().map_err(|_| Self::unexpected()),
        }
    }

    fn json_schema() -> Json {
        text_or_number()
    }
}

/// No message quotes a URL, which may hold a password.
fn parse_url(text: &str, schemes: &[&str]) -> Result<Url, String> {
    let scheme = text.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
    if !scheme.is_some_and(|scheme| schemes.contains(&scheme.as_str())) {
        return Err(format!("begin the URL with {}://", schemes.join(":// or ")));
    }
    if text.contains(char::is_whitespace) {
        return Err("a URL holds no spaces".into());
    }
    Url::parse(text).map_err(|error| format!("not a URL: {error}"))
}

/// Where an upstream is.
#[derive(Clone)]
pub struct BaseUrl {
    pub https: bool,
    pub authority: Authority,
    pub base_path: Rc<str>,
}

impl BaseUrl {
    /// Whether a connection to this URL would arrive at `listener`.
    pub fn reaches(&self, listener: SocketAddr) -> bool {
        let port = self.authority.port_u16().unwrap_or(if self.https { 443 } else { 80 });
        let ip = match self.authority.host().trim_matches(['[', ']']) {
            "localhost" | "0.0.0.0" => Some(Ipv4Addr::LOCALHOST.into()),
            host => host.parse::<IpAddr>().ok(),
        };
        let arrives =
            |ip: IpAddr| ip == listener.ip() || ip.is_loopback() && listener.ip().is_unspecified();
        port == listener.port() && ip.is_some_and(arrives)
    }

    fn of(url: &Url) -> Result<Self, String> {
        let authority = &url[url::Position::BeforeHost..url::Position::AfterPort];
        if url.port() == Some(0) || authority.contains(['*', '$']) {
            return Err("the URL needs a real host and port".into());
        }
        Ok(Self {
            https: url.scheme() == "https",
            authority: authority.parse().map_err(|_| "the URL's host is not a host name")?,
            base_path: url.path().trim_end_matches('/').into(),
        })
    }
}

impl Scalar for BaseUrl {
    const EXPECTED: &str = "a URL such as https://api.example.com";

    fn parse(text: &str) -> Result<Self, String> {
        let url = parse_url(text, &["https", "http"])?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(
                "take the user and password out of the URL, and set `headers.authorization`".into(),
            );
        }
        if url.query().is_some() || url.fragment().is_some() {
            return Err("end the URL before its ? or #: the query comes from each call".into());
        }
        Self::of(&url)
    }
}

#[derive(Clone)]
pub struct ProxyUrl {
    pub url: Secret,
    pub address: BaseUrl,
}

impl Scalar for ProxyUrl {
    const EXPECTED: &str = "a URL such as http://proxy:3128";

    fn parse(text: &str) -> Result<Self, String> {
        let url = parse_url(text, &["http"])?;
        if url.path() != "/" || url.query().is_some() || url.fragment().is_some() {
            return Err("end the URL after its port, and percent-encode / ? # in a password".into());
        }
        Ok(Self {
            url: Secret::new(url.as_str().trim_end_matches('/')),
            address: BaseUrl::of(&url)?,
        })
    }
}

#[derive(Clone)]
pub struct RedisUrl(pub Secret);

impl RedisUrl {
    pub fn has_tls(&self) -> bool {
        parse_url(self.0.expose(), &["rediss", "valkeys"]).is_ok()
    }
}

impl Scalar for RedisUrl {
    const EXPECTED: &str = "a URL such as redis://host:6379";

    fn parse(text: &str) -> Result<Self, String> {
        parse_url(text, &["redis", "rediss", "valkey", "valkeys", "redis+unix", "unix"])?;
        Ok(Self(Secret::new(text)))
    }
}

#[derive(Clone)]
pub struct Dsn(pub Secret);

impl Scalar for Dsn {
    const EXPECTED: &str = "a DSN such as https://KEY@HOST/PROJECT";

    fn parse(text: &str) -> Result<Self, String> {
        let url = parse_url(text, &["https", "http"])?;
        if url.username().is_empty() || url.path() == "/" {
            return Err(format!("expected {}", Self::EXPECTED));
        }
        Ok(Self(Secret::new(text)))
    }
}

#[derive(Clone)]
pub struct WebOrigin(pub String);

impl Scalar for WebOrigin {
    const EXPECTED: &str = "an origin such as http://localhost:3000";

    fn parse(text: &str) -> Result<Self, String> {
        let url = Url::parse(text).ok().filter(|url| url.has_host() && url.path().len() <= 1);
        let url = url.filter(|_| !text.contains(['*', '@', '?', '#']));
        let url = url.ok_or_else(|| format!("expected {}", Self::EXPECTED))?;
        Ok(Self(url[..url::Position::AfterPort].to_ascii_lowercase()))
    }
}

/// A name by which callers address seawall.
#[derive(Clone)]
pub struct AllowedHost(pub String);

impl Scalar for AllowedHost {
    const EXPECTED: &str = "a host name with no scheme or port";

    fn parse(text: &str) -> Result<Self, String> {
        is_host_name(text).then(|| Self(text.to_ascii_lowercase())).ok_or_else(Self::unexpected)
    }
}

/// A further host of an upstream. It needs a dot, to differ from an upstream's name in a path.
#[derive(Clone)]
pub struct HostPattern(pub String);

impl Scalar for HostPattern {
    const EXPECTED: &str =
        "a host such as api.example.com or *.example.com, with no scheme or port";

    fn parse(text: &str) -> Result<Self, String> {
        let name = text.strip_prefix("*.").unwrap_or(text);
        let fits = is_host_name(name) && name.contains('.');
        fits.then(|| Self(text.to_ascii_lowercase())).ok_or_else(Self::unexpected)
    }
}

#[derive(Clone)]
pub enum Intercept {
    OwnHosts,
    Names(SharedList<HostPattern>),
}

impl FromYaml for Intercept {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        if reader.is_one_of(node, ON) {
            return Some(Self::OwnHosts);
        }
        SharedList::read(node, reader).map(Self::Names)
    }

    fn schema(definitions: &mut Definitions) -> Json {
        or_words(Some(SharedList::<HostPattern>::schema(definitions)), json!(["on", true]))
    }
}

/// The name of an environment variable.
#[derive(Clone)]
pub struct VariableName(pub String);

impl Scalar for VariableName {
    const EXPECTED: &str = "the name of a variable, such as EXAMPLE_BASE_URL";

    fn parse(text: &str) -> Result<Self, String> {
        is_variable_name(text).then(|| Self(text.into())).ok_or_else(Self::unexpected)
    }
}

/// The text of a PEM file of certificates, or with `KEY` of a private key.
#[derive(Clone)]
pub struct Pem<const KEY: bool>(pub Arc<str>);

fn certificates(pem: &str) -> Option<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>().ok()
}

impl<const KEY: bool> FromYaml for Pem<KEY> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let pem = reader.secret_file(node)?;
        if KEY {
            if PrivateKeyDer::from_pem_slice(pem.as_bytes()).is_err() {
                return reader
                    .refuse(node, "the file holds no unencrypted private key in PEM form");
            }
        } else {
            let found = certificates(&pem).unwrap_or_default();
            if RootCertStore::empty().add_parsable_certificates(found).0 == 0 {
                return reader.refuse(node, "the file holds no sound certificate in PEM form");
            }
        }
        Some(Self(pem.into()))
    }

    fn schema(_: &mut Definitions) -> Json {
        json!({ "type": "string" })
    }
}

pub fn key_fits(chain: &Pem<false>, key: &Pem<true>) -> bool {
    let pair = certificates(&chain.0).zip(PrivateKeyDer::from_pem_slice(key.0.as_bytes()).ok());
    pair.is_some_and(|(chain, key)| {
        aws_lc_rs::sign::any_supported_type(&key)
            .is_ok_and(|key| CertifiedKey::new(chain, key).keys_match().is_ok())
    })
}
