//! One suite over each layer and the whole stack: seeded random calls against a shadow map.

use crate::backend::{Backend, Exclusive, Numbers};
use crate::{KIB, MIB};
use millpond::layer::{Buffered, Limited, Locked, Pool, Retry, Tracking};
use millpond::source::{AllocError, Block, Request, Source};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
enum Call {
    Allocate(Request),
    Release(usize),
    Resize(usize, usize),
    Trim,
}

fn calls() -> impl Strategy<Value = Vec<Call>> {
    let size = || (0..20_u32).prop_flat_map(|bits| 0..=1_usize << bits);
    let align = prop_oneof![4 => Just(0_u32), 1 => 0..19_u32];
    let request = (size(), align, any::<bool>(), prop::bool::weighted(0.1)).prop_map(
        |(size, bits, dense, growing)| {
            Request::new(size).with_align(1 << bits).with_dense(dense).with_growing(growing)
        },
    );
    let call = prop_oneof![
        8 => request.prop_map(Call::Allocate),
        6 => any::<usize>().prop_map(Call::Release),
        4 => (any::<usize>(), size()).prop_map(|(which, size)| Call::Resize(which, size)),
        1 => Just(Call::Trim),
    ];
    prop::collection::vec(call, 1..120)
}

fn runner(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(0x6d69_6c6c);
    TestRunner::new(Config { cases, rng_seed, failure_persistence: None, ..Config::default() })
}

struct Subject<'a> {
    source: &'a (dyn Source<Space = Numbers> + Sync),
    backend: &'a Backend,
    /// From the start of each live block to its end.
    shadow: Mutex<BTreeMap<usize, usize>>,
}

impl Subject<'_> {
    fn admit(&self, block: Block<Numbers>, request: Request) {
        let (start, end) = (block.addr.get(), block.addr.get() + block.size);
        assert_eq!(Some(block.size), self.source.granted_size(request.size()));
        assert_eq!(Some(block.size), self.source.granted_size(block.size));
        assert!(start.is_multiple_of(request.align().max(self.source.quantum())), "{block:?}");
        let mut shadow = self.shadow.lock().unwrap();
        assert!(shadow.range(..end).next_back().is_none_or(|(_, &below)| below <= start));
        shadow.insert(start, end);
        self.backend.write(block);
    }

    fn retire(&self, block: Block<Numbers>) {
        self.backend.assert_usable(block);
        self.shadow.lock().unwrap().remove(&block.addr.get()).unwrap();
    }

    fn release(&self, block: Block<Numbers>) {
        self.retire(block);
        // SAFETY: the shadow map had it as live.
        unsafe { self.source.release(block) };
    }

    /// Returns how many requests were refused.
    fn run(&self, calls: &[Call]) -> usize {
        let (mut live, mut refused) = (Vec::new(), 0);
        for &call in calls {
            match (call, live.len()) {
                (Call::Allocate(request), _) => match self.source.allocate(request) {
                    Ok(block) => {
                        self.admit(block, request);
                        live.push((block, request));
                    }
                    Err(_) => refused += 1,
                },
                (Call::Release(which), len @ 1..) => self.release(live.swap_remove(which % len).0),
                (Call::Resize(which, size), len @ 1..) => {
                    let (block, request) = &mut live[which % len];
                    self.retire(*block);
                    // SAFETY: the block is live, and the alignment is the one it was granted with.
                    match unsafe { self.source.resize(*block, request.with_size(size)) } {
                        Ok(resized) => (*block, *request) = (resized, request.with_size(size)),
                        Err(error) => refused += usize::from(error != AllocError::Unsupported),
                    }
                    self.admit(Block::new(block.addr, block.size), *request);
                }
                (Call::Trim, _) => _ = self.source.trim(),
                _ => {}
            }
        }
        live.into_iter().for_each(|(block, _)| self.release(block));
        refused
    }

    fn assert_all_goes_back(&self) {
        self.backend.state().failing = 0..0;
        let held = self.backend.held();
        assert_eq!(self.source.trim(), held);
        assert!(self.backend.is_empty());
        assert_eq!((self.source.usage().held, self.source.usage().cached), (0, 0));
    }
}

type With = fn(&mut dyn FnMut(Subject<'_>));

fn serves_random_calls(with: With) {
    let check = |calls: Vec<Call>| {
        with(&mut |subject| {
            assert_eq!(subject.run(&calls), 0);
            subject.assert_all_goes_back();
        });
        Ok(())
    };
    runner(60).run(&calls(), check).unwrap();
}

fn survives_a_failing_backend(with: With) {
    let check = |(calls, first, count, capacity): (Vec<Call>, usize, usize, usize)| {
        with(&mut |subject| {
            subject.backend.state().failing = first..first + count;
            subject.backend.state().capacity = capacity;
            subject.run(&calls);
            subject.assert_all_goes_back();
        });
        Ok(())
    };
    runner(120).run(&(calls(), 0..40_usize, 1..12_usize, 64 * KIB..8 * MIB), check).unwrap();
}

fn is_shared_by_threads(with: With) {
    let check = |scripts: [Vec<Call>; 3]| {
        with(&mut |subject| {
            std::thread::scope(|scope| {
                for calls in &scripts {
                    scope.spawn(|| assert_eq!(subject.run(&calls.repeat(2)), 0));
                }
            });
            subject.assert_all_goes_back();
        });
        Ok(())
    };
    runner(10).run(&[calls(), calls(), calls()], check).unwrap();
}

fn refuses_impossible_sizes(with: With) {
    with(&mut |subject| {
        let sizes = [usize::MAX, usize::MAX - 4095, isize::MAX as usize, 1 << 30];
        let allocate = |size| Call::Allocate(Request::new(size));
        assert_eq!(subject.run(&sizes.map(allocate)), 4);
        sizes.iter().for_each(|&size| _ = subject.run(&[allocate(1), Call::Resize(0, size)]));
        subject.assert_all_goes_back();
    });
}

macro_rules! contract {
    ($($name:ident: $backend:ident, $source:expr;)*) => {$(
        mod $name {
            use super::*;

            const WITH: With = |test| {
                let backend = &Backend::$backend();
                test(Subject { source: &$source(backend), backend, shadow: Mutex::default() });
            };

            #[test]
            fn serves_random_calls() {
                super::serves_random_calls(WITH);
            }

            #[test]
            fn survives_a_failing_backend() {
                super::survives_a_failing_backend(WITH);
            }

            #[test]
            fn is_shared_by_threads() {
                super::is_shared_by_threads(WITH);
            }

            #[test]
            fn refuses_impossible_sizes() {
                super::refuses_impossible_sizes(WITH);
            }
        }
    )*};
}

fn tracking<S>(inner: S) -> Tracking<S> {
    let layer = Tracking::new(inner);
    layer.tracker().start();
    layer
}

fn whole_stack(backend: &Backend) -> impl Source<Space = Numbers> + Sync {
    let buffered = Buffered::new(Limited::new(backend, Some(200 * MIB)), 256);
    tracking(Retry::new(Pool::new(buffered, "test", MIB), Duration::ZERO))
}

contract! {
    locked: plain, |backend| Locked::new(Exclusive(backend));
    limited: plain, |backend| Limited::new(backend, Some(200 * MIB));
    pool: plain, |backend| Pool::new(backend, "test", MIB);
    pool_of_nothing: plain, |backend| Pool::new(backend, "test", 0);
    buffered: plain, |backend| Buffered::new(backend, 256);
    buffered_pages: paged, |backend| Buffered::new(backend, 256);
    retry: plain, |backend| Retry::new(backend, Duration::ZERO);
    tracked: plain, tracking;
    stack: plain, whole_stack;
    stack_on_pages: paged, whole_stack;
}
