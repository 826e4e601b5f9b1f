//! Device settings and process-wide output, which need a process of their own.

use crate::MIB;
use crate::harness::{Case, case};
use millpond::device::SimulatedDevice;

pub fn cases() -> Vec<Case> {
    vec![
        case(the_limit_is_half_the_card).env("MILLPOND_DEVICE_LIMIT", "50%"),
        case(the_limit_is_half_the_card).env("MILLPOND_DEVICE_LIMIT", "64MiB"),
        case(metrics_and_picture_have_the_device).env("MILLPOND_STATS", "1").judged(|outcome| {
            outcome.assert_success();
            outcome.assert_says(&["millpond: device sim0\nallocations                1\n"]);
        }),
    ]
}

fn the_limit_is_half_the_card() {
    assert_eq!(SimulatedDevice::new(128 * MIB).heap().stats().bytes_limit, Some(64 * MIB));
}

fn metrics_and_picture_have_the_device() {
    let gpu = SimulatedDevice::new(128 * MIB).heap();
    let tag = "</title></svg><script>alert('&amp;\"')</script>\n";
    let _buffer = gpu.default_stream().zeros::<u8>(3 * MIB).unwrap().tagged(tag);
    let series = "\nmillpond_in_use_bytes{heap=\"device\",device=\"sim0\"} 3145728\n";
    assert!(millpond::metrics().contains(series));

    let page = millpond::picture();
    let as_text = "&#60;/title&#62;&#60;/svg&#62;&#60;script&#62;alert(&#39;&#38;amp;&#34;&#39;)";
    assert!(page.contains("<h2>Device sim0</h2>") && !page.contains("<script"));
    assert_eq!(page.matches(as_text).count(), 2);
    #[cfg(feature = "serde")]
    assert_eq!(serde_json::to_value(gpu.report()).unwrap()["card"]["holders"][0]["holder"], tag);
}
