//! The files that come with seawall.

use std::path::PathBuf;

use super::*;

fn shipped(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn names(policy: &Policy) -> Vec<&str> {
    policy.upstreams.iter().map(|upstream| &*upstream.name).collect()
}

#[test]
fn with_no_policy_five_providers_are_served() {
    assert_eq!(
        names(&load(None).unwrap()),
        ["openai", "anthropic", "twilio", "stripe", "postmark"]
    );
}

#[test]
fn every_preset_file_is_built_in() {
    let files = files::list(&shipped("policies/providers")).unwrap();
    let stems: Vec<_> = files.iter().map(|file| file.file_stem().unwrap()).collect();
    assert_eq!(stems, preset::names().collect::<Vec<_>>());
}

#[test]
fn the_ready_policies_load_with_no_variables_and_with_their_suggestions_taken() {
    let path = shipped("policies");
    let policy = Inspection::of(PolicySource::Path(&path), &|_| None, false).unwrap().policy;
    assert_eq!(names(&policy), ["anthropic", "users", "openai", "postmark", "stripe", "twilio"]);
    let is_prose = |line: &str| line[6..].starts_with(char::is_uppercase);
    for file in files::list(&path).unwrap() {
        let text = fs::read_to_string(file).unwrap();
        assert!(text.starts_with("# yaml-language-server: $schema=policy.schema.json"));
        let settings = text.lines().filter(|line| !line.starts_with("    # ") || !is_prose(line));
        let taken: String =
            settings.map(|line| line.replacen("    # ", "    ", 1) + "\n").collect();
        inspect(&taken).unwrap();
    }
}

#[test]
fn the_schema_file_is_current() {
    let file = fs::read_to_string(shipped("policies/policy.schema.json")).unwrap();
    assert!(file == schema(), "run: cargo run -- schema > policies/policy.schema.json");
}

#[test]
fn the_reference_names_every_key_and_its_policies_load() {
    let reference = fs::read_to_string(shipped("docs/policy.md")).unwrap();
    let schema: serde_json::Value = serde_json::from_str(&schema()).unwrap();
    let blocks = schema["definitions"].as_object().unwrap().values().chain([&schema]);
    for (key, _) in blocks.filter_map(|block| block["properties"].as_object()).flatten() {
        let forms =
            [format!("`{key}`"), format!(".{key}`"), format!("`{key}."), format!(" {key}: ")];
        assert!(forms.iter().any(|form| reference.contains(form)), "{key} is not described");
    }
    let samples: Vec<_> = reference.split("```yaml\n").skip(1).collect();
    assert!(!samples.is_empty());
    for sample in samples {
        let (yaml, _) = sample.split_once("```").unwrap();
        Inspection::of(PolicySource::Text(yaml), &|_| None, true).unwrap();
    }
}
