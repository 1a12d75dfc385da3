//! The entry points: [`load_from`] to serve a policy, and [`Inspection`] to examine one.

use std::{collections::HashMap, mem, path::Path};

use super::{
    model::{Example, Policy, Upstream},
    problem::{Problem, Problems},
    raw::{
        policy_keys::{UpstreamKeys, misplaced_key_hint},
        read::Spanned,
        reader::{FileOrigin, Reader},
    },
    resolve::{policy::PolicyFiles, upstream::RawUpstream},
    yaml::{
        file_cache::FileCache,
        tree::{Node, same_key},
        variables::EnvLookup,
    },
};

/// Reads a file, or each YAML file directly in a folder. With no path, the built-in upstreams.
///
/// Takes from `cache` the files that it holds, and adds the others, even if the policy is refused.
pub fn load_from(path: Option<&Path>, cache: &mut FileCache) -> Result<Policy, Problems> {
    let mut reader = Reader::new(&environment, false, misplaced_key_hint);
    reader.cache = mem::take(cache).into();
    let loaded = compile(path.map_or(PolicySource::BuiltIn, PolicySource::Path), &mut reader);
    *cache = reader.cache.into_inner();
    Ok(loaded?.0)
}

/// Reads one document, whose relative paths count from the working folder.
pub fn parse(yaml: &str) -> Result<Policy, Problems> {
    Ok(Inspection::of(PolicySource::Text(yaml), &environment, false)?.policy)
}

fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

#[derive(Clone, Copy)]
pub(super) enum PolicySource<'a> {
    BuiltIn,
    Path(&'a Path),
    Text(&'a str),
}

/// A valid policy, together with the files that it was made from.
pub struct Inspection<'a> {
    pub policy: Policy,
    document: PolicyFiles,
    reader: Reader<'a>,
}

impl<'a> Inspection<'a> {
    /// `without_secrets` leaves out each value that needs an unset variable or a missing secret file,
    /// so the policy is then not fit to serve.
    pub fn new(path: &Path, without_secrets: bool) -> Result<Self, Problems> {
        Self::of(PolicySource::Path(path), &environment, without_secrets)
    }

    pub(super) fn of(
        input: PolicySource,
        variables: EnvLookup<'a>,
        without_secrets: bool,
    ) -> Result<Self, Problems> {
        let mut reader = Reader::new(variables, without_secrets, misplaced_key_hint);
        let (policy, document) = compile(input, &mut reader)?;
        Ok(Self { policy, document, reader })
    }

    /// The policy with every layer applied, as YAML, with secrets masked.
    pub fn resolved(&mut self) -> Result<String, serde_yaml::Error> {
        let mut shown = serde_yaml::Value::Null;
        self.document.resolve(Some(&mut shown), &mut self.reader);
        serde_yaml::to_string(&shown)
    }

    /// Warnings about what is valid, but probably not what was meant.
    pub fn notes(&self) -> Vec<String> {
        let raw_upstreams = self.document.raw_upstreams();
        let shadows = raw_upstreams.iter().filter_map(|raw| {
            let keys = Some(raw.shadowed()).filter(|keys| !keys.is_empty())?;
            Some(format!(
                "{}: the preset shadows `defaults` in {}; to override the preset, write these on \
                 the upstream",
                raw.name,
                keys.join(", ").escape_debug()
            ))
        });
        let bare_variables = raw_upstreams.iter().flat_map(|raw| {
            raw.headers_with_bare_variables().into_iter().map(|header| {
                let name = raw.name;
                format!("{name}: the header {header} is sent with its `$`; a variable is ${{NAME}}")
            })
        });
        let doubled_paths = raw_upstreams.iter().filter_map(|raw| self.doubled_path(raw));
        let notes = shadows.chain(bare_variables).chain(doubled_paths);
        notes.chain(self.reach_across_files()).chain(self.absent_secrets()).collect()
    }

    /// Notes on what one file does to the upstreams of another, which may be another team's.
    fn reach_across_files(&self) -> Vec<String> {
        let upstreams = self.document.upstreams.iter();
        let files: HashMap<_, _> = upstreams.map(|it| (&it.name, it.key.id.file)).collect();
        let shared_hosts = self.policy.upstreams.iter().filter_map(|upstream| {
            let (name, first) = (&upstream.name, &self.policy.by_host.tied_with(upstream)?.name);
            (files.get(name) != files.get(first)).then(|| {
                format!(
                    "{name}: calls to /HOST/ go to `{first}`, whose file sorts first; write \
                     `hosts: off` on the one that should not get them"
                )
            })
        });
        let defaults = self.document.defaults.as_ref().map(|it| it.node.id.file);
        let beside = files.values().filter(|file| Some(**file) == defaults).count();
        let wide_defaults = (1..files.len()).contains(&beside).then(|| {
            "`defaults` also applies to the upstreams of the other files; if that is meant, give \
             it a file of its own"
                .to_owned()
        });
        shared_hosts.chain(wide_defaults).collect()
    }

    /// A note on a `url` that was copied from an SDK's settings, with the SDK's part of the path.
    fn doubled_path(&self, raw: &RawUpstream) -> Option<String> {
        let (name, url) = (raw.name, raw.user.layer.url.as_ref()?);
        let sdk_path = &self.policy.upstream(name)?.sdk_path;
        (!sdk_path.is_empty() && url.base_path.ends_with(sdk_path.as_str())).then(|| {
            format!("{name}: callers add {sdk_path} themselves, so take it off the end of `url`")
        })
    }

    /// A note on the variables and files that were missing, if any were.
    pub fn absent_secrets(&self) -> Option<String> {
        let names = self.reader.absent_secrets.iter().map(|name| name.escape_debug().to_string());
        let names = names.reduce(|all, name| format!("{all}, {name}"))?;
        Some(format!("the values that need {names} were left out"))
    }

    /// Tries every example. `mismatch` says how a verdict differs from the expected one.
    ///
    /// A preset's example must hold for the preset alone. If only the user's settings change its
    /// verdict, that is allowed, and is returned as a note.
    pub fn try_examples(
        &mut self,
        mismatch: impl Fn(&Upstream, &Example) -> Option<String>,
    ) -> Result<Vec<String>, Problems> {
        let mut notes = Vec::new();
        for (raw, upstream) in self.document.raw_upstreams().iter().zip(&self.policy.upstreams) {
            for example in raw.user.examples.iter().flatten() {
                if let Some(mismatch) = mismatch(upstream, example) {
                    self.reader.report(example.node.id, mismatch);
                }
            }
            let Some(preset) = raw.preset else { continue };
            let nothing = Spanned { value: UpstreamKeys::default(), ..preset.clone() };
            let alone = RawUpstream { defaults: None, user: &nothing, ..*raw };
            let Some(alone) = alone.resolve(None, &mut self.reader) else { continue };
            for example in preset.examples.iter().flatten() {
                match (mismatch(upstream, example), mismatch(&alone, example)) {
                    (_, Some(mismatch)) => self.reader.report(example.node.id, mismatch),
                    (Some(change), None) => notes.push(format!(
                        "{}: this policy changes the preset's example `{}`: {change}",
                        upstream.name, example.name
                    )),
                    (None, None) => {}
                }
            }
        }
        self.reader.problems().map_or(Ok(notes), Err)
    }
}

fn compile(input: PolicySource, reader: &mut Reader) -> Result<(Policy, PolicyFiles), Problems> {
    let document = read(input, reader)?;
    let policy = document.as_ref().and_then(|document| document.resolve(None, reader));
    if let Some(problems) = reader.problems() {
        return Err(problems);
    }
    let incomplete = || Problem::in_file("(built-in defaults)", "a default is missing");
    let (policy, document) = policy.zip(document).ok_or_else(incomplete)?;
    match input {
        // A file that is caught half written must not take every upstream away.
        PolicySource::Path(path) if document.upstreams.is_empty() => {
            let message = "there are no upstreams; the least is \
                               `upstreams: { NAME: { url: https://HOST } }` in a .yaml file";
            Err(Problem::in_file(path.display(), message).into())
        }
        _ => Ok((policy, document)),
    }
}

fn read(input: PolicySource, reader: &mut Reader) -> Result<Option<PolicyFiles>, Problem> {
    let Some((mut document, upstreams)) = PolicyFiles::builtin(reader) else { return Ok(None) };
    let roots = match input {
        PolicySource::BuiltIn => {
            document.add_upstreams(upstreams, reader);
            Vec::new()
        }
        PolicySource::Text(yaml) => {
            let yaml = yaml.trim_start_matches('\u{feff}').to_owned();
            Vec::from_iter(reader.parse("policy".as_ref(), yaml.into(), FileOrigin::User))
        }
        PolicySource::Path(path) => {
            let files = reader.cache.get_mut().list(path);
            let files = files.map_err(|error| Problem::in_file(path.display(), error))?;
            files.iter().filter_map(|file| reader.open(file)).collect()
        }
    };
    for root in &roots {
        if looks_like_a_preset(root) {
            let message = "this is one upstream's body, as in a preset. Name it in a policy, with \
                           `upstreams: { NAME: { provider: ./presets/FILE } }`, and check that";
            reader.report(root.id, message);
        } else {
            document.add_file(root, reader);
        }
    }
    Ok(Some(document))
}

fn looks_like_a_preset(root: &Node) -> bool {
    let has = |name: &str| {
        root.entries().iter().any(|(key, _)| same_key(key.written().unwrap_or_default(), name))
    };
    !has("upstreams") && ["url", "extends", "routes", "examples"].into_iter().any(has)
}
