//! What each spelling of a value means.

use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;

use super::read;
use crate::settings::{Limit, Settings, VARIABLES};

fn limit(text: &str) -> Result<Option<Limit>, String> {
    read("MILLPOND_LIMIT", text).map(|settings| settings.limit)
}

fn bytes(text: &str) -> usize {
    match limit(text) {
        Ok(Some(Limit::Bytes(bytes))) => bytes,
        other => panic!("{text:?} gave {other:?}"),
    }
}

#[track_caller]
fn assert_refused(name: &str, texts: &[&str], reason: &str) {
    for text in texts {
        let complaint = read(name, text).expect_err(text);
        assert!(complaint.contains(name) && complaint.contains(reason), "{complaint}");
    }
}

#[test]
fn spellings_of_one_size_agree() {
    for text in ["256MiB", "256Mi", " 256 mib ", "0.25GiB", ".25gi", "268_435_456", "268435456 B"] {
        for wrapped in ["@", "\"@\"", "'@'", "@\r", " \"@\"\r\n"] {
            assert_eq!(bytes(&wrapped.replace('@', text)), 256 << 20);
        }
    }
}

#[test]
fn units_without_an_i_are_decimal() {
    for text in ["256M", "256MB", "256m", "256mb", "0.256G", "256000k"] {
        assert_eq!(bytes(text), 256_000_000);
    }
}

#[test]
fn quantities_are_read_as_kubernetes_and_helm_print_them() {
    let texts = ["129e6", "1E9", "1.073741824e+09", "1288490188800m", "107374182400m", "500000m"];
    let sizes = [129_000_000, 1_000_000_000, 1 << 30, 1_288_490_188, 107_374_182, 500_000_000_000];
    for (text, size) in texts.into_iter().zip::<[u64; 6]>(sizes) {
        assert_eq!(limit(text).ok(), usize::try_from(size).ok().map(|it| Some(Limit::Bytes(it))));
    }
    assert_refused("MILLPOND_LIMIT", &["1e19", "99e18", "1e99999999999999999999"], "out of range");
}

#[test]
fn fractions_are_exact_and_round_down() {
    assert_eq!(bytes("0.1KiB"), 102);
    assert_eq!(bytes("0.0009765625KiB"), 1);
    assert_eq!(bytes(&format!("0.{}KiB", "9".repeat(200))), 1023);
}

#[test]
fn no_limit_has_several_names() {
    for text in ["", " ", "\"\"", "0", "0MiB", "off", "None", "unlimited", "max"] {
        assert_eq!(limit(text), Ok(None), "{text:?}");
    }
}

#[test]
fn shares_resolve_against_a_total() {
    let of = |text, total| limit(text).unwrap().unwrap().resolve(total);
    assert_eq!(of("auto", 1000), 900);
    assert_eq!(of("12.5 %", 1000), 125);
    assert_eq!(of("100%", usize::MAX), usize::MAX);
    assert_eq!(of("2kB", 1000), 2000);
}

#[test]
fn bad_limits_are_refused_with_the_reason() {
    let name = "MILLPOND_LIMIT";
    assert_refused(name, &["1,5GiB", "1,000", "268,435,456", "87,5%"], "comma");
    assert_refused(name, &["0.9", "1.000", "1.5B"], "without a unit");
    assert_refused(name, &["18446744073709551616", "16384PiB", "0.0001kB"], "out of range");
    assert_refused(name, &["0%", "0.001%", "100.01%", "745.36%"], "out of range");
    let malformed = [
        "lots",
        "MiB",
        "-1",
        "1.",
        "1.2.3M",
        "1e",
        "1e-3",
        "1e3Mi",
        "0x10",
        "1 000",
        "_1",
        "1_",
        "1__0",
        "1MiBs",
        "1iB",
        "\"1MiB",
        "1MiB'",
        "1G 512M",
        "\u{ff11}M",
    ];
    assert_refused(name, &malformed, "known form");
}

#[test]
fn times_need_a_unit_unless_zero() {
    let retry = |text| read("MILLPOND_RETRY", text).unwrap().retry;
    assert_eq!(retry("250ms"), Duration::from_millis(250));
    assert_eq!(retry("'1.5 S'\r"), Duration::from_millis(1500));
    assert_eq!(retry("0.5ms"), Duration::from_micros(500));
    assert_eq!([retry("0"), retry("0s"), retry("off")], [Duration::ZERO; 3]);
    assert_refused("MILLPOND_RETRY", &["500", "0.5"], "without a unit");
    assert_refused("MILLPOND_RETRY", &["1m", "-1s", "ms"], "known form");
    assert_refused("MILLPOND_RETRY", &["18446744074s"], "out of range");
    // It could mean at once or never.
    assert_refused("MILLPOND_PURGE_DELAY", &["off"], "known form");
}

#[test]
fn the_soft_limit_is_a_whole_percentage() {
    for (text, percent) in [("1%", 1), ("70", 70), ("100 %", 100)] {
        assert_eq!(read("MILLPOND_SOFT_LIMIT", text).unwrap().soft_percent, percent);
    }
    assert_refused("MILLPOND_SOFT_LIMIT", &["0", "101%", "300"], "out of range");
    assert_refused("MILLPOND_SOFT_LIMIT", &["0.85", "80MiB"], "known form");
}

#[test]
fn switches_take_the_usual_words() {
    for (on, off) in [("1", "0"), ("on", "OFF"), ("True", "false"), ("\"yes\"", "no\r")] {
        assert!(read("MILLPOND_STATS", on).unwrap().stats);
        assert!(!read("MILLPOND_HUGE_PAGES", off).unwrap().huge_pages);
    }
    assert_refused("MILLPOND_STATS", &["2", "maybe"], "on or off");
}

#[test]
fn paths_are_copied_whole_or_refused() {
    let profile = |text: &[u8]| read("MILLPOND_PROFILE", text).unwrap().profile;
    assert_eq!(profile(b"\"out/My \xff,heap\"\r").unwrap().as_c_str(), c"out/My \xff,heap");
    assert_eq!(profile(&[b'a'; 1023]).unwrap().as_bytes(), [b'a'; 1023]);
    assert_eq!(profile(b"off"), None);
    assert_refused("MILLPOND_PROFILE", &[&"a".repeat(1024)], "too long");
    assert_refused("MILLPOND_PICTURE", &["1", "on"], "a path");
}

const UNITS: &[(&str, u128)] = &[
    ("k", 1_000),
    ("MB", 1_000_000),
    ("G", 1_000_000_000),
    ("TB", 1_000_000_000_000),
    ("KiB", 1 << 10),
    ("Mi", 1 << 20),
    ("GiB", 1 << 30),
    ("Ti", 1 << 40),
    ("PiB", 1 << 50),
];

/// Numbers of every magnitude, where a uniform choice would give only huge ones.
fn magnitude() -> impl Strategy<Value = u64> {
    (any::<u64>(), 0..64u32).prop_map(|(bits, shift)| bits >> shift)
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_size_is_its_exact_value_or_out_of_range(
        whole in magnitude(),
        thousandths in 1..1000u128,
        (unit, factor) in select(UNITS),
        upper_case: bool,
        gap in " {0,2}",
        quote in "[\"']?",
        end in "[ \t\r\n]{0,2}",
    ) {
        let unit = if upper_case { unit.to_uppercase() } else { unit.to_lowercase() };
        let found = limit(&format!("{gap}{quote}{whole}.{thousandths:03}{gap}{unit}{quote}{end}"));
        match usize::try_from((u128::from(whole) * 1000 + thousandths) * factor / 1000) {
            Ok(bytes) => prop_assert_eq!(found, Ok(Some(Limit::Bytes(bytes)))),
            Err(_) => prop_assert!(found.unwrap_err().contains("out of range")),
        }
    }

    #[test]
    fn underscores_between_digits_change_nothing(text in "[1-9](_?[0-9]){0,8}") {
        prop_assert_eq!(bytes(&text), text.replace('_', "").parse::<usize>().unwrap());
    }

    #[test]
    fn a_number_with_a_comma_is_never_guessed_at(text in "[0-9]{1,4},[0-9]{1,3}(|MiB|G|%|ms|s)") {
        prop_assert!(limit(&text).is_err() && read("MILLPOND_RETRY", &text).is_err());
    }

    #[test]
    fn a_share_prints_as_it_was_typed(text in "[1-9][0-9]?(\\.[0-9]?[1-9])?%") {
        let Ok(Some(Limit::Share(share))) = limit(&text) else { panic!("{text} is no share") };
        prop_assert_eq!(share.to_string(), text);
    }

    #[test]
    fn seconds_and_milliseconds_agree(millis in 0..1u64 << 40) {
        for text in [format!("{millis}ms"), format!("{}.{:03}s", millis / 1000, millis % 1000)] {
            let found = read("MILLPOND_RETRY", text).unwrap().retry;
            prop_assert_eq!(found, Duration::from_millis(millis));
        }
    }

    #[test]
    fn any_value_is_taken_or_gets_one_short_line(
        value in prop_oneof![
            any::<Vec<u8>>(),
            "[\"' ]?[0-9_.,]{0,30} ?[kMGiBms%]{0,3}[\"'\r\n]?".prop_map(String::into_bytes),
        ],
    ) {
        for variable in VARIABLES {
            let name = format!("MILLPOND_{}", variable.name);
            if let Err::<Settings, _>(line) = read(&name, &value) {
                prop_assert!(line.contains(&name) && line.ends_with(variable.accepted));
                prop_assert!(line.len() < 400 && !line.contains(char::is_control));
            }
        }
    }
}
