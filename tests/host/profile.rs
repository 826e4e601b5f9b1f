//! The feature `profile`.

use crate::block::Block;
use crate::harness::{Case, Outcome, case};
use crate::{HEAP, KIB, MIB};
use millpond::profile::{self, Snapshot};
use std::hint::black_box;
use std::io::Read;
use std::thread;

pub fn cases() -> Vec<Case> {
    vec![
        case(a_leak_is_found_among_other_work),
        case(a_leak_is_found_among_other_work).env("MILLPOND_BYPASS", "1"),
        case(short_threads_and_alternating_sites_are_not_biased),
        case(a_sample_follows_its_block_through_resizes),
        case(a_new_run_forgets_the_old),
        case(the_formats_have_our_frames_trimmed),
        case(reading_it_takes_nothing_from_a_full_heap),
        #[cfg(target_os = "linux")]
        case(naming_after_a_refusal_takes_little).native().pooled().judged(|outcome| {
            outcome.assert_success();
            outcome.assert_says(&["top call sites"]);
        }),
        #[cfg(target_os = "linux")]
        case(naming_with_full_tables_is_within_its_bound).native().pooled().judged(|outcome| {
            outcome.assert_success();
            outcome.assert_says(&["host::profile::leak"]);
        }),
        #[cfg(target_os = "linux")]
        case(readers_leave_nothing_resident).native().pooled(),
        case(a_heaps_own_snapshot_keeps_the_largest_stacks),
        case(other_threads_panic_and_take_backtraces),
        case(leaks_and_exits).env("MILLPOND_PROFILE", "heap").judged(|outcome| {
            outcome.assert_success();
            assert!(unzipped(outcome, ".exit.pb.gz").contains("profile::leak"));
        }),
        case(leaks_and_exits).env("MILLPOND_PROFILE", "absent/heap").judged(|outcome| {
            outcome.assert_success();
            outcome.assert_says(&["MILLPOND_PROFILE: cannot write absent/heap."]);
            assert_eq!(outcome.output.lines().count(), 1);
        }),
        case(leaks_until_it_aborts).env("MILLPOND_PROFILE", "heap").native().judged(|outcome| {
            outcome.assert_abort();
            let (_, sites) = outcome.output.split_once("top call sites\n").unwrap();
            assert!(sites.lines().next().unwrap().contains("MiB  host::profile::leak"));
            assert!(unzipped(outcome, ".refusal.pb.gz").contains("inuse_space"));
        }),
    ]
}

/// The one file that the child wrote, which has this ending.
fn unzipped(outcome: &Outcome, ending: &str) -> String {
    let mut files = std::fs::read_dir(&outcome.folder).unwrap();
    let (path, mut bytes) = (files.next().unwrap().unwrap().path(), Vec::new());
    let name = path.file_name().unwrap().to_str().unwrap();
    assert!(
        name.starts_with("heap.") && name.ends_with(ending) && files.next().is_none(),
        "{name}"
    );
    flate2::read::GzDecoder::new(std::fs::File::open(&path).unwrap())
        .read_to_end(&mut bytes)
        .unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

#[inline(never)]
fn leak(size: usize, total: usize) {
    for _ in 0..total / size {
        black_box(Vec::<u8>::with_capacity(size)).leak();
    }
}

#[inline(never)]
fn hoard(size: usize) -> Vec<u8> {
    black_box(vec![1; size])
}

fn bytes_of(snapshot: &Snapshot, function: &str) -> usize {
    let sites = snapshot.top(100).into_iter().filter(|site| site.function.ends_with(function));
    sites.map(|site| site.bytes as usize).sum()
}

#[track_caller]
fn assert_near(snapshot: &Snapshot, function: &str, bytes: usize) {
    assert!(bytes_of(snapshot, function).abs_diff(bytes) <= bytes * 15 / 100, "{snapshot}");
}

fn a_leak_is_found_among_other_work() {
    profile::start();
    for size in [200, 3000, 40 * KIB, MIB] {
        let before = profile::snapshot().unwrap();
        for _ in 0..16 {
            leak(size, 4 * MIB);
            (0..4 * MIB / 900).for_each(|_| drop(hoard(900)));
        }
        let growth = profile::snapshot().unwrap().since(&before);
        assert_near(&growth, "::leak", 64 * MIB);
        assert_eq!(bytes_of(&growth, "::hoard"), 0);
        assert!(
            growth.top(1)[0].blocks.abs_diff((64 * MIB / size) as i64) <= (10 * MIB / size) as u64
        );
    }
}

/// No thread allocates as much as one interval.
fn short_threads_and_alternating_sites_are_not_biased() {
    profile::start_with_interval(8 * KIB);
    let work = || (0..24).map(|_| (leak(128, 128), hoard(128)).1).collect::<Vec<_>>();
    let _kept: Vec<_> = (0..3000).map(|_| thread::spawn(work).join().unwrap()).collect();
    let snapshot = profile::snapshot().unwrap();
    assert_near(&snapshot, "::leak", 3000 * 24 * 128);
    assert_near(&snapshot, "::hoard", 3000 * 24 * 128);
}

fn a_sample_follows_its_block_through_resizes() {
    profile::start_with_interval(1);
    HEAP.set_limit(Some(100 * MIB));
    let mut bytes = hoard(100);
    for size in [8200, 10 * KIB, 100 * KIB, 3 * MIB] {
        bytes.reserve_exact(size - bytes.len());
        assert_eq!(profile::snapshot().unwrap().bytes_in_use(), size as i64);
    }
    assert!(bytes.try_reserve_exact(isize::MAX as usize - 100).is_err());
    assert_eq!(profile::snapshot().unwrap().top(1)[0].bytes, 3 * MIB as i64);
    profile::stop();
    let _unseen = hoard(MIB);
    thread::spawn(|| drop(bytes)).join().unwrap();
    assert_eq!((profile::is_on(), profile::snapshot().unwrap().bytes_in_use()), (false, 0));
}

fn a_new_run_forgets_the_old() {
    assert!(profile::snapshot().unwrap_err().to_string().contains("MILLPOND_PROFILE"));
    profile::start_with_interval(1);
    let old = hoard(100);
    profile::start_with_interval(1);
    leak(64, 640);
    assert_eq!(profile::snapshot().unwrap().bytes_in_use(), 640);
    drop(old);
    assert_eq!(profile::snapshot().unwrap().bytes_in_use(), 640);
}

fn the_formats_have_our_frames_trimmed() {
    profile::start();
    let _kept = hoard(5 * MIB);
    let (snapshot, mut folded) = (profile::snapshot().unwrap(), Vec::new());
    snapshot.write_folded(&mut folded).unwrap();
    let folded = String::from_utf8(folded).unwrap();
    assert!(folded.contains(";host::profile::hoard 5242880\n") && !folded.contains("millpond::"));
    let has_debug_information =
        cfg!(debug_assertions) && option_env!("CARGO_PROFILE_DEV_DEBUG").is_none();
    if has_debug_information {
        let site = &snapshot.top(1)[0];
        let line = include_str!("profile.rs").lines().nth(site.line.unwrap() as usize - 1);
        assert_eq!(line.map(str::trim), Some("black_box(vec![1; size])"));
    }
    assert!(millpond::picture().contains("<title>host::profile::hoard: 5.0 MiB</title>"));
}

fn reading_it_takes_nothing_from_a_full_heap() {
    let _blocks = crate::limit::fill_to(16 * MIB, 4 * KIB);
    HEAP.set_limit(None);
    profile::start();
    leak(MIB, MIB);
    HEAP.set_limit(Some(HEAP.stats().bytes_held));
    let before = HEAP.stats();
    let mut sites = profile::snapshot().unwrap().top(3);
    let after = HEAP.stats();
    HEAP.set_limit(None);
    assert_eq!((after.num_allocs, after.num_failures), (before.num_allocs, before.num_failures));
    // What it returned can be grown and freed like anything else.
    let grow =
        move || (0..500).map(|_| sites[0].function.push('!')).count() + sites[0].function.len();
    assert_eq!(thread::spawn(grow).join().unwrap(), 1000 + "host::profile::leak".len());
}

#[cfg(target_os = "linux")]
fn naming_after_a_refusal_takes_little() {
    profile::start();
    let growth = growth_at_a_refusal();
    assert!(growth < 2 * MIB, "{growth}");
}

#[cfg(target_os = "linux")]
fn naming_with_full_tables_is_within_its_bound() {
    profile::start_with_interval(1);
    (0..1 << 15).for_each(|number| branch((1 << 30) + number));
    let growth = growth_at_a_refusal();
    assert!(growth < 6 * MIB, "{growth}");
}

/// How far the peak of resident memory rises when a heap of 32 MiB refuses a request.
#[cfg(target_os = "linux")]
fn growth_at_a_refusal() -> usize {
    let status = |field: &str| -> usize {
        let text = std::fs::read_to_string("/proc/self/status").unwrap();
        text.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    };
    let _kept = hoard(30 * MIB);
    HEAP.set_limit(Some(32 * MIB));
    let before = status("RssAnon:");
    assert!(Vec::<u8>::new().try_reserve(4 * MIB).is_err());
    // On a busy machine the helper can outlast the refused thread's patience.
    let is_helper = |task: std::io::Result<std::fs::DirEntry>| {
        let name = task.and_then(|task| std::fs::read_to_string(task.path().join("comm")));
        name.is_ok_and(|name| name == "millpond-report\n")
    };
    crate::harness::wait_until(|| !std::fs::read_dir("/proc/self/task").unwrap().any(is_helper));
    // Code that ran for the first time is resident too, and still is. A mapped file would be gone.
    (status("VmHWM:") - status("RssFile:")).saturating_sub(before) * KIB
}

#[cfg(target_os = "linux")]
fn readers_leave_nothing_resident() {
    const READERS: usize = 4;
    profile::start();
    let (_kept, step) = (hoard(MIB), std::sync::Barrier::new(READERS + 1));
    let read = || {
        step.wait();
        step.wait();
        profile::snapshot().unwrap().write_pprof(std::io::sink()).unwrap();
        step.wait();
        step.wait();
    };
    let [before, after] = thread::scope(|scope| {
        (0..READERS).for_each(|_| _ = scope.spawn(read));
        [(); 2].map(|()| (step.wait(), crate::os::resident(), step.wait()).1)
    });
    // What remains is the depth that their stacks reached, and the marks' counts.
    assert!(after < before + READERS * 400 * KIB, "from {before} to {after}");
}

/// Each number has a stack of its own, with a frame for each of its bits.
#[inline(never)]
fn branch(number: u128) {
    match number {
        1 => leak(8, 8),
        _ if number.is_multiple_of(2) => (branch(black_box(number / 2)), black_box(0_u8)).0,
        _ => (branch(black_box(number / 2)), black_box(1_u64)).0,
    }
}

fn a_heaps_own_snapshot_keeps_the_largest_stacks() {
    profile::start_with_interval(1);
    (2048..4096).for_each(branch);
    let _kept = hoard(20_000);
    let page = millpond::picture();
    assert!(page.contains("<title>host::profile::hoard: 19.5 KiB"), "{page}");
    assert!(page.contains("<title>(stack not recorded): "), "{page}");
    assert_eq!(bytes_of(&profile::snapshot().unwrap(), "::leak"), 2048 * 8);
}

fn other_threads_panic_and_take_backtraces() {
    std::panic::set_hook(Box::new(|_| {
        drop(std::backtrace::Backtrace::force_capture().to_string())
    }));
    profile::start_with_interval(KIB);
    let works: [fn(); 4] = [
        || assert!(std::panic::catch_unwind(|| panic!("{}", hoard(9).len())).is_err()),
        || drop(format!("{:?}", backtrace::Backtrace::new())),
        || drop(Block::many(300, MIB)),
        || drop(profile::snapshot().unwrap().top(1)),
    ];
    let threads = works.map(|work| thread::spawn(move || (0..3).for_each(|_| work())));
    assert!(threads.into_iter().all(|thread| thread.join().is_ok()));
}

fn leaks_and_exits() {
    leak(4 * KIB, 8 * MIB);
}

fn leaks_until_it_aborts() {
    HEAP.set_limit(Some(32 * MIB));
    leak(4 * KIB, 64 * MIB);
}
