//! The ways in: [`load`] to serve a policy, and [`Inspection`] to examine one.

use std::path::Path;

use super::{
    document::Document,
    read::{At, same_key},
    reader::{Author, Reader, Variables},
    tree::Node,
    upstream::Sources,
    written::UpstreamKeys,
    *,
};

/// Reads a file, or each YAML file directly in a folder. With no path, the built-in upstreams.
pub fn load(path: Option<&Path>) -> Result<Policy, Problems> {
    let input = path.map_or(Input::BuiltIn, Input::Path);
    Ok(Inspection::of(input, &environment, false)?.policy)
}

/// Reads one document, whose relative paths count from the working folder.
pub fn parse(yaml: &str) -> Result<Policy, Problems> {
    Ok(Inspection::of(Input::Text(yaml), &environment, false)?.policy)
}

fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

#[derive(Clone, Copy)]
pub(super) enum Input<'a> {
    BuiltIn,
    Path(&'a Path),
    Text(&'a str),
}

/// A sound policy, together with what it was made from.
pub struct Inspection<'a> {
    pub policy: Policy,
    document: Document,
    reader: Reader<'a>,
}

impl<'a> Inspection<'a> {
    /// `without_secrets` leaves out each value that needs an unset variable or a missing PEM file,
    /// so the policy is then not fit to serve.
    pub fn new(path: &Path, without_secrets: bool) -> Result<Self, Problems> {
        Self::of(Input::Path(path), &environment, without_secrets)
    }

    pub(super) fn of(
        input: Input,
        variables: Variables<'a>,
        without_secrets: bool,
    ) -> Result<Self, Problems> {
        let mut reader = Reader::new(variables, without_secrets);
        let document = read(input, &mut reader)?;
        let policy = document.as_ref().and_then(|document| document.resolve(None, &mut reader));
        if let Some(problems) = reader.problems() {
            return Err(problems);
        }
        let incomplete = || Problem::in_file("(built-in defaults)", "a default is missing");
        let (policy, document) = policy.zip(document).ok_or_else(incomplete)?;
        match input {
            // A file that is caught half written must not take every upstream away.
            Input::Path(path) if document.upstreams.is_empty() => {
                let message = "there are no upstreams; the least is \
                               `upstreams: { NAME: { url: https://HOST } }` in a .yaml file";
                Err(Problem::in_file(path.display(), message).into())
            }
            _ => Ok(Self { policy, document, reader }),
        }
    }

    /// The policy with every layer applied, as YAML, with secrets masked.
    pub fn resolved(&mut self) -> Result<String, serde_yaml::Error> {
        let mut shown = serde_yaml::Value::Null;
        self.document.resolve(Some(&mut shown), &mut self.reader);
        serde_yaml::to_string(&shown)
    }

    /// What is no fault, but may not be what was meant.
    pub fn notes(&self) -> Vec<String> {
        let sources = self.document.sources();
        let shadows = sources.iter().filter_map(|sources| {
            let keys = Some(sources.shadowed()).filter(|keys| !keys.is_empty())?;
            Some(format!(
                "{}: the preset shadows `defaults` in {}; to override the preset, write these on \
                 the upstream",
                sources.name,
                keys.join(", ").escape_debug()
            ))
        });
        let bare_variables = sources.iter().flat_map(|sources| {
            sources.headers_with_bare_variables().into_iter().map(|header| {
                let name = sources.name;
                format!("{name}: the header {header} is sent with its `$`; a variable is ${{NAME}}")
            })
        });
        let doubled_paths = sources.iter().filter_map(|sources| self.doubled_path(sources));
        shadows.chain(bare_variables).chain(doubled_paths).chain(self.absent_secrets()).collect()
    }

    /// A note on a `url` that was copied from an SDK's settings, with the SDK's part of the path.
    fn doubled_path(&self, sources: &Sources) -> Option<String> {
        let (name, url) = (sources.name, sources.user.body.layer.url.as_ref()?);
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
    /// verdict, that is their right, and is returned as a note.
    pub fn try_examples(
        &mut self,
        mismatch: impl Fn(&Upstream, &Example) -> Option<String>,
    ) -> Result<Vec<String>, Problems> {
        let mut notes = Vec::new();
        for (sources, upstream) in self.document.sources().iter().zip(&self.policy.upstreams) {
            for example in sources.user.examples.iter().flatten() {
                if let Some(mismatch) = mismatch(upstream, example) {
                    self.reader.report(example.node.mark, mismatch);
                }
            }
            let Some(preset) = sources.preset else { continue };
            let nothing = At { value: UpstreamKeys::default(), ..preset.clone() };
            let alone = Sources { defaults: None, user: &nothing, ..*sources };
            let Some(alone) = alone.resolve(None, &mut self.reader) else { continue };
            for example in preset.examples.iter().flatten() {
                match (mismatch(upstream, example), mismatch(&alone, example)) {
                    (_, Some(mismatch)) => self.reader.report(example.node.mark, mismatch),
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

fn read(input: Input, reader: &mut Reader) -> Result<Option<Document>, Problem> {
    let Some((mut document, upstreams)) = Document::builtin(reader) else { return Ok(None) };
    let roots = match input {
        Input::BuiltIn => {
            document.add_upstreams(upstreams, reader);
            Vec::new()
        }
        Input::Text(yaml) => {
            let yaml = yaml.trim_start_matches('\u{feff}').to_owned();
            Vec::from_iter(reader.parse("policy".as_ref(), yaml.into(), Author::User))
        }
        Input::Path(path) => {
            let files =
                files::list(path).map_err(|error| Problem::in_file(path.display(), error))?;
            files.iter().filter_map(|file| reader.open(file)).collect()
        }
    };
    for root in &roots {
        if looks_like_a_preset(root) {
            let message = "this is one upstream's body, as in a preset. Name it in a policy, with \
                           `upstreams: { NAME: { provider: ./presets/FILE } }`, and check that";
            reader.report(root.mark, message);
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
    !has("upstreams") && ["url", "routes", "examples"].into_iter().any(has)
}
