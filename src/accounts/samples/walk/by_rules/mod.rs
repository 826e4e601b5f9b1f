//! A walk by remembered unwind rules, for x86-64 Linux.
//!
//! The system's unwinder interprets the unwind tables anew for each frame, which at one sample in
//! 512 KiB is a tenth of an allocation-heavy program. This walk keeps what they say about each
//! return address. It trusts the tables as the unwinder does, and so finds the same frames.
//!
//! # Progress
//!
//! It waits only where the unwinder's search for a function's entry does.

mod rule;

use crate::sys::sync::AtomicU64;
use crate::sys::sync::Ordering::Relaxed;
use core::arch::asm;
use core::ops::Range;
use core::{ptr, slice};
use rule::{Description, Rule, WORD};

const PROBES: usize = 4;
/// The highest bit of a key, set for code outside the program.
const IN_LIBRARY: u64 = 1 << (63 - Rule::BITS);

/// A key above its packed rule.
// ORDERING: Relaxed throughout. Each entry is one word that stands alone.
static RULES: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];

fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash ^ value).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    product ^ product >> 32
}

/// The rule under `key`, which is not zero, or else the one that `read` finds.
#[inline(always)]
fn remembered(key: u64, read: impl FnOnce() -> Option<Rule>) -> Option<Rule> {
    let hash = mix(0, key) as usize;
    let entries = &RULES[hash % (RULES.len() / PROBES) * PROBES..][..PROBES];
    let mut known = entries.iter().map(|entry| entry.load(Relaxed));
    if let Some(bits) = known.find(|bits| bits >> Rule::BITS == key) {
        return Some(Rule::unpack(bits));
    }
    let rule = read()?;
    if let Some(bits) = rule.pack() {
        let empty = entries.iter().find(|entry| entry.load(Relaxed) == 0);
        empty.unwrap_or(&entries[(hash >> 32) % PROBES]).store(key << Rule::BITS | bits, Relaxed);
    }
    Some(rule)
}

/// The program's own code, which is never unloaded. Empty if the headers do not say where it is.
fn program_code() -> Range<usize> {
    // SAFETY: the kernel names the program's headers, which stay mapped, and their number.
    let headers = unsafe {
        let start = ptr::with_exposed_provenance(libc::getauxval(libc::AT_PHDR) as usize);
        slice::from_raw_parts::<libc::Elf64_Phdr>(start, libc::getauxval(libc::AT_PHNUM) as usize)
    };
    let own = headers.iter().find(|it| it.p_type == libc::PT_PHDR);
    let code = headers.iter().find(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_X != 0);
    own.zip(code).map_or(0..0, |(own, code)| {
        let start =
            headers.as_ptr().addr().wrapping_add(code.p_vaddr.wrapping_sub(own.p_vaddr) as _);
        start..start + code.p_memsz.min(IN_LIBRARY - 1) as usize
    })
}

/// Code that has no tables counts as the outermost frame.
///
/// # Safety
///
/// `call` is in a function that this thread is running.
#[inline(always)]
unsafe fn rule_at(call: usize, program: &Range<usize>) -> Option<Rule> {
    // SAFETY: code stays loaded while it runs.
    let description = || unsafe { Description::of(call) };
    if program.contains(&call) {
        let read = || description().map_or(Some(Rule::OUTERMOST), |it| it.rule_at(call));
        return remembered((call - program.start + 1) as u64, read);
    }
    let Some(description) = description() else { return Some(Rule::OUTERMOST) };
    // Another library may be loaded at the same place later, so the key covers what the table says.
    let hash = description.bytes().iter().fold(mix(0, call as u64), |sum, &it| mix(sum, it.into()));
    remembered(IN_LIBRARY | (hash % IN_LIBRARY), || description.rule_at(call))
}

/// Fills `frames` with the return addresses from the caller on, and returns how many there are.
/// `None` if a frame needs the system's unwinder.
#[inline(never)]
pub(super) fn walk(frames: &mut [usize]) -> Option<usize> {
    let (mut address, mut pointer, mut base): (usize, usize, usize);
    // SAFETY: it only copies three registers.
    unsafe {
        asm!(
            "lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp",
            out("rax") address, out("rcx") pointer, out("rdx") base,
            options(nomem, preserves_flags),
        );
    }
    let program = program_code();
    for (depth, frame) in frames.iter_mut().enumerate() {
        // SAFETY: the byte before a return address is in the call, whose function has yet to end.
        let rule = unsafe { rule_at(address - 1, &program) }?;
        if rule.words == 0 {
            return Some(depth);
        }
        let end = if rule.is_from_base { base } else { pointer }.checked_add(rule.words * WORD)?;
        let lowest = end.checked_sub((rule.saved_base + 1) * WORD).filter(|&it| it >= pointer)?;
        // SAFETY: the tables say that both words are in a live frame of this thread.
        unsafe {
            address = read(end - WORD);
            base = if rule.saved_base == 0 { base } else { read(lowest) };
        }
        if address == 0 {
            return Some(depth);
        }
        (*frame, pointer) = (address, end);
    }
    Some(frames.len())
}

/// # Safety
///
/// The word is mapped. Assembly may read it whoever owns it.
#[inline(always)]
unsafe fn read(place: usize) -> usize {
    let word;
    // SAFETY: as the caller promises.
    unsafe { asm!("mov {}, [{}]", out(reg) word, in(reg) place, options(readonly, nostack)) };
    word
}

#[cfg(test)]
mod tests {
    use super::super::unwind;
    use super::*;
    use core::hint::black_box;

    /// Returns the depth.
    #[inline(never)]
    fn compare_with_the_unwinder() -> usize {
        let (mut walked, mut unwound) = ([0; 200], [0; 200]);
        let (depth, full) = (walk(&mut walked).unwrap(), unwind(&mut unwound));
        // musl has no tables, and LLVM's unwinder leaves out the frame at which it stops for that.
        let shared = depth
            - usize::from(cfg!(target_env = "musl") && walked[depth - 1] != unwound[full - 1]);
        // The first is the place of the call in this function, which differs.
        assert_eq!(walked[1..shared], unwound[full - shared + 1..full]);
        depth
    }

    #[inline(never)]
    fn nested(levels: usize) -> usize {
        #[repr(align(256))]
        struct Realigned(u8);
        #[inline(never)]
        fn realigned() -> usize {
            black_box(black_box(&Realigned(black_box(0))).0);
            black_box(compare_with_the_unwinder())
        }
        black_box(if levels == 0 { realigned() } else { nested(black_box(levels - 1)) })
    }

    #[test]
    fn the_frames_are_the_unwinders_also_through_one_whose_size_varies() {
        let depths = std::thread::spawn(|| (0..20).map(nested).collect::<Vec<_>>()).join().unwrap();
        assert!(depths.iter().copied().eq(depths[0]..depths[0] + 20), "{depths:?}");
    }

    #[test]
    fn the_frames_are_the_unwinders_through_the_c_library() {
        extern "C" fn compare(_: *const libc::c_void, _: *const libc::c_void) -> libc::c_int {
            compare_with_the_unwinder() as libc::c_int
        }
        // glibc sorts a short array in a buffer of its size on the stack.
        for count in [2, 9, 40] {
            // SAFETY: the array has that many bytes, and `compare` reads none.
            unsafe { libc::qsort([0_u8; 40].as_mut_ptr().cast(), count, 1, Some(compare)) };
        }
    }

    #[test]
    fn a_rule_is_kept_whole_or_not_at_all() {
        let rule = Rule { is_from_base: true, words: (1 << 20) - 1, saved_base: 7 };
        assert_eq!(rule.pack().map(Rule::unpack), Some(rule));
        assert_eq!(Rule { words: 1 << 20, ..rule }.pack(), None);
        assert_eq!(Rule { saved_base: 8, ..rule }.pack(), None);
    }
}
