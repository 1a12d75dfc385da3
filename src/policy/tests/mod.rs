mod errors;
mod extending;
mod file_values;
mod forms;
mod hosts;
mod intercept;
mod layers;
mod mistakes;
mod modes;
mod pools;
mod properties;
mod routing;
mod settling;
mod shipped;
mod usage;

use std::{fs, path::Path, sync::Arc, time::Duration};

use tempfile::TempDir;

use super::{load::PolicySource, yaml::files, *};

fn variable(name: &str) -> Option<String> {
    let value = match name {
        "SECRET" => "hunter2\n",
        "FIVE" => "5",
        "OFF" => "off",
        "EMPTY" => "",
        "STRUCTURE" => "a }, url: ${SECRET} # b",
        _ => return None,
    };
    Some(value.into())
}

fn load(path: Option<&Path>) -> Result<Policy, Problems> {
    load_from(path, &mut FileCache::default())
}

fn inspect(yaml: &str) -> Result<Inspection<'static>, Problems> {
    Inspection::of(PolicySource::Text(yaml), &variable, false)
}

fn policy(yaml: &str) -> Policy {
    inspect(yaml).unwrap().policy
}

fn problems(yaml: &str) -> String {
    inspect(yaml).err().unwrap_or_else(|| panic!("accepted: {yaml}")).to_string()
}

/// A policy whose one upstream has these keys, in flow style.
fn api(keys: &str) -> String {
    format!("upstreams: {{ api: {{ url: 'http://api.test', {keys} }} }}")
}

fn route_for(policy: &Policy, call: &str) -> Arc<Route> {
    let (method, path) = call.split_once(' ').unwrap();
    let upstream = &policy.upstreams[0];
    upstream.routes[upstream.route_index(&method.parse().unwrap(), path)].clone()
}

fn route(keys: &str) -> Arc<Route> {
    route_for(&policy(&api(keys)), "GET /")
}

fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}
