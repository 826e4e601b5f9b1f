//! Programs that a preloaded one starts.

use super::harness::{Case, Outcome, case};
use std::process::Command;

const CHILDREN: usize = 8;

pub fn cases() -> Vec<Case> {
    vec![
        case(start_children).env("MILLPOND_PICTURE", "heap.html").judged(|outcome| {
            assert!(files_named(outcome, "heap.", ".html") > CHILDREN);
        }),
        #[cfg(feature = "profile")]
        case(start_children).env("MILLPOND_PROFILE", "heap").judged(|outcome| {
            assert!(files_named(outcome, "heap.", ".exit.pb.gz") > CHILDREN);
        }),
        case(start_children).env("MILLPOND_STATS", "1").judged(|outcome| {
            assert!(outcome.output.matches("host heap of process ").count() > CHILDREN);
        }),
    ]
}

fn files_named(outcome: &Outcome, start: &str, end: &str) -> usize {
    outcome.assert_success();
    let names = std::fs::read_dir(&outcome.folder).unwrap().map(|entry| entry.unwrap().file_name());
    let names = names.filter_map(|name| name.into_string().ok());
    names.filter(|name| name.starts_with(start) && name.ends_with(end)).count()
}

fn start_children() {
    let script = "/bin/true & ".repeat(CHILDREN) + "wait";
    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
}
