//! The device heap's engine on the simulated card, which flags memory that is used out of order.

use crate::check::explore;
use crate::check::threads::{both, now};
use crate::device::engine::allocation::Allocation;
use crate::device::engine::backend::Backing;
use crate::device::engine::driver::{Access, Driver};
use crate::device::engine::gpu::Gpu;
use crate::device::engine::lane::Lane;
use crate::device::engine::ledger::Holder;
use crate::device::engine::request::LaneRequest;
use crate::device::engine::store::Store;
use crate::device::sim::SimDriver;
use crate::sys::sync::UnsafeCell;
use core::panic::Location;
use core::time::Duration;
use std::sync::Arc;

/// Large enough for a segment of its own.
const SIZE: usize = 16 << 20;

#[derive(Clone, Copy)]
struct Card {
    driver: &'static SimDriver,
    store: &'static Store,
}

impl Card {
    /// Runs `model` on a card with room for this many buffers, and checks what it leaves.
    fn with_room(buffers: usize, model: impl FnOnce(Self)) {
        Self::with_backing(Backing::Segments, buffers, model);
    }

    fn with_backing(backing: Backing, buffers: usize, model: impl FnOnce(Self)) {
        let driver = Box::into_raw(Box::new(SimDriver::new(buffers * SIZE)));
        // SAFETY: the boxes are freed last, in reverse order, when nothing refers to them.
        unsafe {
            let gpu = Box::into_raw(Box::new(Gpu::new(&*driver)));
            let patience = Duration::from_secs(1);
            let store = Box::into_raw(Box::new(Store::new(&*gpu, None, backing, patience)));
            let card = Self { driver: &*driver, store: &*store };
            model(card);
            card.store.trim();
            assert_eq!(card.driver.card().violations, Vec::<String>::new());
            assert_eq!(
                (card.store.shared.stats().bytes_in_use, card.store.shared.stats().bytes_held),
                (0, 0)
            );
            assert!(card.store.lanes.all().is_empty());
            drop((Box::from_raw(store), Box::from_raw(gpu), Box::from_raw(driver)));
        }
    }

    fn stream(self) -> Arc<Lane> {
        self.store.new_stream_lane().unwrap()
    }

    fn write(self, buffer: &Allocation, lane: &Lane) {
        let queue = lane.queue.as_ref().unwrap();
        buffer.use_on(queue, Access::Write).unwrap();
        self.driver.note_use(queue.raw, buffer.start()..buffer.start() + SIZE, Access::Write);
    }

    fn allocate(self, lane: &Arc<Lane>, size: usize) -> Allocation {
        let (store, holder) = (self.store, &Holder::Site(Location::caller()));
        let request = LaneRequest { store, lane, size, holder, may_be_captured: true };
        request.serve().expect("it is refused")
    }

    fn written(self, lane: &Arc<Lane>) -> Allocation {
        let buffer = self.allocate(lane, SIZE);
        self.write(&buffer, lane);
        buffer
    }
}

pub(super) fn drop_after_foreign_use_against_reuse() {
    explore(3, || {
        Card::with_room(2, |card| {
            let (home, other) = (card.stream(), card.stream());
            let buffer = card.written(&home);
            card.write(&buffer, &other);
            both(|| drop(buffer), || card.written(&home));
        });
    });
}

pub(super) fn trim_against_use() {
    explore(2, || {
        Card::with_room(2, |card| {
            let lane = card.stream();
            drop(card.written(&lane));
            both(|| card.store.trim(), || drop(card.written(&lane)));
        });
    });
}

/// The only memory is in another stream's buffer. No time passes, so no wake-up was lost.
pub(super) fn waiter_against_a_drop() {
    explore(3, || {
        Card::with_room(1, |card| {
            let (first, second) = (card.stream(), card.stream());
            let buffer = card.written(&first);
            both(|| drop(buffer), || card.written(&second));
            assert_eq!(now(), Duration::ZERO);
        });
    });
}

/// Whoever finds a graph's memory free to leave comes after its last launch.
pub(super) fn end_of_a_graph_against_trim() {
    explore(3, || {
        Card::with_room(1, |card| {
            let lane = card.stream();
            let capture = card.store.begin_capture(&lane, lane.queue.as_ref().unwrap()).unwrap();
            let private = card.written(&lane).lane().cloned().unwrap();
            let (graph, launches) = (capture.finish().unwrap(), UnsafeCell::new(()));
            let launch_and_drop = || {
                // SAFETY: the graph has only the heap's memory.
                unsafe { graph.launch() }.unwrap();
                launches.with_mut(|_| ());
                drop(graph);
            };
            let trim = || {
                (!private.serves_graph()).then(|| launches.with(|_| ()));
                card.store.trim();
            };
            both(launch_and_drop, trim);
        });
    });
}

/// The only room for a double buffer is in two handles that a live one keeps apart.
pub(super) fn stitching_against_trim() {
    explore(2, || {
        Card::with_backing(Backing::Mapped, 3, |card| {
            let lane = card.stream();
            let [first, _between, last] = [(); 3].map(|()| card.written(&lane));
            drop((first, last));
            let request = || {
                let double = card.allocate(&lane, 2 * SIZE);
                card.write(&double, &lane);
            };
            both(|| card.store.trim(), request);
        });
    });
}

/// Whoever fences a borrowed stream does so before its owner destroys it, or uses its last fence.
pub(super) fn closing_a_stream_against_trim() {
    explore(3, || {
        Card::with_room(1, |card| {
            let lane = card.store.add_borrowed_lane(card.driver.new_stream().unwrap().0);
            drop(card.written(&lane));
            let destroy = move || {
                let queue = lane.queue.as_ref().unwrap();
                queue.close();
                card.driver.card().destroyed.push(queue.raw.0);
            };
            both(destroy, || card.store.trim());
        });
    });
}

models![
    stitching_against_trim,
    closing_a_stream_against_trim,
    drop_after_foreign_use_against_reuse,
    trim_against_use,
    waiter_against_a_drop,
    end_of_a_graph_against_trim,
];
