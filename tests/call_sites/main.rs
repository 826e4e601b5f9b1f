//! Profiles name the right code, however the program was built.
//!
//! `CALL_SITES_HAVE` says what this binary has been left with: `lines`, `functions` or `addresses`.
//! `.ci/cross call_sites` runs it optimised and in each state.

#![cfg(feature = "profile")]

#[cfg(target_os = "linux")]
mod libraries;
mod pprof;
mod work;

use millpond::profile::Site;
use work::{MIB, SNAPSHOT};

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

#[derive(PartialEq, PartialOrd)]
enum Has {
    Addresses,
    Functions,
    Lines,
}

fn has() -> Has {
    let is_debug = cfg!(debug_assertions) && option_env!("CARGO_PROFILE_DEV_DEBUG").is_none();
    match std::env::var("CALL_SITES_HAVE").as_deref() {
        Ok("addresses") => Has::Addresses,
        Ok("functions") => Has::Functions,
        Ok("lines") => Has::Lines,
        Ok(other) => panic!("CALL_SITES_HAVE is {other}"),
        Err(_) if is_debug => Has::Lines,
        Err(_) => Has::Functions,
    }
}

/// Checks as much as the binary can say of a site. `text` is a part of its line.
#[track_caller]
fn assert_at(site: &Site, function: &str, text: &str) {
    match has() {
        Has::Addresses => assert!(site.function.contains("0x"), "{site}"),
        Has::Functions => assert!(site.function.contains(function), "{site}"),
        Has::Lines => {
            let is_here = site.file.as_ref().is_some_and(|file| file.ends_with("work.rs"));
            assert!(is_here && site.function.contains(function), "{site}");
            let line = include_str!("work.rs").lines().nth(site.line.unwrap() as usize - 1);
            assert!(line.unwrap().contains(text), "{site}");
        }
    }
}

/// Each piece of work has a size of its own.
#[track_caller]
fn site_with(mebibytes: usize, sites: Vec<Site>) -> Site {
    let mut sites = sites.into_iter();
    sites
        .find(|site| site.bytes as usize == mebibytes * MIB)
        .unwrap_or_else(|| panic!("{}", *SNAPSHOT))
}

/// The labels of the stacks with so many bytes, outermost first.
fn stacks_with(mebibytes: usize) -> Vec<Vec<String>> {
    let mut folded = Vec::new();
    SNAPSHOT.write_folded(&mut folded).unwrap();
    let (folded, ending) = (String::from_utf8(folded).unwrap(), format!(" {}", mebibytes * MIB));
    let stacks = folded.lines().filter_map(|line| line.strip_suffix(&ending));
    stacks.map(|stack| stack.split(';').map(String::from).collect()).collect()
}

#[test]
fn a_leak_of_formatted_strings_is_the_programs_line() {
    let most_blocks = SNAPSHOT.top(100).into_iter().max_by_key(|site| site.blocks).unwrap();
    assert_at(&most_blocks, "work::formatted", "format!(\"customer");
}

#[test]
fn functions_with_one_short_name_stay_apart() {
    assert_at(&site_with(3, SNAPSHOT.top(100)), "Cache", "3 * MIB");
    assert_at(&site_with(4, SNAPSHOT.top(100)), "Index", "4 * MIB");
    let mut pairs = vec![[3, 4]];
    // Nothing but debug information tells of an inlined function.
    if has() == Has::Lines {
        assert_at(&site_with(5, SNAPSHOT.top(100)), "inlined", "5 * MIB");
        pairs.push([5, 6]);
    }
    for pair in pairs {
        let [one, other] = pair.map(|mebibytes| stacks_with(mebibytes).remove(0));
        assert_ne!(one, other);
        assert!(one.last() != other.last() || has() == Has::Addresses);
    }
}

#[test]
fn frames_between_the_allocators_are_kept() {
    assert_at(&site_with(7, SNAPSHOT.top(100)), "work::innermost", "mebibytes * MIB");
    let stack = stacks_with(7).remove(0);
    let places = ["work::measured", "work::in_a_budget", "work::innermost"]
        .map(|name| stack.iter().position(|label| label == &format!("call_sites::{name}")));
    assert!(places[0].is_some() && places.is_sorted() || has() == Has::Addresses, "{stack:#?}");
}

#[test]
fn each_caller_of_a_realigned_frame_has_its_own_blocks() {
    for caller in 1..=4 {
        let stack = stacks_with(2 * (work::ROUNDS + caller)).remove(0);
        let is_caller = |label: &String| label.ends_with(&format!("work::padded_{caller}"));
        assert!(stack.iter().any(is_caller) || has() == Has::Addresses, "{stack:#?}");
    }
}

#[test]
fn the_own_site_of_a_parsers_memory_is_its_caller() {
    assert_at(&site_with(9, SNAPSHOT.top_own(100)), "work::handler", "serde_json::from_slice");
    let site = site_with(9, SNAPSHOT.top(100));
    assert!(site.to_string().contains("serde") || has() == Has::Addresses, "{site}");
}

#[test]
fn the_picture_folds_the_runtime_and_keeps_every_frame_within_reach() {
    let page = (&*SNAPSHOT, millpond::picture()).1;
    let (folded, full) = page.split_once("<details>").unwrap();
    let rows_of = |graph: &str| graph.matches(": 10.0 MiB</title>").count();
    assert!(rows_of(full) > 5, "{page}");
    if has() >= Has::Functions {
        assert!(rows_of(folded) <= 3 && folded.contains("<title>[tokio]: 10.0 MiB"), "{page}");
        assert!(full.contains("tokio::runtime") && !folded.contains("tokio::runtime"));
    }
}
