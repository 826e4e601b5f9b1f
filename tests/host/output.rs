//! Metrics, the picture, serde, and what settings write at exit.

use crate::block::Block;
use crate::harness::{Case, case};
use crate::{HEAP, KIB, MIB};

pub fn cases() -> Vec<Case> {
    vec![
        case(the_metrics_are_the_stats),
        case(the_picture_shows_a_spike_that_is_over).pooled(),
        case(a_spike).env("MILLPOND_STATS", "1").judged(|outcome| {
            outcome.assert_success();
            outcome
                .assert_says(&["millpond: host heap\nallocations", "largest block       40.0 MiB"]);
        }),
        case(the_heap_is_full_at_exit).env("MILLPOND_PICTURE", "heap.html").judged(|outcome| {
            outcome.assert_success();
            let page = std::fs::read_to_string(outcome.folder.path().join("heap.html")).unwrap();
            assert!(page.contains("<dt>limit<dd>8.0 MiB") && page.ends_with("</html>\n"));
        }),
        case(a_spike).env("MILLPOND_PICTURE", "absent/heap.html").judged(|outcome| {
            outcome.assert_success();
            outcome.assert_says(&["MILLPOND_PICTURE: cannot write absent/heap.html"]);
        }),
        #[cfg(not(feature = "profile"))]
        case(a_spike).env("MILLPOND_PROFILE", "heap").judged(|outcome| {
            outcome.assert_says(&["ignoring MILLPOND_PROFILE", "feature `profile`"]);
        }),
        #[cfg(feature = "serde")]
        case(reports_serialise).pooled(),
    ]
}

fn a_spike() {
    drop(Block::filled(40 * MIB));
}

fn the_heap_is_full_at_exit() {
    std::mem::forget(crate::limit::fill_to(8 * MIB, KIB));
}

fn the_metrics_are_the_stats() {
    let _block = Block::filled(3 * MIB);
    assert!(!millpond::metrics().contains("millpond_limit_bytes{"));
    HEAP.set_limit(Some(50 * MIB));
    let (stats, text) = (HEAP.stats(), millpond::metrics());
    for (name, value) in [
        ("in_use_bytes", stats.bytes_in_use),
        ("held_bytes", stats.bytes_held),
        ("limit_bytes", 50 * MIB),
        ("allocations_total", stats.num_allocs as usize),
        ("pressure", 0),
    ] {
        assert!(text.contains(&format!("\nmillpond_{name}{{heap=\"host\"}} {value}\n")), "{text}");
    }
    assert!(text.contains("# TYPE millpond_failures_total counter\n"));
}

fn the_picture_shows_a_spike_that_is_over() {
    HEAP.set_limit(Some(60 * MIB));
    a_spike();
    HEAP.trim();
    let _blocks = Block::many(2 * KIB, MIB);
    millpond::write_picture("page.html").unwrap();
    let page = std::fs::read_to_string("page.html").unwrap();
    let heights = |class: &str| -> Vec<f64> {
        let (_, path) = page.split_once(&format!("<path class={class} d='")).unwrap();
        let steps = path.split_once('\'').unwrap().0.split(['V', ' ']).skip(1);
        steps.filter_map(|step| step.split(['H', 'Z']).next()?.parse().ok()).collect()
    };
    let (used, limit) = (heights("used"), heights("limit")[0]);
    let share_of_limit = |y: f64| (used[0] - y) / (used[0] - limit);
    let peak = used.iter().copied().map(share_of_limit).fold(0.0, f64::max);
    assert!(
        (0.65..0.70).contains(&peak) && share_of_limit(used[used.len() - 2]) < 0.05,
        "{used:?}"
    );
    assert!(page.contains(">2048 B<") && page.contains("1.0 MiB of 1."));
    assert!(["<script", "http:", "https:", "src=", "url("].iter().all(|it| !page.contains(it)));
}

#[cfg(feature = "serde")]
fn reports_serialise() {
    let _blocks = Block::many(7 * KIB, 70 * KIB);
    let (stats, report) = (HEAP.stats(), HEAP.report());
    let report = serde_json::to_value(report).unwrap();
    let mut read: millpond::Stats = serde_json::from_value(report["stats"].clone()).unwrap();
    // It moves from one reading to the next.
    assert_eq!(read.bytes_resident.is_some(), stats.bytes_resident.is_some());
    read.bytes_resident = stats.bytes_resident;
    assert_eq!(read, stats);
    let class = report["classes"].as_array().unwrap().iter().find(|it| it["block_size"] == 7 * KIB);
    assert_eq!(class.unwrap()["blocks_in_use"], 10);
}
