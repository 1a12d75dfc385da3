//! What a run of finished sends says about latency and throughput.

/// Fewer sends than this say nothing.
pub const MIN_SAMPLES: f64 = 12.0;
/// At high rates a window lasts this long, so that a hiccup does not fill one.
const MIN_SPAN: f64 = 0.05;
/// This share of a window may be unlike the rest.
const MAX_ODD_SHARE: f64 = 0.1;
/// Throughput may fall by this share, beyond chance, and count as the same.
const MAX_LOSS: f64 = 0.07;

/// One finished send.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub latency: f64,
    /// When it was sent, and with itself.
    pub in_flight: u32,
    /// It took longer than the service does with no queue.
    pub is_slow: bool,
    /// It was given up before its answer.
    pub is_lost: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    pub began: f64,
    pub count: f64,
    slow: f64,
    pub lost: f64,
    /// The sends that began meanwhile.
    pub sent: f64,
    latencies: f64,
    squares: f64,
    in_flight: f64,
}

impl Sample {
    /// A call that is given up early says nothing of the service.
    pub fn is_telling(&self) -> bool {
        self.is_slow || !self.is_lost
    }
}

impl Window {
    pub fn starting(now: f64) -> Self {
        Self { began: now, ..Self::default() }
    }

    pub fn add(&mut self, Sample { latency, in_flight, is_slow, is_lost }: Sample) {
        self.count += 1.0;
        self.slow += f64::from(is_slow);
        self.lost += f64::from(is_lost);
        self.latencies += latency;
        self.squares += latency * latency;
        self.in_flight += f64::from(in_flight);
    }

    pub fn is_full(&self, now: f64) -> bool {
        let span = now - self.began;
        self.count >= MIN_SAMPLES && span >= MIN_SPAN && span >= self.latency() / 4.0
    }

    /// CoDel's test of a standing queue: even the quickest calls are slow.
    pub fn is_queued(&self) -> bool {
        self.count - self.slow <= self.count * MAX_ODD_SHARE
    }

    /// Whether so few were given up that the latency is the service's.
    pub fn is_answered(&self) -> bool {
        self.lost <= self.count * MAX_ODD_SHARE
    }

    pub fn latency(&self) -> f64 {
        self.latencies / self.count
    }

    /// How many calls were in flight when these were sent.
    pub fn concurrency(&self) -> f64 {
        self.in_flight / self.count
    }

    /// By Little's law, which is steadier than a count of answers that come in bunches.
    pub fn throughput(&self) -> f64 {
        self.in_flight / self.latencies
    }

    /// Whether the service spends much of its work on calls whose callers have left.
    pub fn is_wasted(&self) -> bool {
        self.lost >= self.count / 2.0
    }

    pub fn is_slower_than(&self, before: &Self) -> bool {
        self.throughput() < before.throughput() * (1.0 - MAX_LOSS - self.chance(before))
    }

    /// The share by which two windows' throughputs may differ by chance: two standard errors.
    pub fn chance(&self, other: &Self) -> f64 {
        2.0 * self.error().hypot(other.error())
    }

    /// The latencies' coefficient of variation.
    pub fn variation(&self) -> f64 {
        self.error() * self.count.sqrt()
    }

    /// The standard error of the latency, and so of the throughput, as a share of it.
    fn error(&self) -> f64 {
        (self.squares / self.latencies.powi(2) - 1.0 / self.count).max(0.0).sqrt()
    }
}
