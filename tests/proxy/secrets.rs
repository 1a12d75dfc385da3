//! Secrets in files, which change while seawall runs.

use std::{fs, os::unix::fs::symlink, path::Path};

use crate::support::*;

const RELOAD_OK: &str = "seawall_policy_reload_ok";

fn echo_key() -> Upstream {
    Upstream::with(|seen| ok(seen.header("x-key").unwrap().to_owned()))
}

fn key_in(file: &str) -> String {
    format!("headers: {{ x-key: '${{file:{file}}}' }}")
}

async fn sends(seawall: &Seawall, target: &str, key: &str) {
    eventually(key, async || seawall.get(target).await.text() == key).await;
}

/// Does what the kubelet does to a mounted Secret.
fn publish(folder: &Path, key: &str) {
    let revision = format!("..{key}");
    fs::create_dir(folder.join(&revision)).unwrap();
    fs::write(folder.join(&revision).join("key"), key).unwrap();
    symlink(revision, folder.join("..data_tmp")).unwrap();
    fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
}

#[tokio::test]
async fn a_key_is_followed_however_its_file_is_replaced_and_never_shown() {
    let upstream = echo_key();
    let mut seawall = Policy::api(&upstream, &key_in("key")).file("key", "hunter1\n").start().await;
    let (folder, file) = (seawall.folder(), seawall.folder().join("key"));
    fs::write(&file, "hunter2\r\n").unwrap();
    sends(&seawall, "/api/x", "hunter2").await;

    fs::remove_file(&file).unwrap();
    seawall.metric_reaches(RELOAD_OK, 0).await;
    assert_eq!(seawall.get("/api/x").await.text(), "hunter2");
    symlink("..data/key", &file).unwrap();
    for key in ["hunter3", "hunter4"] {
        publish(folder, key);
        sends(&seawall, "/api/x", key).await;
    }
    seawall.metric_reaches(RELOAD_OK, 1).await;

    assert!(!seawall.admin_call("GET", "/api/status").await.text().contains("hunter"));
    seawall.stop().await;
    assert!(!seawall.logs().iter().any(|line| line.to_string().contains("hunter")));
}

#[tokio::test]
async fn a_key_rotates_while_an_edit_is_refused() {
    let upstream = echo_key();
    let seawall = Policy::api(&upstream, &key_in("key")).file("key", "old").start().await;
    seawall.write_policy("upstreams: [");
    seawall.metric_reaches(RELOAD_OK, 0).await;
    for key in ["new", "newer"] {
        fs::write(seawall.folder().join("key"), key).unwrap();
        sends(&seawall, "/api/x", key).await;
    }
    assert_eq!(seawall.metric(RELOAD_OK).await, 0.0);
}

#[tokio::test]
async fn a_bad_file_holds_back_its_own_upstreams_secrets_and_no_others() {
    let upstream = echo_key();
    let pair = "headers: { x-key: '${file:user}', x-password: '${file:password}' }";
    let policy = Policy::api(&upstream, &key_in("key")).upstream("other", &upstream, pair);
    let seawall =
        policy.file("key", "old").file("user", "old").file("password", "old").start().await;
    for (file, text) in [("password", "two\nlines"), ("user", "new"), ("key", "new")] {
        fs::write(seawall.folder().join(file), text).unwrap();
    }
    sends(&seawall, "/api/x", "new").await;
    assert_eq!(seawall.get("/other/x").await.text(), "old");
}

#[tokio::test]
async fn an_edit_that_came_before_its_file_applies_when_that_comes() {
    let upstream = echo_key();
    let seawall = Seawall::before(&upstream, "headers: { x-key: old }").await;
    seawall.write_policy(&Policy::api(&upstream, &key_in("key")).yaml());
    seawall.metric_reaches(RELOAD_OK, 0).await;
    fs::write(seawall.folder().join("key"), "new").unwrap();
    sends(&seawall, "/api/x", "new").await;
}

#[tokio::test]
async fn a_keyed_write_is_not_repeated_after_a_rotation() {
    let upstream = Upstream::with(|seen| ok(seen.header("authorization").unwrap().to_owned()));
    let settings = "{ provider: twilio, headers: { authorization: '${file:key}' } }";
    let seawall = Policy::api(&upstream, settings).file("key", "old").start().await;
    let write = seawall.post("/api/x").header("idempotency-key", "1");
    write.clone().await;
    fs::write(seawall.folder().join("key"), "new").unwrap();
    sends(&seawall, "/api/x", "new").await;
    assert_eq!(write.await.source(), Some("replay"));
}
