//! Counts what must finish before seawall may stop.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

#[derive(Default)]
pub struct Workload {
    open: Arc<()>,
    draining: AtomicBool,
    begun_while_draining: AtomicU64,
}

/// Holds off shutdown, within the grace period, for as long as it lives.
#[derive(Clone)]
pub struct Work {
    _open: Arc<()>,
}

impl Workload {
    pub fn begin(&self) -> Work {
        if self.is_draining() {
            self.begun_while_draining.fetch_add(1, Relaxed);
        }
        Work { _open: Arc::clone(&self.open) }
    }

    pub fn open(&self) -> usize {
        Arc::strong_count(&self.open) - 1
    }

    pub fn start_draining(&self) {
        self.draining.store(true, Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    pub fn begun_while_draining(&self) -> u64 {
        self.begun_while_draining.load(Relaxed)
    }
}
