//! A failure at each of the heap's OS calls in turn, once and then for good.
//!
//! Each run is a forked child with a heap that is still unused. The test itself is on the system
//! allocator, so a refusal is only ever the one under test.

#![cfg(all(
    target_os = "linux",
    target_env = "gnu",
    any(target_arch = "x86_64", target_arch = "aarch64"),
    not(target_feature = "crt-static")
))]

#[allow(dead_code)]
#[path = "../host/block.rs"]
mod block;
mod interpose;

use block::Block;
use interpose::Kind;
use std::time::Duration;

static HEAP: millpond::HostHeap = millpond::HostHeap;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const NEVER_STRUCK: i32 = 7;

/// Keeps what it is given, and counts what it is refused.
#[derive(Default)]
struct Program {
    blocks: Vec<Block>,
    refusals: u64,
}

impl Program {
    fn allocate(&mut self, size: usize, align: usize) {
        let Some(mut block) = Block::try_zeroed(size, align) else { return self.refusals += 1 };
        block.check();
        block.fill(self.blocks.len() as u8 | 1);
        self.blocks.push(block);
    }

    fn resize_last(&mut self, size: usize) {
        if let Some(block) = self.blocks.last_mut() {
            self.refusals += u64::from(!block.try_resize(size));
            block.fill(0xEE);
        }
    }

    fn free_every_other(&mut self) {
        let mut keeps = [false, true].into_iter().cycle();
        self.blocks.retain(|block| (block.check(), keeps.next().unwrap()).1);
    }

    fn run(&mut self) {
        let _guard = HEAP.on_pressure(|_| ());
        for size in [8, 200, 5000, 20 * KIB, 300 * KIB] {
            (0..12).for_each(|_| self.allocate(size, 8));
        }
        self.allocate(100, 4 * MIB);
        // So large a block has a segment of its own, which is remapped as it grows.
        self.allocate(32 * MIB, 8);
        for size in [35 * MIB, 38 * MIB, MIB] {
            self.resize_last(size);
        }
        std::thread::scope(|scope| {
            let work = || {
                (0..8).for_each(|_| self.allocate(MIB, 8));
                self.free_every_other();
            };
            interpose::exempt(|| scope.spawn(work)).join().unwrap();
        });
        HEAP.trim();
        (0..4).for_each(|_| self.allocate(900 * KIB, 8));
        self.free_every_other();
        HEAP.trim();
    }
}

fn child(kind: Kind, failing: std::ops::Range<usize>) -> i32 {
    HEAP.set_retry(Duration::ZERO);
    let mut program = Program::default();
    interpose::arm(kind, failing);
    program.run();
    let has_struck = interpose::disarm();

    let granted = |block: &Block| {
        block.check();
        HEAP.granted_size(block.layout())
    };
    assert_eq!(HEAP.stats().bytes_in_use, program.blocks.iter().map(granted).sum::<usize>());
    // With `checked`, its own table may be what has no room.
    assert!(cfg!(feature = "checked") || HEAP.stats().num_failures == program.refusals);
    assert!(kind == Kind::Map || program.refusals == 0);
    drop(program);

    let mut healthy = Program::default();
    healthy.run();
    assert_eq!(healthy.refusals, 0);
    drop(healthy);
    HEAP.trim();
    assert!(HEAP.stats().bytes_in_use == 0 && HEAP.stats().bytes_held < MIB, "{}", HEAP.report());
    if has_struck { 0 } else { NEVER_STRUCK }
}

/// Returns whether the scenario has as many calls as `failing` starts at.
fn strikes(kind: Kind, failing: std::ops::Range<usize>) -> bool {
    let mut status = 0;
    // SAFETY: the child runs only the scenario and exits, and the parent waits for its own child.
    unsafe {
        let id = libc::fork();
        if id == 0 {
            libc::alarm(100);
            std::env::set_var("MILLPOND_REFUSAL_REPORT", "off");
            std::panic::set_hook(Box::new(|panic| {
                _ = std::io::Write::write_all(
                    &mut std::io::stderr(),
                    format!("{panic}\n").as_bytes(),
                );
            }));
            libc::_exit(std::panic::catch_unwind(|| child(kind, failing.clone())).unwrap_or(1));
        }
        assert_eq!(libc::waitpid(id, &mut status, 0), id);
    }
    assert!([0, NEVER_STRUCK << 8].contains(&status), "{kind:?} {failing:?}: status {status}");
    status == 0
}

/// One test, so that no other thread has a lock of std's at a fork.
#[test]
fn each_failure_ends_in_success_or_a_clean_refusal() {
    let kinds = [Kind::Map, Kind::Unmap, Kind::Remap, Kind::Advise, Kind::Spawn];
    for kind in kinds {
        let is_struck =
            |&call: &usize| strikes(kind, call..call + 1) | strikes(kind, call..usize::MAX);
        let calls = (0..).take_while(is_struck).count();
        println!("{kind:?}: {calls} calls");
        assert!(calls >= 2, "the scenario hardly reaches {kind:?}");
    }
}
