//! What a piece of work costs. The helper rests in proportion, so its share of a core has a bound.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Gives the result, and the processor time that this thread spent on it.
pub(crate) fn of<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let spent = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let before = spent();
    (work(), spent().saturating_sub(before))
}
