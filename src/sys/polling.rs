//! A wait on a word, where the system has none to offer. Whoever wakes has changed the word.

use super::now;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

pub(super) fn wait(
    word: &AtomicU32,
    expected: u32,
    timeout: Option<Duration>,
    sleep: fn(Duration),
) {
    let deadline = now().saturating_add(timeout.unwrap_or(Duration::MAX));
    let mut pause = FIRST_PAUSE;
    // ORDERING: Relaxed. Like a futex it orders nothing, and the caller looks again.
    while word.load(Relaxed) == expected && now() < deadline {
        sleep(pause.min(deadline.saturating_sub(now())));
        pause = (2 * pause).min(LONGEST_PAUSE);
    }
}
