//! Keeps the CA over restarts, and writes out what apps must trust.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::Context;

use super::authority::{CertificateAuthority, bundle};
use crate::{
    policy::{Policy, StoreLocation},
    store,
    util::file::replace,
};

const KEYS: &str = "keys.json";

/// The files from which apps take their trust.
pub struct TrustFiles {
    /// seawall's roots alone.
    pub roots: PathBuf,
    /// Those and the system's, for a client that takes one file in place of the system's.
    pub bundle: PathBuf,
}

pub fn open(
    policy: &Policy,
    names: &[String],
) -> anyhow::Result<(CertificateAuthority, TrustFiles)> {
    let written = match &policy.store.backend {
        StoreLocation::Sqlite { path } => path.clone(),
        _ => None,
    };
    let usual = [written, store::default_folder()].into_iter().flatten().map(|it| it.join("ca"));
    // Running apps go on trusting a CA that was made before `store.path` was written.
    let usual = usual.min_by_key(|folder| !folder.join(KEYS).exists());
    let folder = policy.intercept.ca_path.clone().or(usual);
    let folder = folder.context("this user has no state folder for the CA; set `ca.path`")?;
    let ca = extend(&folder, names)
        .with_context(|| format!("cannot keep the CA in {} (`ca.path`)", folder.display()))?;
    let public = policy.intercept.ca_public_path.as_ref().unwrap_or(&folder);
    let files = TrustFiles::write(public, &ca.roots())
        .with_context(|| format!("cannot write to {} (`ca.public_path`)", public.display()))?;
    Ok((ca, files))
}

fn extend(folder: &Path, names: &[String]) -> anyhow::Result<CertificateAuthority> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    // Two that start together must not each make a CA, and one be lost.
    let lock = File::open(folder)?;
    lock.lock()?;
    let domains = match fs::read(folder.join(KEYS)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        // The parser's message could quote a key.
        json => serde_json::from_slice(&json?).ok().with_context(|| {
            format!("{KEYS} is damaged; delete it, and restart the apps that trust it")
        })?,
    };
    let ca = CertificateAuthority::covering(names, domains)?;
    replace(&folder.join(KEYS), serde_json::to_string(ca.domains())?, 0o600)?;
    lock.sync_all()?;
    Ok(ca)
}

impl TrustFiles {
    pub fn write(folder: &Path, roots: &str) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let folder = std::path::absolute(folder)?;
        let files = Self { roots: folder.join("ca.pem"), bundle: folder.join("bundle.pem") };
        replace(&files.roots, roots, 0o644)?;
        let system = rustls_native_certs::load_native_certs().certs;
        if system.is_empty() {
            tracing::warn!("the system has no root certificates, so apps will trust no other host");
        }
        replace(&files.bundle, bundle(roots, &system), 0o644)?;
        Ok(files)
    }

    /// The variables by which runtimes find them.
    pub fn variables(&self) -> [(&'static str, &Path); 5] {
        [
            ("NODE_EXTRA_CA_CERTS", &self.roots),
            ("SSL_CERT_FILE", &self.bundle),
            ("REQUESTS_CA_BUNDLE", &self.bundle),
            ("CURL_CA_BUNDLE", &self.bundle),
            ("AWS_CA_BUNDLE", &self.bundle),
        ]
    }
}
