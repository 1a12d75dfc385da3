//! A policy, put together from pieces of YAML.

use std::path::Path;

use super::*;

/// Free ports and a quick exit, unless a test says otherwise.
const BASE: &str = "
    listen: 127.0.0.1:0
    admin: { listen: 127.0.0.1:0 }
    shutdown: { drain: 10ms }
    workers: 2
";

#[derive(Clone)]
pub struct Policy {
    document: Value,
    pub(super) files: Vec<(String, String)>,
    pub(super) env: Vec<(String, String)>,
    pub(super) descriptors: Option<u32>,
}

impl Policy {
    pub fn new() -> Self {
        Self { document: parse(BASE), files: Vec::new(), env: Vec::new(), descriptors: None }
    }

    /// A policy whose one upstream is named `api`.
    pub fn api(upstream: &Upstream, settings: &str) -> Self {
        Self::new().upstream("api", upstream, settings)
    }

    /// Lays top-level settings over the policy, key by key.
    pub fn set(mut self, settings: &str) -> Self {
        merge(&mut self.document, parse(settings));
        self
    }

    /// Adds an upstream or changes one. Its `url` is the mock's, unless the settings give one.
    pub fn upstream(mut self, name: &str, upstream: &Upstream, settings: &str) -> Self {
        let body = &mut self.document["upstreams"][name];
        body["url"] = upstream.url().into();
        merge(body, parse(settings));
        self
    }

    pub fn store_in(mut self, folder: &Path) -> Self {
        self.document["store"]["path"] = json!(folder);
        self
    }

    /// Puts a file beside the policy.
    pub fn file(mut self, name: &str, contents: &str) -> Self {
        self.files.push((name.into(), contents.into()));
        self
    }

    /// Sets a variable in seawall's otherwise empty environment.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Limits the files that seawall may have open.
    pub fn descriptors(self, limit: u32) -> Self {
        Self { descriptors: Some(limit), ..self }
    }

    pub fn yaml(&self) -> String {
        serde_yaml::to_string(&self.document).unwrap()
    }

    pub async fn start(&self) -> Seawall {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(POLICY_FILE), self.yaml()).unwrap();
        Seawall::start_in(folder, POLICY_FILE, self).await
    }
}

fn parse(yaml: &str) -> Value {
    let value: Option<Value> = serde_yaml::from_str(yaml).expect("the test's YAML is invalid");
    value.unwrap_or_else(|| json!({}))
}

fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (key, value) in over {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, over) => *base = over,
    }
}
