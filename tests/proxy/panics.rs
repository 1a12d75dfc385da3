//! A panic in one call strands neither its key nor its job. The test's own dialer is what panics.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{
    idempotency::{assert_unknown, write},
    queue::{QUEUED, enqueue, reaches},
    support::*,
};

/// A proxy whose first connection to the upstream ends in a panic.
fn panicking_once(upstream: &Upstream, store: &tempfile::TempDir) -> InProcess {
    let (policy, has_panicked) = (Policy::api(upstream, QUEUED), AtomicBool::new(false));
    let on_dial = move || assert!(has_panicked.swap(true, Relaxed), "a planted panic");
    InProcess::start_with(&policy.store_in(store.path()), upstream, Arc::new(on_dial))
}

#[tokio::test]
async fn a_panic_releases_its_key_as_unknown() {
    let (upstream, store) = (Upstream::always(ok("")), tempfile::tempdir().unwrap());
    let seawall = panicking_once(&upstream, &store);
    let first = write(&seawall, "k").await;
    first.assert_error(500, "internal_error");
    assert!(first.is_outcome_unknown());
    assert_unknown(&write(&seawall, "k").await);
    assert_eq!((write(&seawall, "new").await.status, upstream.count()), (200, 1));
}

#[tokio::test]
async fn a_panic_strands_neither_its_job_nor_those_behind_it() {
    let (upstream, store) = (Upstream::always(ok("")), tempfile::tempdir().unwrap());
    let seawall = panicking_once(&upstream, &store);
    seawall.deliver_queued();
    // As large as all that a worker takes on at once.
    let large = enqueue(seawall.post("/api/large").body(vec![0; 16 * MIB])).await;
    let small = enqueue(seawall.post("/api/small")).await;
    reaches(seawall.get(&small), "done").await;
    let done = reaches(seawall.get(&large), "done").await;
    assert_eq!(
        (done["history"][0]["error"].as_str(), upstream.count()),
        (Some("internal_error"), 2)
    );
}
