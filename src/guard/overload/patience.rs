//! How long callers wait before they leave, learned from those who do.

/// The patience is the median of so many departures, so that an odd one does not set it.
const DEPARTURES: usize = 5;
/// A caller who is still there after so many times the patience is of another kind.
const OUTLIVED: f64 = 1.15;
/// The overload is lasting once so many calls have dropped out of the line.
const LASTING: u32 = 100;
/// Of the calls that could be refused, one in so many waits, to show whether its caller would.
const SENTINEL: u32 = 8;

#[derive(Debug, Default)]
pub struct Patience {
    /// The ages at which the latest calls were left in flight, newest first.
    ages: [f64; DEPARTURES],
    /// In flight or in the line.
    pub lost: f64,
    dropped_out: u32,
    /// Those of them that had been set aside, and so were given the chance to outlive the patience.
    left_in_time: u32,
    first_left: f64,
    /// The greatest age at which a caller was known to be there.
    longest_wait: f64,
    hopeless: u32,
}

impl Patience {
    pub fn note_departure(&mut self, age: f64) {
        self.ages.rotate_right(1);
        self.ages[0] = age;
        self.lost += 1.0;
    }

    pub fn note_dropout(&mut self, now: f64, was_set_aside: bool) {
        if self.left_in_time == 0 {
            self.first_left = now;
        }
        self.lost += 1.0;
        self.dropped_out = self.dropped_out.saturating_add(1);
        self.left_in_time = self.left_in_time.saturating_add(was_set_aside.into());
    }

    pub fn note_waited(&mut self, age: f64) {
        self.longest_wait = self.longest_wait.max(age);
    }

    pub fn get(&self) -> Option<f64> {
        let mut ages = self.ages;
        ages.sort_by(f64::total_cmp);
        Some(ages[DEPARTURES / 2]).filter(|&age| age > 0.0)
    }

    /// The age from which the patience says nothing about a call.
    pub fn outlived_at(&self) -> Option<f64> {
        self.get().map(|patience| patience * OUTLIVED)
    }

    pub fn is_lasting(&self) -> bool {
        self.dropped_out >= LASTING
    }

    /// Whether many callers have left the line, and none has shown more patience.
    pub fn is_unanimous(&self, now: f64) -> bool {
        let is_tested = |age| self.longest_wait < age && now > self.first_left + age;
        self.left_in_time >= LASTING && self.outlived_at().is_some_and(is_tested)
    }

    /// Whether to refuse a call that would not be answered within the patience.
    pub fn refuses(&mut self, now: f64) -> bool {
        self.hopeless = (self.hopeless + 1) % SENTINEL;
        self.is_unanimous(now) && self.hopeless != 0
    }
}
