//! The certificate authority (CA) for intercepted hosts.
//!
//! Each domain has a root of its own, so that adding a name leaves the roots that running apps have
//! loaded valid. A root signs one intermediate, and its key is then dropped. Both carry the name
//! constraints (RFC 5280, section 4.2.1.10), since Java ignores those of a root.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use quick_cache::sync::Cache;
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DnType, ExtendedKeyUsagePurpose,
    GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose, NameConstraints,
    PKCS_ECDSA_P256_SHA256,
};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, pem::PemObject},
    server::{ServerSessionMemoryCache, StoresServerSessions},
};
use serde::{Deserialize, Serialize};

use crate::upstream::crypto_provider;

const DAY: Duration = Duration::from_secs(24 * 3600);
const LEAF_LIFE: Duration = Duration::from_secs(30 * DAY.as_secs());
const MAX_CACHED_HOSTS: usize = 1024;
const MAX_SESSIONS: usize = 1024;

/// The CA of one domain, in PEM. It never expires, since that would fail a running app.
#[derive(Serialize, Deserialize)]
pub struct DomainCa {
    domain: String,
    /// Tells its certificates' subjects from those of another CA for the domain.
    id: String,
    root: String,
    intermediate: String,
    intermediate_key: String,
}

pub struct CertificateAuthority {
    /// The oldest first: of those that cover a host, it is the one that every app has loaded.
    domains: Vec<DomainCa>,
    /// Each host's settings, and when its certificate was issued.
    issued: Cache<String, (Arc<ServerConfig>, SystemTime)>,
    sessions: Arc<dyn StoresServerSessions>,
}

/// Whether `name` is `domain` or lies under it, which is what a name constraint permits.
pub fn is_within(domain: &str, name: &str) -> bool {
    name.strip_suffix(domain).is_some_and(|labels| labels.is_empty() || labels.ends_with('.'))
}

impl DomainCa {
    fn generate(domain: &str) -> Result<Self, rcgen::Error> {
        let id = format!("{:016x}", fastrand::u64(..));
        let (root_key, key) = (new_key()?, new_key()?);
        let root = ca_params(domain, &format!("seawall root {id}"), 1);
        let mut intermediate = intermediate_params(domain, &id);
        intermediate.use_authority_key_identifier_extension = true;
        Ok(Self {
            root: root.self_signed(&root_key)?.pem(),
            intermediate: intermediate.signed_by(&key, &Issuer::new(root, root_key))?.pem(),
            intermediate_key: key.serialize_pem(),
            domain: domain.into(),
            id,
        })
    }

    /// Python verifies strictly from 3.13, and so needs the key usages and identifiers.
    fn issue(&self, host: &str, now: SystemTime) -> anyhow::Result<ServerConfig> {
        let mut params = CertificateParams::new([host.to_owned()])?;
        params.distinguished_name.push(DnType::CommonName, "seawall interception");
        params.not_before = (now - DAY).into();
        params.not_after = (now + LEAF_LIFE).into();
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;

        let issuer_key = KeyPair::from_pem(&self.intermediate_key)?;
        let issuer = Issuer::new(intermediate_params(&self.domain, &self.id), issuer_key);
        let key = new_key()?;
        let chain = vec![
            params.signed_by(&key, &issuer)?.der().clone(),
            CertificateDer::from_pem_slice(self.intermediate.as_bytes())?,
        ];
        Ok(ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?)
    }
}

/// P-256 signs many times faster than the library's default, P-384.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}

fn intermediate_params(domain: &str, id: &str) -> CertificateParams {
    ca_params(domain, &format!("seawall intermediate {id}"), 0)
}

fn ca_params(domain: &str, subject: &str, levels_below: u8) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, subject);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(levels_below));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    // A constraint on names alone would leave it free to sign for any address.
    let everywhere =
        [CidrSubnet::from_v4_prefix([0; 4], 0), CidrSubnet::from_v6_prefix([0; 16], 0)];
    params.name_constraints = Some(NameConstraints {
        permitted_subtrees: vec![GeneralSubtree::DnsName(domain.into())],
        excluded_subtrees: everywhere.map(GeneralSubtree::IpAddress).into(),
    });
    params
}

impl CertificateAuthority {
    /// Adds to `domains` a CA for each of the `names`, such as `*.example.com`, that none covers.
    pub fn covering(names: &[String], mut domains: Vec<DomainCa>) -> anyhow::Result<Self> {
        let mut wanted = Vec::from_iter(names.iter().map(|name| name.trim_start_matches("*.")));
        wanted.sort_by_key(|domain| domain.len());
        for domain in wanted {
            if !domains.iter().any(|ca| is_within(&ca.domain, domain)) {
                domains.push(DomainCa::generate(domain)?);
            }
        }
        let sessions = ServerSessionMemoryCache::new(MAX_SESSIONS);
        Ok(Self { domains, issued: Cache::new(MAX_CACHED_HOSTS), sessions })
    }

    pub fn domains(&self) -> &[DomainCa] {
        &self.domains
    }

    /// What apps must trust, in PEM.
    pub fn roots(&self) -> String {
        self.domains.iter().map(|ca| ca.root.as_str()).collect()
    }

    /// `host` is in lower case. Its certificate is cached for a day.
    pub fn server_config(&self, host: &str, now: SystemTime) -> anyhow::Result<Arc<ServerConfig>> {
        let is_fresh = |at| now.duration_since(at).is_ok_and(|age| age < DAY);
        if let Some((config, _)) = self.issued.get(host).filter(|(_, at)| is_fresh(*at)) {
            return Ok(config);
        }
        let ca = self.domains.iter().find(|ca| is_within(&ca.domain, host));
        let mut config = ca.context("the CA does not cover this host")?.issue(host, now)?;
        // HTTP/1.1 is preferred, since a WebSocket needs it.
        config.alpn_protocols = vec![b"http/1.1".into(), b"h2".into()];
        config.session_storage = Arc::clone(&self.sessions);
        let config = Arc::new(config);
        self.issued.insert(host.into(), (Arc::clone(&config), now));
        Ok(config)
    }
}

/// `roots`, followed by `others` in PEM.
pub fn bundle(roots: &str, others: &[CertificateDer]) -> String {
    let others = others.iter().map(|der| pem::encode(&pem::Pem::new("CERTIFICATE", der.to_vec())));
    others.fold(roots.into(), |bundle, certificate| bundle + &certificate)
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConnection};

    use super::*;

    fn authority(names: &[&str], domains: Vec<DomainCa>) -> CertificateAuthority {
        let names = Vec::from_iter(names.iter().map(ToString::to_string));
        CertificateAuthority::covering(&names, domains).unwrap()
    }

    /// What a client that trusts `roots` makes of the server's first flight.
    fn verify(roots: &str, server: Arc<ServerConfig>, host: &str) -> Result<(), rustls::Error> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(CertificateDer::pem_slice_iter(roots.as_bytes()).flatten());
        let config = ClientConfig::builder_with_provider(crypto_provider());
        let config = config.with_safe_default_protocol_versions()?.with_root_certificates(store);
        let name = host.to_owned().try_into().unwrap();
        let mut client = ClientConnection::new(config.with_no_client_auth().into(), name)?;
        let mut server = ServerConnection::new(server)?;
        let (mut hello, mut flight) = (Vec::new(), Vec::new());
        client.write_tls(&mut hello).unwrap();
        server.read_tls(&mut &hello[..]).unwrap();
        server.process_new_packets()?;
        server.write_tls(&mut flight).unwrap();
        client.read_tls(&mut &flight[..]).unwrap();
        client.process_new_packets()?;
        assert!(!client.is_handshaking());
        Ok(())
    }

    #[test]
    fn its_key_can_sign_for_no_other_name_or_address() {
        let ca = authority(&["*.sms.invalid"], Vec::new());
        for (host, is_valid) in [
            ("api.sms.invalid", true),
            ("bank.invalid", false),
            ("notsms.invalid", false),
            ("127.0.0.1", false),
            ("::1", false),
        ] {
            let server = ca.domains[0].issue(host, SystemTime::now()).unwrap().into();
            // Java goes by the intermediate's constraints alone.
            for anchor in [&ca.domains[0].root, &ca.domains[0].intermediate] {
                assert_eq!(verify(anchor, Arc::clone(&server), host).is_ok(), is_valid, "{host}");
            }
        }
    }

    #[test]
    fn roots_that_were_loaded_stay_valid_as_names_are_added() {
        let first = authority(&["api.sms.invalid"], Vec::new());
        let loaded = first.roots();
        let second = authority(&["*.sms.invalid", "mail.invalid"], first.domains);
        let server = |host| second.server_config(host, SystemTime::now()).unwrap();
        verify(&loaded, server("api.sms.invalid"), "api.sms.invalid").unwrap();
        for host in ["verify.sms.invalid", "mail.invalid"] {
            verify(&loaded, server(host), host).unwrap_err();
            verify(&second.roots(), server(host), host).unwrap();
        }
    }

    #[test]
    fn a_certificate_is_cached_for_a_day() {
        let (ca, t0) = (authority(&["sms.invalid"], Vec::new()), SystemTime::now());
        let at = |time| ca.server_config("sms.invalid", time).unwrap();
        let first = at(t0);
        assert!(Arc::ptr_eq(&first, &at(t0 + DAY / 2)));
        assert!(!Arc::ptr_eq(&first, &at(t0 + DAY)));
    }
}
