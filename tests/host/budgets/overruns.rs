//! What happens at a limit, and to whom.

use super::{Task, block, holding};
use crate::block::Block;
use crate::harness::{Case, case, wait_until};
use crate::{HEAP, KIB, MIB};
use millpond::budget::WhenOver::{Overdraw, Refuse, Wait};
use millpond::budget::{Budget, Reason};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

pub fn cases() -> Vec<Case> {
    let silent = |case: Case| {
        case.judged(|outcome| {
            outcome.assert_success();
            assert_eq!(outcome.output, "");
        })
    };
    vec![
        case(an_overdraft_is_served_and_fails_the_check),
        silent(case(a_refusal_keeps_every_limit)),
        silent(case(a_refusal_keeps_every_limit).env("MILLPOND_BYPASS", "1")),
        silent(case(a_full_heap_refuses_at_once)),
        case(racing_threads_are_refused_at_the_limit),
        case(a_producer_waits_for_its_consumer),
        case(a_producer_waits_for_its_consumer).env("MILLPOND_BYPASS", "1"),
        case(a_waiter_makes_its_budget_over),
        silent(case(a_waiter_outlasts_the_heaps_deadline)),
        case(a_run_that_overruns_is_dropped),
        case(a_pending_run_hears_of_another_threads_overrun),
        case(only_the_largest_running_child_fails),
        case(a_child_that_is_over_fails_before_a_larger_one),
        case(an_outer_run_fails_only_if_an_inner_is_not_enough),
        case(a_full_heap_fails_the_largest_run),
        silent(case(a_runaway_with_no_limit_of_its_own_stops_at_the_heaps)),
        silent(case(a_runaway_with_no_limit_of_its_own_stops_at_the_heaps))
            .env("MILLPOND_BYPASS", "1"),
        case(a_check_wakes_the_run_that_fills_the_heap),
        case(a_refusal_leaves_room_in_the_heap_for_others),
        case(a_waiter_at_the_root_tells_the_listeners),
        case(a_wait_that_nobody_can_help_fails_no_neighbour),
        case(a_blocked_thread_shields_no_runaway),
        case(a_waiter_at_the_root_has_no_claim),
        case(a_shrink_waits_for_a_full_heap),
        case(a_lower_heap_limit_wakes_a_pending_run),
    ]
}

fn an_overdraft_is_served_and_fails_the_check() {
    let budget = Budget::root().child("query", 4 * MIB);
    let _within = budget.enter(|| block(4 * MIB));
    budget.check().unwrap();
    let beyond = budget.enter_with(Refuse, || budget.enter_with(Overdraw, || block(2 * MIB)));
    let error = budget.check().unwrap_err();
    assert_eq!((error.reason(), error.limit(), error.used()), (Reason::Overran, 4 * MIB, 6 * MIB));
    assert_eq!(
        error.to_string(),
        "the budget `query` is over its limit of 4.0 MiB: it uses 6.0 MiB"
    );
    drop(beyond);
    budget.check().unwrap();
}

fn a_refusal_keeps_every_limit() {
    let parent = Budget::root().child("parent", 8 * MIB);
    let child = parent.child("child", 16 * MIB);
    for size in [96, 1500, 20 * KIB, MIB] {
        let mut blocks = Vec::with_capacity(16 * MIB / size);
        child.enter_with(Refuse, || Block::exhaust(size, &mut blocks));
        assert!((7 * MIB..=8 * MIB).contains(&parent.used()), "{parent:?} with {size}");
        child.check().unwrap();
    }
    child.enter_with(Refuse, || {
        let mut growing = block(5 * MIB);
        assert!(growing.try_resize(8 * MIB) && !growing.try_resize(9 * MIB));
        assert_eq!(child.used(), 8 * MIB);
        parent.set_limit(MIB);
        assert!(growing.try_resize(4 * MIB));
    });
    assert_eq!((parent.used(), parent.peak(), HEAP.stats().num_failures), (0, 8 * MIB, 0));
}

fn a_full_heap_refuses_at_once() {
    HEAP.set_limit(Some(32 * MIB));
    HEAP.set_retry(Duration::from_secs(1000));
    let _guard = HEAP.on_pressure(|_| ());
    let _most = block(20 * MIB);
    for budget in [Budget::root(), Budget::root().child("query", usize::MAX)] {
        assert!(budget.enter_with(Refuse, || Block::try_new(20 * MIB, 8)).is_none());
        assert!(budget.peak() < 24 * MIB && budget.used() < 24 * MIB);
    }
}

fn racing_threads_are_refused_at_the_limit() {
    let parent = Budget::root().child("parent", 3 * MIB);
    let race = || {
        let child = parent.child("child", usize::MAX);
        (0..3000).for_each(|_| {
            drop(child.enter_with(Refuse, || [(); 3].map(|()| Block::try_new(MIB, 8))))
        });
        assert_eq!(child.used(), 0);
    };
    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(race)));
    assert_eq!((parent.used(), parent.peak()), (0, 3 * MIB));
}

fn a_producer_waits_for_its_consumer() {
    for size in [512, 256 * KIB] {
        let (budget, count) = (Budget::root().child("pipe", 2 * MIB), 16 * MIB / size);
        let (sender, receiver) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(|| {
                budget
                    .enter_with(Wait, || (0..count).for_each(|_| sender.send(block(size)).unwrap()))
            });
            wait_until(|| budget.check().is_err());
            assert_eq!(budget.enter(|| receiver.iter().take(count).count()), count);
        });
        assert!((MIB..=2 * MIB + 64 * KIB).contains(&budget.peak()), "{}", budget.peak());
    }
}

fn a_waiter_makes_its_budget_over() {
    let budget = Budget::root().child("loop", 4 * MIB);
    let mut run = Task::pending(budget.run(holding(MIB)));
    thread::scope(|scope| {
        let waiter = scope.spawn(|| budget.enter_with(Wait, || block(5 * MIB)));
        assert_eq!(run.finish().unwrap_err().name(), "loop");
        assert!(budget.check().is_err() && !waiter.is_finished());
        budget.set_limit(5 * MIB);
    });
    budget.check().unwrap();
}

fn a_waiter_outlasts_the_heaps_deadline() {
    HEAP.set_limit(Some(32 * MIB));
    HEAP.set_retry(Duration::from_millis(1));
    let most = block(20 * MIB);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| Budget::root().enter_with(Wait, || block(20 * MIB)));
        wait_until(|| Budget::root().check().is_err());
        thread::sleep(Duration::from_millis(100));
        assert!(!waiter.is_finished());
        drop(most);
    });
    HEAP.set_limit(None);
    // No limit stands in the way of this, so no wait could help.
    #[cfg(target_pointer_width = "64")]
    assert!(Budget::root().enter_with(Wait, || Block::try_new(1 << 62, 8)).is_none());
}

fn a_run_that_overruns_is_dropped() {
    let [runaway, neighbour] =
        ["runaway", "neighbour"].map(|name| Budget::root().child(name, 4 * MIB));
    let mut neighbour = Task::pending(neighbour.run(holding(3 * MIB)));
    let mut run = Task::new(runaway.run(async {
        let mut blocks = Vec::new();
        while blocks.len() < 100 {
            blocks.push(block(MIB + 64 * KIB));
            tokio::task::yield_now().await;
        }
    }));
    (0..3).for_each(|_| assert!(run.poll().is_pending()));
    let error = run.ready().unwrap_err();
    assert_eq!((error.name(), error.limit(), error.used() / MIB), ("runaway", 4 * MIB, 4));
    assert_eq!((runaway.used(), Budget::current()), (0, Budget::root()));
    assert!(neighbour.poll().is_pending());
    assert!(Task::new(runaway.run(async { block(5 * MIB) })).ready().is_ok());
}

fn a_pending_run_hears_of_another_threads_overrun() {
    let budget = Budget::root().child("request", 4 * MIB);
    let mut runs = [(); 2].map(|()| Task::pending(budget.run(holding(MIB))));
    let _excess = thread::scope(|scope| scope.spawn(|| budget.enter(|| block(5 * MIB))).join());
    runs.iter_mut().for_each(|run| assert!(run.finish().is_err()));
    assert_eq!(budget.used(), 5 * MIB);
}

fn only_the_largest_running_child_fails() {
    let parent = Budget::root().child("parent", 30 * MIB);
    let [idle, left, right] = ["idle", "left", "right"].map(|name| parent.child(name, usize::MAX));
    let _cache = idle.enter(|| block(12 * MIB));
    // The largest run is in the smaller child.
    let sizes = [(&left, 6), (&right, 4), (&right, 5)];
    let mut runs = sizes.map(|(child, size)| {
        Task::pending(child.child("run", usize::MAX).run(holding(size * MIB)))
    });
    let _excess = parent.enter(|| block(4 * MIB));
    assert!(parent.check().is_err() && idle.check().is_err() && left.check().is_ok());
    assert!(runs[0].poll().is_pending() && runs[1].poll().is_pending());
    assert_eq!(runs[2].finish().unwrap_err().name(), "parent");
    assert!(runs[0].poll().is_pending() && runs[1].poll().is_pending());
}

fn a_child_that_is_over_fails_before_a_larger_one() {
    let parent = Budget::root().child("parent", 10 * MIB);
    let [large, small] = [8, 2].map(|size| parent.try_admit("child", size * MIB).unwrap());
    let mut runs = [(&large, 7), (&small, 1)]
        .map(|(child, size)| Task::pending(child.run(holding(size * MIB))));
    let _excess = small.enter(|| block(3 * MIB));
    assert!(runs[0].poll().is_pending());
    assert_eq!(runs[1].finish().unwrap_err().limit(), 2 * MIB);
    assert!(runs[0].poll().is_pending());
}

fn an_outer_run_fails_only_if_an_inner_is_not_enough() {
    for (excess, fails) in [(2, false), (6, true)] {
        let outer = Budget::root().child("outer", 6 * MIB);
        let mut outer_run = Task::pending(outer.run(holding(2 * MIB)));
        let mut inner_run = Task::pending(outer.child("inner", usize::MAX).run(holding(3 * MIB)));
        let _excess = outer.enter(|| block(excess * MIB));
        assert_eq!(outer_run.poll().is_ready(), fails);
        assert!(inner_run.finish().is_err());
    }
}

fn a_full_heap_fails_the_largest_run() {
    HEAP.set_limit(Some(64 * MIB));
    HEAP.set_retry(Duration::from_secs(1000));
    let run =
        |size| Task::pending(Budget::root().child("run", usize::MAX).run(holding(size * MIB)));
    let [mut small, mut large] = [8, 40].map(run);
    thread::scope(|scope| {
        scope.spawn(|| block(30 * MIB));
        assert_eq!(large.finish().unwrap_err().name(), "root");
    });
    assert!(small.poll().is_pending());
}

/// Nobody else could free anything, so it has to be stopped before the heap refuses it.
fn a_runaway_with_no_limit_of_its_own_stops_at_the_heaps() {
    HEAP.set_limit(Some(64 * MIB));
    let mut neighbour = Task::pending(Budget::root().child("small", MIB).run(holding(64 * KIB)));
    for size in [2 * KIB, 256 * KIB] {
        let (budget, mut blocks) = (Budget::root().child("runaway", usize::MAX), Vec::new());
        blocks.reserve(64 * MIB / size);
        let mut step = || blocks.extend((0..MIB / size).map(|_| block(size)));
        budget.enter(|| {
            while budget.check().is_ok() {
                step();
                assert!(neighbour.poll().is_pending());
            }
        });
        assert!(budget.used() > 52 * MIB, "{budget:?}");
        blocks.clear();

        let mut run = Task::new(budget.run(async move {
            while blocks.len() < blocks.capacity() {
                blocks.extend((0..MIB / size).map(|_| block(size)));
                tokio::task::yield_now().await;
            }
        }));
        assert_eq!((run.poll().is_pending(), run.finish().unwrap_err().name()), (true, "root"));
        assert!(neighbour.poll().is_pending());
    }
}

fn a_check_wakes_the_run_that_fills_the_heap() {
    HEAP.set_limit(Some(64 * MIB));
    let [large, small] = ["large", "small"].map(|name| Budget::root().child(name, usize::MAX));
    let mut run = Task::pending(large.run(holding(50 * MIB)));
    small.enter(|| {
        let _excess = block(11 * MIB);
        small.check().unwrap();
        assert_eq!(run.finish().unwrap_err().name(), "root");
    });
}

/// A query that is refused still has to allocate, in order to spill.
fn a_refusal_leaves_room_in_the_heap_for_others() {
    HEAP.set_limit(Some(64 * MIB));
    for size in [2 * KIB, 256 * KIB] {
        let query = Budget::root().child("query", usize::MAX);
        let mut blocks = Vec::with_capacity(64 * MIB / size);
        query.enter_with(Refuse, || Block::exhaust(size, &mut blocks));
        assert!(query.used() > 52 * MIB, "{query:?}");
        query.enter(|| block(2 * MIB));
    }
}

fn a_waiter_at_the_root_tells_the_listeners() {
    HEAP.set_limit(Some(64 * MIB));
    let cache = Mutex::new(Some(block(30 * MIB)));
    let _guard = HEAP.on_pressure(move |_| *cache.lock().unwrap() = None);
    Budget::root().enter_with(Wait, || block(40 * MIB));
}

fn a_wait_that_nobody_can_help_fails_no_neighbour() {
    for parent in [Budget::root().child("tenant", 32 * MIB), Budget::root()] {
        HEAP.set_limit((parent == Budget::root()).then_some(32 * MIB));
        let [greedy, other] = ["greedy", "other"].map(|name| parent.child(name, usize::MAX));
        let mut neighbour = Task::pending(other.run(holding(8 * MIB)));
        let _own = greedy.enter(|| block(4 * MIB));
        thread::scope(|scope| {
            scope.spawn(|| greedy.enter_with(Wait, || block(30 * MIB)));
            wait_until(|| greedy.check().is_err());
            assert_eq!(greedy.check().unwrap_err().name(), "greedy");
            assert!(parent.check().is_ok() && neighbour.poll().is_pending());
            parent.set_limit(64 * MIB);
        });
    }
}

fn a_blocked_thread_shields_no_runaway() {
    let tenant = Budget::root().child("tenant", 32 * MIB);
    let [large, small] = ["large", "small"].map(|name| tenant.child(name, usize::MAX));
    let mut run = Task::pending(small.run(holding(8 * MIB)));
    let _own = large.enter(|| block(20 * MIB));
    thread::scope(|scope| {
        scope.spawn(|| large.enter_with(Wait, || block(10 * MIB)));
        wait_until(|| tenant.check().is_err());
        assert!(run.poll().is_pending());
        let _excess = small.enter(|| block(6 * MIB));
        assert_eq!(run.finish().unwrap_err().name(), "tenant");
    });
}

fn a_waiter_at_the_root_has_no_claim() {
    HEAP.set_limit(Some(32 * MIB));
    let (tenant, most) = (Budget::root().child("tenant", 24 * MIB), block(20 * MIB));
    thread::scope(|scope| {
        scope.spawn(|| tenant.enter_with(Wait, || block(20 * MIB)));
        wait_until(|| Budget::root().check().is_err());
        assert_eq!(tenant.used(), 0);
        drop(most);
    });
}

fn a_shrink_waits_for_a_full_heap() {
    let mut shrinking = block(15 * KIB);
    let (start, started) = mpsc::sync_channel(1);
    let most = block(20 * MIB);
    thread::scope(|scope| {
        let shrinker = scope.spawn(move || {
            while started.try_recv().is_err() {
                thread::yield_now();
            }
            Budget::root().enter_with(Wait, || shrinking.try_resize(11 * KIB))
        });
        HEAP.set_limit(Some(16 * MIB));
        start.try_send(()).unwrap();
        thread::sleep(Duration::from_millis(100));
        drop(most);
        assert!(shrinker.join().unwrap());
    });
}

fn a_lower_heap_limit_wakes_a_pending_run() {
    let mut run = Task::pending(Budget::root().child("run", usize::MAX).run(holding(31 * MIB)));
    // The helper's first round is then over.
    thread::sleep(Duration::from_millis(100));
    HEAP.set_limit(Some(32 * MIB));
    assert_eq!(run.finish().unwrap_err().name(), "root");
}
