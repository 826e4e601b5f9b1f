//! Stacks through C libraries.

use crate::work::{MIB, SNAPSHOT};
use millpond::profile;
use std::hint::black_box;
use std::process::Command;

const SOURCE: &str = "
    __attribute__((noinline)) static void with_room(void (*back)(void)) {
        volatile char room[ROOM];
        room[0] = 0;
        back();
        room[0];
    }
    void enter(void (*back)(void)) { with_room(back); __asm__ volatile(\"\"); }";

extern "C" fn leak() {
    std::mem::forget(black_box(Vec::<u8>::with_capacity(17 * MIB)));
}

/// The libraries differ only in a frame's size, and the loader puts each where the last one was.
#[test]
#[ignore = "it needs a C compiler for this machine"]
fn c_functions_are_named_and_a_reloaded_library_gets_its_own_frames() {
    let (folder, _) = (tempfile::tempdir().unwrap(), &*SNAPSHOT);
    let source = folder.path().join("room.c");
    std::fs::write(&source, SOURCE).unwrap();
    for room in [1000, 3000, 500] {
        let path = folder.path().join(format!("room{room}.so"));
        let flags = ["-O2", "-g", "-shared", "-fPIC", &format!("-DROOM={room}"), "-o"];
        assert!(Command::new("cc").args(flags).args([&path, &source]).status().unwrap().success());
        let before = profile::snapshot().unwrap();
        // SAFETY: the library has no constructor, and `enter` has this type.
        let library = unsafe {
            let library = libloading::Library::new(&path).unwrap();
            library.get::<extern "C" fn(extern "C" fn())>("enter").unwrap()(leak);
            library
        };
        let mut folded = Vec::new();
        profile::snapshot().unwrap().since(&before).write_folded(&mut folded).unwrap();
        let folded = String::from_utf8(folded).unwrap();
        let stack = folded.lines().find(|line| line.ends_with(&format!(" {}", 17 * MIB)));
        assert!(stack.unwrap().contains(";enter;with_room;"), "{folded}");
        drop(library);
    }
}
