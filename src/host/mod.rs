//! The process's one [`Heap`] over OS pages, and the statics and threads around it.

mod density;
pub(crate) mod geometry;
pub(crate) mod heap;
pub(crate) mod homes;
pub(crate) mod hooks;
pub(crate) mod limit;
mod os_pages;
mod process;
mod report;
pub(crate) mod switch;
pub(crate) mod thread;
mod upkeep;

pub(crate) use hooks::{is_global, run_in_scope};
pub(crate) use process::{start, started_in};
pub use report::HostReport;
pub(crate) use report::RowSize;
pub(crate) use upkeep::history::{TIMELINE, note as note_history};

use crate::layer::Limited;
use crate::source::Source;
use crate::stats::Stats;
use crate::{settings, sys};
use core::alloc::Layout;
use geometry::{CLASSES, class_for};
use heap::Heap;
use os_pages::OsPages;

static HEAP: Heap<OsPages> = Heap::new(
    Limited::new(OsPages::new(), None).counting_records().with_standing(limit::standing),
    os_pages::segment_size,
    || sys::has_other_threads(upkeep::purger::is_running().into()),
);

/// Whether the system allocator serves. The same for the whole life of the process. The caller has
/// run [`start`].
#[inline]
pub(crate) fn is_bypassed() -> bool {
    !sys::HAS_PAGES || settings::get().bypass
}

/// The bytes that a block of this layout counts for. The caller has run [`start`].
pub(crate) fn granted_size(layout: Layout) -> usize {
    match class_for(layout.size(), layout.align()) {
        _ if is_bypassed() => layout.size(),
        Some(class) => CLASSES[class].size as usize,
        None => HEAP.retry().granted_size(layout.size()).unwrap_or(layout.size()),
    }
}

pub(crate) fn stats() -> Stats {
    start();
    note_history();
    limit::stats()
}

pub(crate) fn reset_stats() {
    HEAP.reset_stats(thread::existing());
}

pub(crate) fn trim() -> usize {
    start();
    note_history();
    let given = HEAP.trim(thread::existing());
    note_history();
    given
}

pub(crate) fn report() -> HostReport {
    start();
    HostReport::take()
}
