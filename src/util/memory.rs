//! How near the process is to its memory limit.
//!
//! The resident size is measured, not added up, so it includes connections, caches and the
//! allocator's slack. In a container, what the kernel holds for sockets is added. Growth that is
//! yet to show is covered by a [`Promise`].

use std::{
    cell::Cell,
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::{Instant, timeout};

use super::cgroup::{self, SocketBuffers};

/// In percent of the way from the idle size to the limit.
#[derive(Clone, Copy)]
pub enum Watermark {
    /// Connections' buffers are kept small.
    Frugal = 40,
    /// Calls need a seat, and connections close after their answer.
    Short = 60,
    /// A credential with many seats leaves the rest to the others.
    Crowded = 70,
    /// Only spare seats are given.
    Full = 80,
    /// New connections stay in the listener's backlog.
    High = 85,
    /// A call that would have to wait is refused.
    Critical = 92,
}

const BYTES_PER_MEASUREMENT: usize = 1 << 20;
const MIN_INTERVAL: Duration = Duration::from_millis(5);
/// However little a read brings, it may start a call.
const MIN_READ: usize = 4 << 10;
/// Below this size, the allocator's slack is not worth the page faults that it saves.
const FIRST_TRIM: usize = 96 << 20;
/// The kernel's structures for an open socket.
const SOCKET: usize = 4 << 10;
/// What Linux lets a peer send to a socket that is not read.
pub const SOCKET_BUFFER: usize = 128 << 10;

static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);
static IDLE: AtomicUsize = AtomicUsize::new(0);
static USED: AtomicUsize = AtomicUsize::new(0);
static PROMISED: AtomicUsize = AtomicUsize::new(0);
static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);
static NEXT_TRIM: AtomicUsize = AtomicUsize::new(FIRST_TRIM);
static SOCKET_BUFFERS: LazyLock<Option<SocketBuffers>> =
    LazyLock::new(SocketBuffers::of_this_process);

thread_local! {
    static UNMEASURED: Cell<usize> = const { Cell::new(0) };
    static MEASURED_AT: Cell<Option<Instant>> = const { Cell::new(None) };
}

impl Watermark {
    fn bytes(self) -> usize {
        let idle = IDLE.load(Relaxed);
        idle + LIMIT.load(Relaxed).saturating_sub(idle) / 100 * self as usize
    }
}

/// Memory that something is about to take, and that counts as taken meanwhile.
pub struct Promise(usize);

impl Promise {
    pub fn new(bytes: usize) -> Self {
        PROMISED.fetch_add(bytes, Relaxed);
        Self(bytes)
    }

    /// Lasts until `work` ends, but no longer than `time`, by when its growth should have shown.
    pub async fn during<F: Future + Unpin>(self, time: Duration, mut work: F) -> F::Output {
        if let Ok(output) = timeout(time, &mut work).await {
            return output;
        }
        drop(self);
        work.await
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        PROMISED.fetch_sub(self.0, Relaxed);
    }
}

pub fn set_limit(limit: Option<usize>) {
    LIMIT.store(limit.unwrap_or(usize::MAX), Relaxed);
}

/// For when the process has started. What it holds by then, no waiting can give back.
pub fn note_idle_size() {
    let idle = is_limited().then(resident).flatten().unwrap_or(0);
    IDLE.store(idle, Relaxed);
    USED.store(idle, Relaxed);
    if idle > share(90) {
        let message = "limits.memory is near the idle size, so few calls will run at a time";
        tracing::warn!(message, idle_bytes = idle);
    }
}

pub fn is_limited() -> bool {
    LIMIT.load(Relaxed) < usize::MAX
}

pub fn is_above(mark: Watermark) -> bool {
    USED.load(Relaxed) >= mark.bytes()
}

/// What is neither used nor promised.
pub fn room_below(mark: Watermark) -> usize {
    mark.bytes().saturating_sub(USED.load(Relaxed) + PROMISED.load(Relaxed))
}

/// That much of the limit, which is huge if there is none.
pub fn share(percent: usize) -> usize {
    LIMIT.load(Relaxed) / 100 * percent
}

/// The most that the kernel charges for a connection that is not read.
pub fn charge_for_unread() -> usize {
    usize::from(counts_kernel()) * SOCKET + usize::from(counts_socket_buffers()) * SOCKET_BUFFER
}

pub fn note_connections(open: usize) {
    CONNECTIONS.store(open, Relaxed);
}

/// Reading makes the process grow, and large writes fill the kernel's buffers.
pub fn note_traffic(bytes: usize) {
    if !is_limited() {
        return;
    }
    UNMEASURED.set(UNMEASURED.get() + bytes.max(MIN_READ));
    if UNMEASURED.get() >= BYTES_PER_MEASUREMENT {
        UNMEASURED.set(0);
        refresh();
    }
}

/// Measures, unless this thread just has.
pub fn refresh() {
    if is_limited() && MEASURED_AT.get().is_none_or(|at| at.elapsed() >= MIN_INTERVAL) {
        measure();
        MEASURED_AT.set(Some(Instant::now()));
    }
}

/// Has the allocator give back its slack if memory is short, or well above its last peak.
fn measure() {
    let (Some(mut size), kernel) = (resident(), kernel_part()) else { return };
    if size >= NEXT_TRIM.load(Relaxed) || size + kernel >= Watermark::Short.bytes() {
        mimalloc::collect(true);
        size = resident().unwrap_or(size);
        NEXT_TRIM.fetch_max(size + size / 8, Relaxed);
    }
    USED.store(size + kernel, Relaxed);
}

pub fn resident() -> Option<usize> {
    memory_stats::memory_stats().map(|stats| stats.physical_mem)
}

fn kernel_part() -> usize {
    let buffers = || SOCKET_BUFFERS.as_ref().and_then(SocketBuffers::bytes).unwrap_or(0);
    if counts_kernel() { CONNECTIONS.load(Relaxed) * SOCKET + buffers() } else { 0 }
}

pub fn counts_socket_buffers() -> bool {
    counts_kernel() && SOCKET_BUFFERS.is_some()
}

/// A much larger container is shared with the app, whose sockets cannot be told from ours.
fn counts_kernel() -> bool {
    cgroup::memory_limit().is_some_and(|container| container / 2 < LIMIT.load(Relaxed) as u64)
}
