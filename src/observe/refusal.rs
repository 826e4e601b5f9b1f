//! What happens when a request is refused: a report, and for a panicking thread the end.

use crate::host::{self, HostReport};
use crate::layer::Refusal;
use crate::settings;
use crate::source::AllocError;
use crate::stats::Bytes;
use crate::sys;
use crate::sys::sync::AtomicU64;
use crate::sys::sync::Ordering::Relaxed;
use core::fmt;

const SECONDS_BETWEEN_REPORTS: u64 = 5;
const CLASSES_NAMED: usize = 3;

static NEXT_REPORT_SECOND: AtomicU64 = AtomicU64::new(0);

/// Reports a refused request for `size` bytes. Does not return if the thread is panicking: it may
/// hold std's backtrace lock, which the handler of a failed allocation would wait on for ever.
#[cold]
pub(crate) fn report(size: usize, refusal: Refusal) {
    let is_fatal = std::thread::panicking() && size as u64 >> sys::ADDRESS_BITS == 0;
    if !is_fatal && !is_due() {
        return;
    }
    host::note_history();
    let is_printed = is_fatal || settings::get().refusal_report;
    if is_printed {
        sys::print_error(format_args!("{}", Message { size, refusal, report: host::report() }));
    }
    if is_fatal {
        sys::abort_with(format_args!("aborting, because the refused thread is panicking"));
    }
    // Where the OS itself has no memory, the profiler would find none either.
    #[cfg(feature = "profile")]
    if !matches!(refusal.error, AllocError::Exhausted { .. }) {
        super::profile_files::after_refusal(is_printed);
    }
}

fn is_due() -> bool {
    let now = sys::now().as_secs();
    let postponed = |next: u64| (now >= next).then_some(now + SECONDS_BETWEEN_REPORTS);
    // ORDERING: Relaxed. It only picks who prints.
    NEXT_REPORT_SECOND.fetch_update(Relaxed, Relaxed, postponed).is_ok()
}

struct Message {
    size: usize,
    refusal: Refusal,
    report: HostReport,
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, stats) = (self.size, self.report.stats);
        let waited = self.refusal.waited.as_millis();
        write!(f, "millpond: refused {size} bytes after waiting {waited} ms: ")?;
        match self.refusal.error {
            AllocError::OverLimit { .. } => writeln!(f, "the heap is at its limit")?,
            AllocError::Exhausted { .. } => {
                writeln!(f, "the operating system has no more to give")?
            }
            AllocError::TooLarge { most, .. } => {
                writeln!(f, "it can never fit in {}", Bytes(most))?
            }
            other => writeln!(f, "{other}")?,
        }
        match (stats.bytes_limit, host::limit::origin()) {
            (Some(limit), Some(origin)) => writeln!(f, "  limit    {} ({origin})", Bytes(limit))?,
            (Some(limit), None) => writeln!(f, "  limit    {}", Bytes(limit))?,
            (None, _) => writeln!(f, "  limit    none")?,
        }
        writeln!(f, "  in use   {}", Bytes(stats.bytes_in_use))?;
        write!(f, "  held     {}", Bytes(stats.bytes_held))?;
        for (index, row) in self.report.largest().take(CLASSES_NAMED).enumerate() {
            let label = if index == 0 { "largest" } else { "" };
            write!(f, "\n  {label:<9}{} in blocks of {}", Bytes(row.in_use), row.size)?;
        }
        Ok(())
    }
}
