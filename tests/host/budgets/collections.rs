//! The feature `allocator-api2`.

use crate::harness::{Case, case};
use crate::{HEAP, MIB};
use allocator_api2::alloc::{Allocator, Layout};
use allocator_api2::vec::Vec as VecIn;
use millpond::budget::{Budget, WhenOver};
use std::hash::RandomState;
use std::thread;

pub fn cases() -> Vec<Case> {
    vec![
        case(a_collection_is_charged_wherever_it_grows),
        case(a_block_keeps_its_bytes_in_any_layout),
    ]
}

fn a_collection_is_charged_wherever_it_grows() {
    let [own, other] = ["own", "other"].map(|name| Budget::root().child(name, 8 * MIB));
    let mut map = hashbrown::HashMap::with_hasher_in(RandomState::new(), own.clone());
    other.enter(|| map.extend((0..50_000_u64).map(|key| (key, key))));
    assert_eq!((own.used() / MIB, other.used()), (1, 0));
    drop(map);

    let mut bytes = VecIn::<u8, _>::new_in(own.clone());
    thread::scope(|scope| _ = scope.spawn(|| bytes.reserve_exact(4 * MIB)));
    assert!(Budget::root().enter_with(WhenOver::Refuse, || bytes.try_reserve(9 * MIB)).is_err());
    assert_eq!(own.used(), 4 * MIB);
    bytes.reserve_exact(9 * MIB);
    assert!(own.check().is_err());
    bytes.shrink_to_fit();
    assert_eq!(own.used(), 0);
}

fn a_block_keeps_its_bytes_in_any_layout() {
    let layouts = [(0, 64), (100, 1), (5000, 1), (6000, 4096), (50, 8), (0, 1)];
    let layouts = layouts.map(|(size, align)| Layout::from_size_align(size, align).unwrap());
    let mut block = HEAP.allocate_zeroed(layouts[0]).unwrap();
    for (&old, &new) in layouts.iter().zip(&layouts[1..]) {
        // SAFETY: the block is live with the old layout, and only its own bytes are touched.
        let bytes = unsafe {
            block.as_mut().fill(7);
            block = match new.size() > old.size() {
                true => HEAP.grow_zeroed(block.cast(), old, new).unwrap(),
                false => HEAP.shrink(block.cast(), old, new).unwrap(),
            };
            block.as_ref()
        };
        assert!(bytes.len() == new.size() && bytes.as_ptr().addr().is_multiple_of(new.align()));
        assert!(
            (0..new.size()).all(|index| bytes[index] == if index < old.size() { 7 } else { 0 })
        );
    }
}
