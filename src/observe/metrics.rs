//! The stats of every heap and of the largest budgets, in Prometheus's text format.

use crate::accounts::budgets::{Listed, TREE};
use crate::host;
use crate::stats::{Pressure, Stats};
use core::fmt::Write;

struct Heap {
    stats: Stats,
    pressure: Option<Pressure>,
}

/// A name, its help, and its value for a heap or a budget that has one.
type Family<T> = (&'static str, &'static str, fn(&T) -> Option<u64>);

#[rustfmt::skip]
const OF_HEAPS: [Family<Heap>; 11] = [
    ("in_use_bytes", "Bytes that callers have, rounded up to their size class.", |it| Some(it.stats.bytes_in_use as u64)),
    ("in_use_peak_bytes", "The peak of the bytes in use.", |it| Some(it.stats.max_bytes_in_use as u64)),
    ("held_bytes", "Bytes in use, cached, fragmented and in metadata.", |it| Some(it.stats.bytes_held as u64)),
    ("held_peak_bytes", "The peak of the bytes held.", |it| Some(it.stats.max_bytes_held as u64)),
    ("resident_bytes", "The whole process's resident memory, also outside the heap.", |it| Some(it.stats.bytes_resident? as u64)),
    ("limit_bytes", "The cap on the bytes held. Absent without one.", |it| Some(it.stats.bytes_limit? as u64)),
    ("largest_block_bytes", "The largest block served.", |it| Some(it.stats.max_alloc_size as u64)),
    ("pressure", "0 is normal, 1 past the soft threshold, 2 while a request waits.", |it| Some(it.pressure? as u64)),
    ("allocations_total", "Allocations served.", |it| Some(it.stats.num_allocs)),
    ("retries_total", "Requests that failed at first, or were held back, and were tried again.", |it| Some(it.stats.num_retries)),
    ("failures_total", "Requests that were refused in the end.", |it| Some(it.stats.num_failures)),
];

#[rustfmt::skip]
const OF_BUDGETS: [Family<Listed>; 5] = [
    ("budget_used_bytes", "Bytes charged to each of the largest budgets.", |it| Some(it.used as u64)),
    ("budget_used_peak_bytes", "The peak of the bytes charged to it.", |it| Some(it.peak as u64)),
    ("budget_limit_bytes", "Its limit. Absent without one.", |it| Some(it.limit? as u64)),
    ("budgets", "How many budgets have its name. The largest stands for them.", |it| Some(it.count as u64)),
    ("budgets_combined_bytes", "Bytes charged to all the budgets with its name.", |it| Some(it.combined as u64)),
];

/// The stats of the host heap, of every device heap and of the 16 largest budgets, as Prometheus
/// text. It works on a full heap.
///
/// A heap's series have the label `heap`: `host`, or `device` or `pinned` with a label `device`. A
/// budget's have its name in the label `budget`.
///
/// ```
/// assert!(millpond::metrics().contains("millpond_held_bytes{heap=\"host\"}"));
/// ```
pub fn metrics() -> String {
    // Both are read before anything is allocated.
    let (host, budgets) =
        (Heap { stats: host::stats(), pressure: Some(host::limit::pressure()) }, TREE.largest());
    super::unhindered(|| {
        let mut heaps = Vec::new();
        heaps.extend([("heap=\"host\"".into(), host)]);
        #[cfg(feature = "cuda")]
        crate::device::DeviceHeap::for_each(|name, heap| {
            let labels = |kind: &str| format!("heap=\"{kind}\",device=\"{name}\"");
            heaps.push((
                labels("device"),
                Heap { stats: heap.stats(), pressure: Some(heap.pressure()) },
            ));
            heaps.push((labels("pinned"), Heap { stats: heap.pinned_stats(), pressure: None }));
        });
        let labelled = |it: &Listed| (format!("budget=\"{}\"", escaped(it.name.as_str())), *it);
        let mut text = String::new();
        write_families(&mut text, &OF_HEAPS, &heaps);
        write_families(&mut text, &OF_BUDGETS, &budgets.iter().map(labelled).collect::<Vec<_>>());
        text
    })
}

/// The format has these three escapes and no others.
fn escaped(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

/// Each of the `series` comes with its labels.
fn write_families<T>(text: &mut String, families: &[Family<T>], series: &[(String, T)]) {
    for (name, help, value_of) in families.iter().filter(|_| !series.is_empty()) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        // Writing to a `String` cannot fail.
        let _ = writeln!(text, "# HELP millpond_{name} {help}\n# TYPE millpond_{name} {kind}");
        for (labels, value) in
            series.iter().filter_map(|(labels, it)| Some((labels, value_of(it)?)))
        {
            let _ = writeln!(text, "millpond_{name}{{{labels}}} {value}");
        }
    }
}
