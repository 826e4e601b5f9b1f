//! The stats of every heap, in Prometheus's text format.

use crate::host;
use crate::stats::{Pressure, Stats};
use core::fmt::Write;

struct Heap {
    labels: String,
    stats: Stats,
    pressure: Option<Pressure>,
}

/// A name, its help, and its value for a heap that has one.
type Family = (&'static str, &'static str, fn(&Heap) -> Option<u64>);

#[rustfmt::skip]
const FAMILIES: [Family; 10] = [
    ("in_use_bytes", "Bytes that callers have, rounded up to their size class.", |it| Some(it.stats.bytes_in_use as u64)),
    ("in_use_peak_bytes", "The peak of the bytes in use.", |it| Some(it.stats.max_bytes_in_use as u64)),
    ("held_bytes", "Bytes in use, cached, fragmented and in metadata.", |it| Some(it.stats.bytes_held as u64)),
    ("held_peak_bytes", "The peak of the bytes held.", |it| Some(it.stats.max_bytes_held as u64)),
    ("limit_bytes", "The cap on the bytes held. Absent without one.", |it| Some(it.stats.bytes_limit? as u64)),
    ("largest_block_bytes", "The largest block served.", |it| Some(it.stats.max_alloc_size as u64)),
    ("pressure", "0 is normal, 1 past the soft threshold, 2 while a request waits.", |it| Some(it.pressure? as u64)),
    ("allocations_total", "Allocations served.", |it| Some(it.stats.num_allocs)),
    ("retries_total", "Requests that failed at first and were tried again.", |it| Some(it.stats.num_retries)),
    ("failures_total", "Requests that were refused in the end.", |it| Some(it.stats.num_failures)),
];

/// The stats of the host heap and of every device heap, as Prometheus text.
///
/// Each series has the label `heap`: `host`, or `device` or `pinned` with a label `device`.
///
/// ```
/// assert!(millpond::metrics().contains("millpond_held_bytes{heap=\"host\"}"));
/// ```
pub fn metrics() -> String {
    host::limit::overdrawing(text)
}

fn text() -> String {
    let (stats, pressure) = (host::stats(), Some(host::limit::pressure()));
    let mut heaps = Vec::new();
    heaps.extend([Heap { labels: "heap=\"host\"".into(), stats, pressure }]);
    #[cfg(feature = "cuda")]
    crate::device::DeviceHeap::for_each(|name, heap| {
        let labels = |kind: &str| format!("heap=\"{kind}\",device=\"{name}\"");
        let pressure = Some(heap.pressure());
        heaps.push(Heap { labels: labels("device"), stats: heap.stats(), pressure });
        heaps.push(Heap { labels: labels("pinned"), stats: heap.pinned_stats(), pressure: None });
    });
    let mut text = String::new();
    for (name, help, value_of) in FAMILIES {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        // Writing to a `String` cannot fail.
        let _ = writeln!(text, "# HELP millpond_{name} {help}\n# TYPE millpond_{name} {kind}");
        for (labels, value) in heaps.iter().filter_map(|heap| Some((&heap.labels, value_of(heap)?)))
        {
            let _ = writeln!(text, "millpond_{name}{{{labels}}} {value}");
        }
    }
    text
}
