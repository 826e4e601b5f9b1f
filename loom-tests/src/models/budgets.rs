//! Budgets: charges, admission and waiting.
//!
//! A model that ends at time zero needed no periodic look, so it lost no wake-up.

use crate::budgets::EmptyHeap;
use crate::budgets::tree::{Asker, Bell, Name, ROOT, Stage, Tree, Until, Verdict, Visit};
use crate::check::explore;
use crate::check::threads::{both, now};
use crate::records::Id;
use crate::sys::HELPER_LINGERS;
use crate::sys::sync::{Futex, UnsafeCell};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;
use std::sync::Arc;
use std::task::{Wake, Waker};

/// The size of every block, and the unit of every limit.
const BLOCK: usize = 1 << 20;
const CHARGE: i64 = BLOCK as i64;

struct Budgets {
    tree: Tree,
    heap: EmptyHeap,
}

impl Budgets {
    /// The root has room to admit two blocks.
    fn new() -> Self {
        Self { tree: Tree::new(), heap: EmptyHeap::with_capacity(2 * BLOCK) }
    }

    fn open(&self, parent: Id, blocks: usize) -> Id {
        self.tree.open(parent, &Name::default(), blocks * BLOCK, &self.heap)
    }

    fn apply(&self, blocks: usize) -> (Id, Stage) {
        let (id, stage, _) = self.tree.apply(ROOT, &Name::default(), blocks * BLOCK, &self.heap);
        (id, stage)
    }

    fn close(&self, id: Id) {
        self.tree.drop_handle(id, &self.heap);
    }

    fn judge(&self, id: Id) -> Verdict {
        self.tree.judge(id, Asker::Run, &self.heap)
    }

    /// Whether every record has been given back.
    fn is_empty(&self) -> bool {
        self.tree.stop_watching_if_empty(&self.heap);
        !self.heap.is_watched()
    }
}

/// A future's side of a bell. Its flag is outside loom, so it orders nothing.
#[derive(Default)]
struct Task {
    bell: Bell,
    flag: Arc<Flag>,
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl Task {
    fn sleep_until(&mut self, budgets: &Budgets, until: Until) {
        budgets.tree.set_bell(&mut self.bell, &Waker::from(self.flag.clone()), until);
    }

    /// What a poll of `Admit` does.
    fn follow(&mut self, budgets: &Budgets, id: Id) -> Stage {
        self.sleep_until(budgets, Until::Turn(Duration::MAX));
        budgets.tree.follow(id, &self.bell, &budgets.heap).0
    }

    fn is_woken(&self) -> bool {
        self.flag.0.load(Relaxed)
    }
}

/// Runs `other` against the last step of a budget's life. If the record is then used again, all
/// that came before `other` has to come before that.
fn against_reuse(budgets: &Budgets, id: Id, parent: Id, other: impl FnOnce(), last: impl FnOnce()) {
    let payload = UnsafeCell::new(());
    let reuse = || {
        last();
        let next = budgets.open(parent, 1);
        if next == id {
            payload.with_mut(|_| ());
        }
        next
    };
    let (_, next) = both(|| (payload.with_mut(|_| ()), other()), reuse);
    assert_eq!(budgets.tree.used(next), 0);
    budgets.close(next);
}

/// A block is freed elsewhere while its budget takes another and then closes.
fn charge_against_free() {
    explore(3, || {
        let budgets = Budgets::new();
        let (tree, parent) = (&budgets.tree, budgets.open(ROOT, 8));
        let child = budgets.open(parent, 8);
        tree.shift(child, CHARGE);
        both(|| tree.shift(child, -CHARGE), || (tree.shift(child, CHARGE), budgets.close(child)));
        assert_eq!(tree.used(parent), BLOCK);
        let free = || _ = tree.shift(child, -CHARGE);
        both(free, || budgets.close(parent));
        assert!(budgets.is_empty());
    });
}

/// The last block and the last handle go at the same time.
fn the_last_free_races_the_close() {
    explore(3, || {
        let budgets = Budgets::new();
        let (tree, parent) = (&budgets.tree, budgets.open(ROOT, 8));
        let child = budgets.open(parent, 8);
        tree.shift(child, CHARGE);
        let free = || _ = tree.shift(child, -CHARGE);
        against_reuse(&budgets, child, parent, free, || budgets.close(child));
        assert_eq!(tree.used(parent), 0);
        budgets.close(parent);
        assert!(budgets.is_empty());
    });
}

fn the_last_handle_closes() {
    explore(3, || {
        let budgets = Budgets::new();
        let id = budgets.open(ROOT, 1);
        budgets.tree.add_handle(id);
        against_reuse(&budgets, id, ROOT, || budgets.close(id), || budgets.close(id));
        assert!(budgets.is_empty());
    });
}

/// The credit reaches the balance while the charge is still in a till.
fn a_free_overtakes_a_till() {
    explore(3, || {
        let budgets = Budgets::new();
        let (tree, id) = (&budgets.tree, budgets.open(ROOT, 8));
        let mut visit = Visit::to(id);
        [CHARGE, -CHARGE].repeat(4).into_iter().for_each(|bytes| tree.post(&mut visit, bytes));
        tree.post(&mut visit, 4096);
        assert_eq!((tree.room(id, &budgets.heap).unwrap().used, tree.used(id)), (0, 4096));
        both(|| tree.shift(id, -4096), || (tree.end_visit(visit), budgets.close(id)));
        assert!(budgets.is_empty());
    });
}

/// An opening races the first one, and then the end of the watch.
fn an_open_budget_is_watched() {
    fn open_and_look(budgets: &Budgets) -> Id {
        let id = budgets.open(ROOT, 1);
        assert!(budgets.heap.is_watched());
        id
    }
    explore(2, || {
        let budgets = Budgets::new();
        both(|| open_and_look(&budgets), || open_and_look(&budgets));
    });
    explore(3, || {
        let budgets = Budgets::new();
        budgets.close(budgets.open(ROOT, 1));
        both(|| open_and_look(&budgets), || budgets.is_empty());
        assert!(budgets.heap.is_watched());
    });
}

fn admit_against_release() {
    explore(3, || {
        let (budgets, mut task) = (Budgets::new(), Task::default());
        let (first, _) = budgets.apply(2);
        let admit = || match budgets.apply(1) {
            (id, Stage::Queued) => (id, task.follow(&budgets, id)),
            decided => decided,
        };
        let ((id, stage), ()) = both(admit, || budgets.close(first));
        assert!(stage == Stage::Admitted || task.is_woken());
        assert_eq!(task.follow(&budgets, id), Stage::Admitted);
        assert_eq!([1, 1].map(|it| budgets.apply(it).1), [Stage::Admitted, Stage::Queued]);
    });
}

/// The head gives up in the instant in which its turn comes. The room has to go to the next.
fn admit_against_cancel() {
    explore(3, || {
        let (budgets, mut tasks) = (Budgets::new(), <[Task; 2]>::default());
        let [first, head, next] = [2, 2, 2].map(|blocks| budgets.apply(blocks).0);
        let [leaving, staying] = &mut tasks;
        assert_eq!(leaving.follow(&budgets, head), Stage::Queued);
        assert_eq!(staying.follow(&budgets, next), Stage::Queued);
        let cancel = || (budgets.close(head), budgets.tree.drop_bell(&mut leaving.bell));
        both(cancel, || budgets.close(first));
        assert!(staying.is_woken() && staying.follow(&budgets, next) == Stage::Admitted);
        budgets.close(next);
        assert!(budgets.is_empty() && budgets.apply(2).1 == Stage::Admitted);
    });
}

/// The room is the parent's, so a claim that loses has to take back what it put on its own budget.
fn claims_never_pass_the_limit() {
    explore(3, || {
        let budgets = Budgets::new();
        let (tree, parent) = (&budgets.tree, budgets.open(ROOT, 1));
        let [left, right] = [(); 2].map(|()| budgets.open(parent, 8));
        let claims = both(|| tree.try_claim(left, BLOCK), || tree.try_claim(right, BLOCK));
        assert!([(Ok(CHARGE), Err(parent)), (Err(parent), Ok(CHARGE))].contains(&claims));
        assert_eq!([tree.used(left) + tree.used(right), tree.used(parent)], [BLOCK; 2]);
    });
}

/// The first credit is not enough.
fn waiter_against_credit() {
    explore(3, || {
        let budgets = Budgets::new();
        let (tree, id) = (&budgets.tree, budgets.open(ROOT, 2));
        tree.shift(id, 2 * CHARGE);
        both(|| tree.claim(id, 2 * BLOCK), || [(); 2].map(|()| tree.shift(id, -CHARGE)));
        assert_eq!((now(), tree.used(id)), (Duration::ZERO, 2 * BLOCK));
    });
}

fn waiter_against_limit() {
    explore(3, || {
        let budgets = Budgets::new();
        let (tree, id) = (&budgets.tree, budgets.open(ROOT, 0));
        both(|| tree.claim(id, BLOCK), || tree.set_limit(id, BLOCK, &budgets.heap));
        assert_eq!((now(), tree.used(id)), (Duration::ZERO, BLOCK));
    });
}

/// A run goes to sleep while another thread takes its budget over the limit.
fn overrun_against_pending_run() {
    explore(2, || {
        let (budgets, mut task) = (Budgets::new(), Task::default());
        let (tree, id) = (&budgets.tree, budgets.open(ROOT, 0));
        tree.begin_run(id);
        let helper = || (assert!(tree.wait_for_alert()), tree.round(&budgets.heap));
        let poll = || (task.sleep_until(&budgets, Until::Overrun(id)), budgets.judge(id)).1;
        let (_, (_, verdict)) = both(helper, || both(|| tree.shift(id, CHARGE), poll));
        assert!(verdict == Verdict::Over(id) || task.is_woken());
        assert_eq!(now(), Duration::ZERO);
    });
}

/// The smaller run asks at any point of the larger one's failure.
fn only_the_largest_fails() {
    explore(2, || {
        let budgets = Budgets::new();
        let (tree, parent) = (&budgets.tree, budgets.open(ROOT, 4));
        let [small, large] = [2, 3].map(|blocks| {
            let id = budgets.open(parent, 8);
            tree.begin_run(id);
            tree.shift(id, blocks * CHARGE);
            id
        });
        let fail = || {
            assert_eq!(budgets.judge(large), Verdict::Over(parent));
            tree.shift(large, -3 * CHARGE);
            tree.end_run(large, true);
        };
        let (verdict, ()) = both(|| budgets.judge(small), fail);
        assert_ne!(verdict, Verdict::Over(parent));
    });
}

/// Either the old helper stays for the new bell, or the future starts another.
fn a_bell_races_the_helpers_end() {
    explore(3, || {
        let (budgets, mut task) = (Budgets::new(), Task::default());
        let tree = &budgets.tree;
        assert!(tree.appoint_helper());
        let sleep = |time| Futex::new(0).wait(0, Some(time));
        let poll = || {
            sleep(HELPER_LINGERS);
            task.sleep_until(&budgets, Until::Turn(Duration::MAX));
            let starts_another = tree.appoint_helper();
            sleep(HELPER_LINGERS / 2);
            tree.alert();
            starts_another
        };
        let (has_stayed, starts_another) = both(|| tree.wait_for_alert(), poll);
        assert_ne!(has_stayed, starts_another);
    });
}

models![
    charge_against_free,
    the_last_free_races_the_close,
    the_last_handle_closes,
    a_free_overtakes_a_till,
    an_open_budget_is_watched,
    admit_against_release,
    admit_against_cancel,
    claims_never_pass_the_limit,
    waiter_against_credit,
    waiter_against_limit,
    overrun_against_pending_run,
    only_the_largest_fails,
    a_bell_races_the_helpers_end,
];
