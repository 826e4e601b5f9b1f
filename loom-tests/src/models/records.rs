//! `IdStack`, `Arena` and `Lazy`.

use crate::check::explore;
use crate::check::memory::Memory;
use crate::check::threads::both;
use crate::layer::Limited;
use crate::records::{Arena, Id, IdStack, Lazy, Linked};
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicU32, UnsafeCell};
use crate::sys::{Table, Zeroable};

#[derive(Default)]
struct Record {
    link: AtomicU32,
    payload: UnsafeCell<()>,
}

// SAFETY: nothing is asked.
unsafe impl Zeroable for Record {}

impl Linked for Record {
    fn link(&self) -> &AtomicU32 {
        &self.link
    }
}

/// A stack whose records are written by whoever has them.
struct Pile {
    arena: Arena<Record>,
    stack: IdStack,
}

impl Pile {
    /// Its ids start at 4.
    fn of(records: usize) -> Self {
        let pile = Self { arena: Arena::new(4), stack: IdStack::new() };
        (0..records).for_each(|_| _ = pile.arena.add(&Memory::new()).unwrap());
        pile
    }

    fn write(&self, id: Id) -> Id {
        self.arena.get(id).unwrap().payload.with_mut(|_| id)
    }

    fn push(&self, id: Id) {
        self.stack.push(self.write(id), self.arena.get(id).unwrap());
    }

    fn pop(&self) -> Option<Id> {
        self.stack.pop(&self.arena).map(|(id, _)| self.write(id))
    }

    fn drain(&self) -> Vec<Id> {
        self.stack.drain(&self.arena).take(8).map(|(id, _)| self.write(id)).collect()
    }

    fn assert_rest_makes(&self, taken: impl IntoIterator<Item = Id>, all: &[Id]) {
        let mut ids: Vec<_> = taken.into_iter().chain(self.drain()).collect();
        ids.sort_unstable();
        assert_eq!(ids, all);
    }
}

pub(super) fn stack_hands_over() {
    explore(3, || {
        let pile = Pile::of(2);
        let push_and_pop = |id| {
            pile.push(id);
            pile.pop().expect("each pop follows a push")
        };
        let (first, second) = both(|| push_and_pop(4), || push_and_pop(5));
        pile.assert_rest_makes([first, second], &[4, 5]);
    });
}

/// While one pop stalls, its top record leaves and comes back over another.
pub(super) fn stack_has_no_aba() {
    explore(3, || {
        let pile = Pile::of(3);
        (4..7).for_each(|id| pile.push(id));
        let shuffle = || {
            let (top, below) = (pile.pop().unwrap(), pile.pop());
            pile.push(top);
            below
        };
        let (kept, popped) = both(shuffle, || pile.pop());
        pile.assert_rest_makes(kept.into_iter().chain(popped), &[4, 5, 6]);
    });
}

pub(super) fn drain_against_push_and_pop() {
    explore(3, || {
        let pile = Pile::of(3);
        pile.push(4);
        let churn = || {
            pile.push(5);
            pile.push(6);
            pile.pop()
        };
        let (popped, drained) = both(churn, || pile.drain());
        pile.assert_rest_makes(drained.into_iter().chain(popped), &[4, 5, 6]);
    });
}

/// Three records need two chunks. The loser of a race for one drops its own.
pub(super) fn arena_grows() {
    explore(3, || {
        let source = Limited::new(Memory::new(), None).counting_records();
        let arena = Arena::<Record>::new(2);
        let add = || {
            let (id, record) = arena.add(&source).unwrap();
            record.payload.with_mut(|_| id)
        };
        let (first, second) = both(|| [add(), add()], add);
        let mut ids = [first[0], first[1], second];
        ids.sort_unstable();
        assert_eq!(ids, [2, 3, 4]);
        assert_eq!(source.held(), arena.bytes());
    });
}

pub(super) fn lazy_is_set_once() {
    explore(3, || {
        let source = Limited::new(Memory::new(), None).counting_records();
        let lazy = Lazy::<AtomicU32, 2>::new();
        let add = || lazy.get_or_add(&source).unwrap()[0].fetch_add(1, Relaxed);
        both(add, add);
        assert_eq!(lazy.get().unwrap()[0].load(Relaxed), 2);
        assert_eq!(source.held(), Table::<AtomicU32>::bytes_for(2));
    });
}

models![
    stack_hands_over,
    stack_has_no_aba,
    drain_against_push_and_pop,
    arena_grows,
    lazy_is_set_once,
];
