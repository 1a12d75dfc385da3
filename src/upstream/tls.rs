//! TLS settings for one target.

use std::sync::{Arc, LazyLock, OnceLock};

use rustls::{
    ClientConfig, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::BoxError;
use crate::policy::Tls;

static FURTHER_ROOTS: OnceLock<Vec<CertificateDer<'static>>> = OnceLock::new();

/// Read at the first TLS connection, which keeps it out of the time to start.
static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.add_parsable_certificates(FURTHER_ROOTS.get().cloned().unwrap_or_default());
    Arc::new(roots)
});

/// Adds to the system's roots, for this process. It must come before any TLS connection.
pub fn trust_also(roots: Vec<CertificateDer<'static>>) {
    let _ = FURTHER_ROOTS.set(roots);
}

pub fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

pub(super) fn client_config(tls: &Tls) -> Result<ClientConfig, BoxError> {
    let mut roots = Arc::clone(&SYSTEM_ROOTS);
    for certificate in certificates(tls.ca.as_deref().unwrap_or_default())? {
        Arc::make_mut(&mut roots).add(certificate)?;
    }
    let builder = ClientConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let Some((chain, key)) = &tls.client else { return Ok(builder.with_no_client_auth()) };
    let key = PrivateKeyDer::from_pem_slice(key.expose().as_bytes())?;
    Ok(builder.with_client_auth_cert(certificates(chain)?, key)?)
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, BoxError> {
    Ok(CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()?)
}
