//! The commands that examine a policy.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

struct Outcome {
    code: i32,
    stdout: String,
    stderr: String,
}

/// Runs seawall among these files, with `TOKEN` as its only variable.
fn seawall(files: &[(&str, &str)], args: &[&str]) -> Outcome {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_seawall"));
    command.args(args).current_dir(&folder).env_clear().env("TOKEN", "hunter2\n");
    let output = command.output().unwrap();
    Outcome {
        code: output.status.code().unwrap(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

fn check(policy: &str, flags: &[&str]) -> Outcome {
    seawall(&[("p.yaml", policy)], &[&["check", "p.yaml"], flags].concat())
}

fn explain(exchange: &str, flags: &[&str]) -> Outcome {
    let files = [("p.yaml", TWILIO), ("saved", exchange)];
    seawall(&files, &[&["explain", "p.yaml", "sms", "saved"], flags].concat())
}

const TWILIO: &str = "upstreams:\n  sms:\n    provider: twilio\n";

#[test]
fn the_ready_policies_pass_without_a_note() {
    let policies = Path::new(env!("CARGO_MANIFEST_DIR")).join("policies");
    let outcome = seawall(&[], &["check", policies.to_str().unwrap()]);
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    assert!(outcome.stdout.starts_with("ok: 6 upstreams, "), "{}", outcome.stdout);
}

#[test]
fn check_lists_every_error_and_fails() {
    let outcome = check(&format!("{TWILIO}    retri: off\n    timeout: {{ total: 30 }}\n"), &[]);
    assert_eq!((outcome.code, &*outcome.stdout), (1, ""));
    assert_eq!(
        outcome.stderr,
        "error: p.yaml:4: upstreams.sms.retri: unknown key; did you mean `retry`?\n\
         error: p.yaml:5: upstreams.sms.timeout.total: `30` needs a unit: ms, s, m, h or d\n"
    );
}

#[test]
fn check_fails_on_an_example_that_gets_another_verdict() {
    let example = "{ name: a, response: { status: 503 }, expect: { class: permanent, wait: 1s } }";
    let outcome =
        check(&format!("upstreams:\n  a:\n    url: http://a\n    examples:\n    - {example}"), &[]);
    assert_eq!(outcome.code, 1);
    assert_eq!(
        outcome.stderr,
        "error: p.yaml:5: upstreams.a.examples[0]: class is transient, not permanent; \
         wait is none, not 1s (no rule matches)\n"
    );
}

#[test]
fn overriding_a_preset_is_noted_but_a_wrong_preset_fails() {
    let check = |status: u16| {
        let preset = format!(
            "url: http://a\n\
             examples: {{ name: down, response: {{ status: {status} }}, expect: {{ class: transient }} }}"
        );
        let policy = "upstreams: { a: { provider: own.yaml, \
                      rules: { name: ours, when: { status: 503 }, class: business } } }";
        seawall(&[("p.yaml", policy), ("own.yaml", &preset)], &["check", "p.yaml"])
    };
    let overridden = check(503);
    assert_eq!(overridden.code, 0, "{}", overridden.stderr);
    assert_eq!(
        overridden.stdout,
        "note: a: this policy changes the preset's example `down`: class is business, not \
         transient (by the rule `ours`)\nok: 1 upstream, 1 example\n"
    );
    let wrong = check(404);
    assert_eq!(wrong.code, 1);
    assert!(wrong.stderr.starts_with("error: own.yaml:2: examples: class is permanent"));
}

#[test]
fn check_works_without_the_secrets_only_when_told() {
    let policy = format!("{TWILIO}    headers: {{ authorization: 'Basic ${{KEY}}' }}");
    let refused = check(&policy, &[]);
    assert_eq!(refused.code, 1);
    assert!(
        refused.stderr.contains("KEY is unset") && refused.stderr.contains("--without-secrets")
    );
    let passed = check(&policy, &["--without-secrets"]);
    assert_eq!(passed.code, 0);
    assert!(passed.stdout.contains("need KEY"));
}

#[test]
fn print_writes_only_yaml_to_stdout() {
    let outcome = check(&format!("{TWILIO}admin: {{ token: '${{TOKEN}}' }}"), &["--print"]);
    let printed: Value = serde_yaml::from_str(&outcome.stdout).unwrap();
    assert_eq!(printed["admin"]["token"], "***");
    assert_eq!(printed["upstreams"]["sms"]["timeout"]["attempt"], "25s");
    assert!(outcome.stderr.starts_with("ok: 1 upstream, "));
}

#[test]
fn explain_judges_each_json_line() {
    let line = |status, code: u32| {
        let response = json!({
            "status": status,
            "headers": { "content-type": "application/json", "retry-after": "2" },
            "body": json!({ "code": code }).to_string(),
        });
        let request = json!({ "method": "POST", "path": "/2010-04-01/Accounts/AC1/Messages.json" });
        format!("{}\n", json!({ "id": "any", "request": request, "response": response }))
    };
    let outcome = explain(&(line(429, 20429) + &line(400, 21211)), &["--json"]);
    let found: Vec<Value> =
        outcome.stdout.lines().map(|l| serde_json::from_str(l).unwrap()).collect();
    let throttled = json!({
        "class": "throttled", "rule": "too_many_requests", "resend": true, "wait_ms": 2000,
        "route": "messages",
    });
    assert_eq!(found[0], throttled);
    assert_eq!((&found[1]["class"], &found[1]["resend"]), (&json!("permanent"), &json!(false)));
}

#[test]
fn explain_takes_curl_output_for_a_write_unless_told_otherwise() {
    let saved = "HTTP/1.1 100 Continue\r\n\r\nHTTP/2 500 \r\n\r\n";
    let guessed = explain(saved, &[]);
    assert!(guessed.stdout.contains("no: the write may have happened"), "{}", guessed.stdout);
    assert!(guessed.stderr.contains("--request"));
    let told = explain(saved, &["--request", "get https://api.twilio.com/a?b=1"]);
    assert!(told.stdout.contains("yes: a repeat does no harm"), "{}", told.stdout);
    assert_eq!(told.stderr, "");
}

#[test]
fn a_printed_preset_works_as_a_preset_file() {
    let names = seawall(&[], &["preset"]).stdout;
    assert_eq!(names.lines().count(), 14);
    for name in names.lines() {
        let preset = seawall(&[], &["preset", name]).stdout;
        let policy = "upstreams: { a: { provider: ./own.yaml, url: 'http://127.0.0.1:9' } }";
        let outcome = seawall(&[("p.yaml", policy), ("own.yaml", &preset)], &["check", "p.yaml"]);
        assert!(outcome.stdout.starts_with("ok: "), "{name}: {}", outcome.stderr);
    }
    assert!(seawall(&[], &["preset", "strpe"]).stderr.contains("did you mean `stripe`?"));
}

#[test]
fn schema_and_completions_are_printed() {
    let schema: Value = serde_json::from_str(&seawall(&[], &["schema"]).stdout).unwrap();
    assert!(schema["properties"]["upstreams"].is_object());
    assert!(seawall(&[], &["completions", "bash"]).stdout.contains("--without-secrets"));
}
