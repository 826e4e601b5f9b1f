//! C's blocks and Rust's are in one heap.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each call keeps C's rules, in plain sight")]

use super::c::*;
use super::harness::{Case, case, wait_until};
use crate::HEAP;
use millpond::Pressure;
use millpond::budget::{Budget, WhenOver};
use std::ffi::CString;
use std::thread;
use std::time::Duration;

unsafe extern "C" {
    fn free_sized(block: *mut u8, size: usize);
    fn free_aligned_sized(block: *mut u8, align: usize, size: usize);
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for bypass in ["0", "1"] {
        let either_way = [
            case(the_stats_come_back_to_where_they_were),
            case(the_c_library_allocates_here),
            case(malloc_waits_for_a_free_of_rusts),
            case(the_current_budget_is_charged_and_can_refuse),
            #[cfg(feature = "profile")]
            case(the_profile_names_the_caller_of_malloc),
        ];
        cases.extend(either_way.map(|case| case.env("MILLPOND_BYPASS", bypass)));
    }
    cases.extend([
        case(c_can_grow_and_free_a_string_of_rusts),
        case(allocation_tests_count_and_fail_c),
        case(later_libraries_find_every_function).only_if(!cfg!(target_feature = "crt-static")),
        case(the_c_library_allocates_here).env("MILLPOND_PICTURE", "heap.html").judged(|outcome| {
            assert!(outcome.folder.path().join("heap.html").exists());
        }),
        case(free_with_another_size).only_if(cfg!(feature = "checked")).judged(|outcome| {
            outcome.assert_abort();
            outcome.assert_says(&["wrong layout", "size 100", "size 90"]);
        }),
    ]);
    cases
}

fn in_use() -> usize {
    HEAP.stats().bytes_in_use
}

fn the_stats_come_back_to_where_they_were() {
    let (before, mut rng) = (in_use(), fastrand::Rng::with_seed(1));
    for _ in 0..2000 {
        let [size, new_size] = [(); 2].map(|()| (1 << rng.u32(..22)) + rng.usize(..5000));
        let align = 1 << rng.u32(..17);
        unsafe {
            let (plain, aligned, resized) =
                (malloc(size), aligned_alloc(align, size), malloc(size));
            assert!(in_use() >= before + 3 * size);
            free_sized(plain, size);
            free_aligned_sized(aligned, align, size);
            free(realloc(resized, new_size));
        }
        assert_eq!(in_use(), before, "{size} at {align}, then {new_size}");
    }
}

fn the_c_library_allocates_here() {
    let text = CString::new(vec![b'x'; MIB]).unwrap();
    let before = in_use();
    let copy = std::hint::black_box(unsafe { libc::strdup(text.as_ptr()) });
    assert!(in_use() > before + MIB);
    unsafe { free(copy.cast()) };
    assert_eq!(in_use(), before);
}

fn malloc_waits_for_a_free_of_rusts() {
    HEAP.set_limit(Some(64 * MIB));
    HEAP.set_retry(Duration::from_secs(100));
    let held = std::hint::black_box(vec![1u8; 40 * MIB]);
    let waiter = thread::spawn(|| unsafe { !malloc(40 * MIB).is_null() });
    wait_until(|| HEAP.pressure() == Pressure::Critical);
    drop(held);
    assert!(waiter.join().unwrap());
}

fn the_current_budget_is_charged_and_can_refuse() {
    let (budget, mut blocks) = (Budget::root().child("query", 16 * MIB), Vec::with_capacity(5000));
    let refused = budget.enter_with(WhenOver::Refuse, || unsafe {
        blocks.push(realloc(malloc(MIB), 4 * MIB));
        blocks.extend((0..4096).map(|_| malloc(1000)));
        (malloc(10 * MIB), errno())
    });
    assert_eq!(refused, (std::ptr::null_mut(), libc::ENOMEM));
    assert!((7 * MIB..9 * MIB).contains(&budget.used()), "{}", budget.used());
    blocks.into_iter().for_each(|block| unsafe { free(block) });
    assert!(budget.used() < MIB / 4, "{}", budget.used());
}

#[cfg(feature = "profile")]
fn the_profile_names_the_caller_of_malloc() {
    #[inline(never)]
    fn leak_through_c() -> bool {
        unsafe { !std::hint::black_box(libc::malloc(8 * MIB)).is_null() }
    }
    // At this interval every call is sampled, those that the C library makes for a new thread too.
    millpond::profile::start_with_interval(1);
    assert!(thread::spawn(leak_through_c).join().unwrap());
    let top = millpond::profile::snapshot().unwrap().top(1).remove(0);
    assert!(top.bytes == 8 << 20 && top.to_string().contains("leak_through_c"), "{top}");
}

fn c_can_grow_and_free_a_string_of_rusts() {
    let before = in_use();
    for len in (0..50).chain([20_000]) {
        let text = || CString::new(vec![b'x'; len]).unwrap().into_raw().cast();
        unsafe {
            free(text());
            let grown = realloc(text(), len + 8);
            assert!(grown.addr().is_multiple_of(16) && libc::strlen(grown.cast()) == len);
            free(grown);
        }
    }
    assert_eq!(in_use(), before);
}

fn allocation_tests_count_and_fail_c() {
    let ((), usage) = millpond::testing::measure(|| unsafe { free(malloc(64)) });
    assert_eq!((usage.num_allocs, usage.num_frees, usage.net_bytes), (1, 1, 0));
    let refused = millpond::testing::fail_after(0, || unsafe { (malloc(64).is_null(), errno()) });
    assert_eq!(refused, (true, libc::ENOMEM));
}

/// A library that is opened later binds to what the loader finds first.
fn later_libraries_find_every_function() {
    let library_at = |address: *const libc::c_void| unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &mut info);
        info.dli_fbase
    };
    let names = "malloc free calloc realloc reallocarray aligned_alloc posix_memalign memalign \
                 valloc pvalloc malloc_usable_size malloc_trim";
    for name in names.split(' ').map(|name| CString::new(name).unwrap()) {
        let found = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
        assert_eq!(library_at(found), library_at(in_use as *const _), "{name:?}");
    }
}

fn free_with_another_size() {
    unsafe { free_sized(malloc(100), 90) };
}
