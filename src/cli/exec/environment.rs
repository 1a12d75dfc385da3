//! The variables that point an app at seawall, and the notice that says what they reach.

use std::{
    env,
    ffi::OsString,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
};

use anyhow::Context;
use rustls::pki_types::CertificateDer;
use tempfile::TempDir;

use super::base_urls::{self, Choice};
use crate::{
    cli::client::plain,
    policy::{Policy, hosts_overlap},
    server::{Server, TrustFiles, bundle, is_within, url_of},
    upstream::{LOOPBACK, proxy_variable},
};

const PROXY_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

pub struct Environment {
    pub variables: Vec<(String, OsString)>,
    pub notice: String,
    /// Holds certificates, and no key.
    trust_folder: Option<TempDir>,
}

fn given(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The certificates in the file or folder that a variable names, if it is set.
fn roots_in(variable: &str) -> Option<Vec<CertificateDer<'static>>> {
    let path = PathBuf::from(given(variable)?);
    let (file, folder) = if path.is_dir() { (None, Some(&*path)) } else { (Some(&*path), None) };
    Some(rustls_native_certs::load_certs_from_paths(file, folder).certs)
}

/// Such as that of a company's proxy, which only Node or Python may have been told of.
pub fn apps_own_roots() -> Vec<CertificateDer<'static>> {
    ["NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE"]
        .into_iter()
        .filter_map(roots_in)
        .flatten()
        .collect()
}

impl Environment {
    pub fn of(server: &Server) -> anyhow::Result<Self> {
        let policy = &server.proxy.snapshot().policy;
        let (url, admin) = (url_of(server.addresses.proxy), url_of(server.addresses.admin));
        let mut this = Self { variables: Vec::new(), notice: String::new(), trust_folder: None };
        this.set("SEAWALL_URL", &url);
        this.set("SEAWALL_ADMIN", &admin);
        this.reach_upstreams(server, policy);

        // Even with nothing intercepted, a proxy of the app's own must not get its calls to seawall.
        let exceptions = proxy_variable("NO_PROXY").unwrap_or_default();
        let no_proxy = no_proxy(&exceptions, &policy.intercepted_names());
        ["NO_PROXY", "no_proxy"].into_iter().for_each(|name| this.set(name, &no_proxy));
        if let Some(forward) = &server.forward {
            PROXY_VARIABLES.into_iter().for_each(|name| this.set(name, &url));
            this.set("NODE_USE_ENV_PROXY", given("NODE_USE_ENV_PROXY").unwrap_or("1".into()));
            this.trust(&forward.roots()).context("cannot write the CA's certificates to TMPDIR")?;
        }
        this.say(&format!("status page at {admin}; `seawall report` says what was saved"));
        Ok(this)
    }

    fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.variables.push((name.into(), value.into()));
    }

    fn say(&mut self, line: &str) {
        self.notice += &format!("seawall: {}\n", plain(line));
    }

    fn reach_upstreams(&mut self, server: &Server, policy: &Policy) {
        let choices = base_urls::choose(policy, given);
        for upstream in &policy.upstreams {
            let (mut ways, mut obstacle) = (Vec::new(), None);
            for (_, variable, choice) in choices.iter().filter(|it| it.0.name == upstream.name) {
                match choice {
                    Choice::Set => {
                        self.set(variable, server.addresses.base_url(upstream));
                        ways.push(format!("by {variable}"));
                    }
                    Choice::PointsElsewhere => {
                        obstacle = Some(format!("{variable} names another server, and is left so"));
                    }
                    Choice::Unless(other) => {
                        obstacle = Some(format!("{variable} would redirect clients of {other}"));
                    }
                    Choice::Contested(other) => {
                        obstacle = Some(format!("{other} also has `sdk_env: {variable}`"));
                    }
                }
            }
            if !upstream.intercept.is_empty() {
                let note = upstream.sdk.intercept_note.as_ref().map(|note| format!(" ({note})"));
                let (names, note) = (upstream.intercept.join(", "), note.unwrap_or_default());
                ways.push(format!("by intercepting {names}{note}"));
            }
            let name = &upstream.name;
            if ways.is_empty() {
                let why = obstacle.unwrap_or("its SDKs read no base URL variable".into());
                let url = server.addresses.base_url(upstream);
                self.say(&format!("{name} is not reached: {why}; it is served at {url}"));
            } else {
                self.say(&format!("{name} is reached {}", ways.join(", and ")));
            }
        }
    }

    /// Adds `roots` to whatever each variable had the app trust.
    fn trust(&mut self, roots: &str) -> anyhow::Result<()> {
        // The app may change to another user.
        let mut builder = tempfile::Builder::new();
        let folder =
            builder.prefix("seawall-").permissions(Permissions::from_mode(0o755)).tempdir()?;
        let files = TrustFiles::write(folder.path(), roots)?;
        self.set("SEAWALL_CA_FILE", &files.roots);
        for (name, usual) in files.variables() {
            let Some(trusted) = roots_in(name) else {
                self.set(name, usual);
                continue;
            };
            let joined = files.roots.with_file_name(format!("{name}.pem"));
            fs::write(&joined, bundle(roots, &trusted))?;
            self.set(name, joined);
        }
        self.trust_folder = Some(folder);
        Ok(())
    }
}

/// Loopback, and the app's `exceptions` but for those that would take an intercepted name around
/// seawall. seawall itself still follows them all.
fn no_proxy(exceptions: &str, intercepted: &[String]) -> String {
    let hides = |entry: &str, name: &str| {
        let domain = entry.trim_start_matches(['*', '.']).to_ascii_lowercase();
        let domain = domain.split(':').next().unwrap_or_default();
        entry == "*" || is_within(domain, name) || hosts_overlap(domain, name)
    };
    let entries = exceptions.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let kept = Vec::from_iter(entries.filter(|it| !intercepted.iter().any(|name| hides(it, name))));
    // Most clients know `*` only when it stands alone.
    if kept == ["*"] { "*".into() } else { [&[LOOPBACK], &kept[..]].concat().join(",") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_exception_takes_an_intercepted_name_around_seawall() {
        let names = ["*.sms.invalid".into(), "api.mail.invalid".into()];
        let hiding = "*, .SMS.invalid,api.sms.invalid:443,mail.invalid,invalid";
        assert_eq!(no_proxy(hiding, &names), LOOPBACK);
        let others = "10.0.0.0/8,.corp.invalid,ail.invalid,fd00::1,::2";
        assert_eq!(no_proxy(others, &names), format!("{LOOPBACK},{others}"));
        assert_eq!(no_proxy("*", &[]), "*");
    }
}
