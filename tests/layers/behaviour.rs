//! What each layer adds to the contract.

use crate::backend::{Backend, Numbers, PAGE};
use crate::{KIB, MIB};
use millpond::Pressure;
use millpond::layer::{Buffered, DivisionPlan, Limited, Pool, Retry, Tracking};
use millpond::source::{AllocError, Block, Request, Source};
use std::thread;
use std::time::Duration;

fn take(source: &impl Source<Space = Numbers>, size: usize) -> Block<Numbers> {
    source.allocate(Request::new(size)).unwrap()
}

fn give(source: &impl Source<Space = Numbers>, blocks: &[Block<Numbers>]) {
    // SAFETY: each test gives a live block once, and the backend checks it.
    blocks.iter().for_each(|&block| unsafe { source.release(block) });
}

#[test]
fn a_pool_reuses_by_class_up_to_its_cap_and_frees_all_on_drop() {
    let backend = Backend::plain();
    let pool = Pool::new(&backend, "tiles", 5 * PAGE);
    let blocks = [1, 2, 2, 1].map(|pages| take(&pool, pages * PAGE));
    give(&pool, &blocks);
    let contents: Vec<_> = pool.contents().map(|class| (class.block_size, class.blocks)).collect();
    assert_eq!((pool.name(), contents), ("tiles", vec![(PAGE, 1), (2 * PAGE, 2)]));
    assert_eq!((pool.cached_bytes(), backend.held()), (5 * PAGE, 5 * PAGE));

    let again = take(&pool, PAGE + 1);
    assert_eq!((again.addr, again.dirty, backend.state().calls), (blocks[2].addr, 2 * PAGE, 4));
    assert_eq!(pool.flush(), 3 * PAGE);
    give(&pool, &[again]);
    drop(pool);
    assert!(backend.is_empty());
}

#[test]
fn a_pool_with_no_cap_passes_everything_through() {
    let backend = Backend::plain();
    let pool = Pool::new(&backend, "none", 0);
    give(&pool, &[take(&pool, 17 * PAGE)]);
    assert!(backend.is_empty() && pool.granted_size(17 * PAGE) == Some(17 * PAGE));
}

#[test]
fn a_buffer_serves_the_best_fit_splits_it_and_merges_it_again() {
    for plan in [DivisionPlan::DEFAULT, DivisionPlan::new(&[300, 9 * KIB]).unwrap()] {
        let backend = Backend::plain();
        let buffer = Buffered::with_plan(&backend, 256, plan);
        let [loose, a, tight, b, small, c] =
            [64, 1, 8, 1, 4, 1].map(|kib| take(&buffer, kib * KIB));
        give(&buffer, &[loose, tight, small]);
        let (first, second) = (take(&buffer, 5 * KIB), take(&buffer, 3 * KIB));
        assert_eq!((first.addr, second.addr), (tight.addr, tight.addr.offset(5 * KIB)));
        give(&buffer, &[a, second, c, first, b]);
        assert_eq!((take(&buffer, 2 * MIB).addr, backend.state().calls), (loose.addr, 1));
        assert_eq!(buffer.plan(), plan);
    }
}

#[test]
fn a_bad_plan_says_what_is_wrong() {
    let complaint = |bounds: &[usize]| DivisionPlan::new(bounds).unwrap_err().to_string();
    assert!(complaint(&[]).contains("1 to 63 bounds, not 0"));
    assert!(complaint(&Vec::from_iter(1..=64)).contains("not 64"));
    assert!(complaint(&[8, 64, 64]).contains("bound 2 of the division plan is 64"));
    assert!(complaint(&[0]).contains("must be above 0"));
    assert_eq!(DivisionPlan::new(&[1, 5]).unwrap().bounds(), [1, 5]);
}

#[test]
fn a_buffer_gives_back_enough_and_asks_again() {
    let backend = Backend::plain();
    let buffer =
        Buffered::new(Limited::new(&backend, Some(8 * MIB)), 256).with_segment_size(|size, _| size);
    give(&buffer, &[(); 8].map(|()| take(&buffer, MIB)));
    take(&buffer, 2 * MIB);
    assert!(buffer.cached_bytes() >= 4 * MIB && backend.held() <= 8 * MIB);
    let cached = buffer.cached_bytes();
    assert_eq!((buffer.flush(), backend.held()), (cached, 2 * MIB));
}

#[test]
fn a_limit_charges_for_committed_pages_only() {
    let backend = Backend::paged();
    let buffer = Buffered::new(Limited::new(&backend, Some(10 * PAGE)), 256);
    let [first, _, locked, _] = [4, 1, 4, 1].map(|pages| take(&buffer, pages * PAGE));
    let refusal = AllocError::OverLimit { requested: PAGE, held: 10 * PAGE, limit: 10 * PAGE };
    assert_eq!(buffer.allocate(Request::new(1)).unwrap_err(), refusal);
    backend.lock_page(locked.addr.get());
    give(&buffer, &[first, locked]);
    assert_eq!((buffer.flush(), buffer.inner().held()), (4 * PAGE, 6 * PAGE));
    assert_eq!([(); 2].map(|()| take(&buffer, 4 * PAGE).dirty), [4 * PAGE, 0]);
    assert_eq!(buffer.inner().peak(), 10 * PAGE);
}

#[test]
fn a_request_that_waits_behind_another_counts_as_a_retry() {
    let backend = Backend::plain();
    let retry = Retry::new(Limited::new(&backend, Some(4 * MIB)), Duration::MAX);
    let first = take(&retry, 4 * MIB);
    let (tell, told) = std::sync::mpsc::channel();
    let _listener = retry.on_pressure(move |_| _ = tell.send(()));
    thread::scope(|scope| {
        scope.spawn(|| take(&retry, 3 * MIB).size);
        // A waiter tells the listeners once it holds later requests back.
        told.recv().unwrap();
        // More than it lets others take.
        scope.spawn(|| take(&retry, MIB).size);
        while retry.waiting_bytes() != 4 * MIB {
            thread::yield_now();
        }
        let retries = retry.num_retries();
        give(&retry, &[first]);
        assert_eq!(retries, 2);
    });
    assert_eq!((retry.num_retries(), retry.num_failures()), (2, 0));
}

#[test]
fn a_retry_waits_for_a_release_and_counts_the_bytes() {
    let backend = Backend::plain();
    let retry = Retry::new(Limited::new(&backend, Some(4 * PAGE)), Duration::MAX);
    let first = take(&retry, 4 * PAGE);
    assert_eq!(retry.pressure(), Pressure::High);
    thread::scope(|scope| {
        let waiters = [1, 3].map(|pages| (pages * PAGE, &retry));
        let waiters = waiters.map(|(size, retry)| scope.spawn(move || take(retry, size).size));
        while retry.waiting_bytes() != 4 * PAGE || retry.pressure() != Pressure::Critical {
            thread::yield_now();
        }
        give(&retry, &[first]);
        assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [PAGE, 3 * PAGE]);
    });
    assert_eq!((retry.waiting_bytes(), retry.num_retries(), retry.num_failures()), (0, 2, 0));

    let never = AllocError::TooLarge { requested: 5 * PAGE, most: 4 * PAGE };
    assert_eq!(retry.allocate(Request::new(5 * PAGE)).unwrap_err(), never);
    retry.set_deadline(Duration::from_millis(20));
    assert!(retry.allocate(Request::new(1)).unwrap_err().is_temporary());
    assert_eq!((retry.num_retries(), retry.num_failures()), (3, 2));
}

#[test]
fn tracking_starts_with_blocks_live() {
    let backend = Backend::plain();
    let layer = Tracking::new(Buffered::new(&backend, 256));
    let old = take(&layer, 10);
    layer.tracker().start();
    let new = take(&layer, 300);
    give(&layer, &[old]);
    // SAFETY: the block is live.
    let grown = unsafe { layer.resize(new, Request::new(600)) }.unwrap();
    let block = layer.tracker().block(grown.addr.get()).unwrap();
    assert_eq!((block.id, block.requested, block.granted), (2, 600, 768));
    give(&layer, &[grown]);
    let totals = layer.tracker().totals();
    assert_eq!((totals.num_frees, totals.live_granted, totals.peak_granted), (2, 0, 768));
}
