//! How near the process is to its memory limit.
//!
//! The resident size is measured, not added up, so it includes connections, caches and the
//! allocator's slack. It is measured as sockets are read, since that is what makes it grow.

use std::{
    cell::Cell,
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

/// From this share of the limit on, connections' buffers are kept small.
const FRUGAL_PERCENT: usize = 40;
/// From this one on, memory is short.
const SHORT_PERCENT: usize = 60;
/// The rest is for calls that are under way, and for what the kernel charges to the container.
const FULL_PERCENT: usize = 75;
const BYTES_PER_MEASUREMENT: usize = 1 << 20;
const WAIT_PER_MEASUREMENT: Duration = Duration::from_millis(10);
/// However little a read brings, it may start a call.
const MIN_READ: usize = 4 << 10;
/// Below this size, the allocator's slack is not worth the page faults that it saves.
const FIRST_TRIM: usize = 96 << 20;

static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);
static RESIDENT: AtomicUsize = AtomicUsize::new(0);
static NEXT_TRIM: AtomicUsize = AtomicUsize::new(FIRST_TRIM);

thread_local! {
    static UNMEASURED: Cell<usize> = const { Cell::new(0) };
    static MEASURED_FOR_WAIT: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// The limit of the process's cgroup, v1 or v2, if it is below the machine's memory.
pub fn container_limit() -> Option<u64> {
    use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
    static FOUND: LazyLock<Option<u64>> = LazyLock::new(|| {
        let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
        let (only_this, nothing) = (ProcessesToUpdate::Some(&[pid]), ProcessRefreshKind::nothing());
        system.refresh_processes_specifics(only_this, false, nothing.without_tasks());
        system.refresh_memory();
        let limit = system.process(pid)?.cgroup_limits()?.total_memory;
        (limit < system.total_memory()).then_some(limit)
    });
    *FOUND
}

pub fn set_limit(limit: Option<usize>) {
    LIMIT.store(limit.unwrap_or(usize::MAX), Relaxed);
}

pub fn is_limited() -> bool {
    LIMIT.load(Relaxed) < usize::MAX
}

pub fn is_frugal() -> bool {
    until(FRUGAL_PERCENT) == 0
}

pub fn is_short() -> bool {
    until_short() == 0
}

pub fn until_short() -> usize {
    until(SHORT_PERCENT)
}

pub fn until_full() -> usize {
    until(FULL_PERCENT)
}

fn until(percent: usize) -> usize {
    share(percent).saturating_sub(RESIDENT.load(Relaxed))
}

/// That much of the limit, which is huge if there is none.
pub fn share(percent: usize) -> usize {
    LIMIT.load(Relaxed) / 100 * percent
}

pub fn note_read(bytes: usize) {
    UNMEASURED.set(UNMEASURED.get() + bytes.max(MIN_READ));
    if UNMEASURED.get() >= BYTES_PER_MEASUREMENT {
        UNMEASURED.set(0);
        measure();
    }
}

/// For a call that waits for memory, when perhaps no socket is read.
pub fn note_wait(now: Instant) {
    if MEASURED_FOR_WAIT.get().is_none_or(|at| now >= at + WAIT_PER_MEASUREMENT) {
        MEASURED_FOR_WAIT.set(Some(now));
        measure();
    }
}

/// Has the allocator give back its slack if memory is short, or well above its last peak.
fn measure() {
    let Some(mut size) = resident() else { return };
    if size >= NEXT_TRIM.load(Relaxed).min(share(SHORT_PERCENT)) {
        mimalloc::collect(true);
        size = resident().unwrap_or(size);
        NEXT_TRIM.fetch_max(size + size / 8, Relaxed);
    }
    RESIDENT.store(size, Relaxed);
}

pub fn resident() -> Option<usize> {
    memory_stats::memory_stats().map(|stats| stats.physical_mem)
}
