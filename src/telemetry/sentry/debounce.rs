//! Debounces Sentry events: one of each group is sent in a quiet period, and the rest are counted.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

const QUIET_FOR: Duration = Duration::from_secs(300);
/// Over all groups: a lost network opens every breaker at once.
const MAX_IN_A_MINUTE: u32 = 20;
const MINUTE: Duration = Duration::from_secs(60);

/// The map is bounded, since group names come from the policy and the code, never from a request.
#[derive(Default)]
pub(super) struct Debouncer {
    groups: HashMap<String, Group>,
    minute_ends: Option<Instant>,
    sent_this_minute: u32,
}

#[derive(Default)]
struct Group {
    quiet_until: Option<Instant>,
    unreported: u64,
}

impl Debouncer {
    /// If this event is to be sent, the number of occurrences that it stands for.
    pub fn admit(&mut self, group: String, now: Instant) -> Option<u64> {
        if self.minute_ends <= Some(now) {
            (self.minute_ends, self.sent_this_minute) = (Some(now + MINUTE), 0);
        }
        let group = self.groups.entry(group).or_default();
        group.unreported += 1;
        if group.quiet_until > Some(now) || self.sent_this_minute >= MAX_IN_A_MINUTE {
            return None;
        }
        self.sent_this_minute += 1;
        group.quiet_until = Some(now + QUIET_FOR);
        Some(std::mem::take(&mut group.unreported))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_one_event_and_the_next_carries_its_count() {
        let (mut debouncer, now) = (Debouncer::default(), Instant::now());
        let sent = (0..12_000).filter_map(|_| debouncer.admit("no credit".into(), now));
        assert_eq!(Vec::from_iter(sent), [1]);
        assert_eq!(debouncer.admit("bad key".into(), now), Some(1));
        assert_eq!(debouncer.admit("no credit".into(), now + QUIET_FOR), Some(12_000));
    }

    #[test]
    fn a_group_that_found_no_room_gets_it_the_next_minute() {
        let (mut debouncer, now) = (Debouncer::default(), Instant::now());
        assert_eq!(
            (0..200).filter_map(|group| debouncer.admit(group.to_string(), now)).count(),
            20
        );
        assert_eq!(debouncer.admit("0".into(), now + MINUTE), None);
        assert_eq!(debouncer.admit("199".into(), now + MINUTE), Some(2));
    }
}
