//! What the unwind tables say about one return address.

use core::ffi::c_void;
use core::slice;
use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameOffset, LittleEndian, Register, RegisterRule,
    UnwindContext, UnwindContextStorage, UnwindSection, UnwindTableRow, X86_64,
};

pub(super) const WORD: usize = 8;

unsafe extern "C" {
    /// GCC's and LLVM's unwinders both have it. It writes three addresses to `bases`.
    fn _Unwind_Find_FDE(address: usize, bases: &mut [usize; 3]) -> *const c_void;
}

/// How to get from a frame to its caller's. The return address is the frame's last word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Rule {
    /// Whether the frame's end is found from `rbp`, as where its size varies, or else from `rsp`.
    pub(super) is_from_base: bool,
    /// From that register to the frame's end. Zero for the outermost frame.
    pub(super) words: usize,
    /// How many words below the return address the caller's `rbp` is. Zero if it was not changed.
    pub(super) saved_base: usize,
}

impl Rule {
    pub(super) const BITS: u32 = 24;
    pub(super) const OUTERMOST: Self = Self { is_from_base: false, words: 0, saved_base: 0 };

    /// `None` if it does not fit in [`Self::BITS`].
    pub(super) fn pack(self) -> Option<u64> {
        let bits = self.words << 4 | self.saved_base << 1 | usize::from(self.is_from_base);
        (self.saved_base < 8 && bits >> Self::BITS == 0).then_some(bits as u64)
    }

    /// Ignores the bits above [`Self::BITS`].
    pub(super) fn unpack(bits: u64) -> Self {
        let bits = bits as usize % (1 << Self::BITS);
        Self { is_from_base: bits & 1 != 0, words: bits >> 4, saved_base: bits >> 1 & 7 }
    }
}

/// Room on the stack for every general register, and for the states that compilers nest.
struct OnStack;

impl UnwindContextStorage<usize> for OnStack {
    type Rules = [(Register, RegisterRule<usize>); 18];
    type Stack = [UnwindTableRow<usize, Self>; 3];
}

/// A function's entry in the unwind tables.
pub(super) struct Description<'a> {
    /// From the common entry that it refers to, to its own end.
    table: &'a [u8],
    /// Where in that it starts.
    start: usize,
}

impl Description<'_> {
    /// # Safety
    ///
    /// The code at `address` stays loaded while the result lives.
    pub(super) unsafe fn of(address: usize) -> Option<Self> {
        // SAFETY: the unwinder gives null, or an entry of the loaded code's table. That starts with
        // the length of the rest, and then the distance back to its common entry in the same table.
        unsafe {
            let entry = _Unwind_Find_FDE(address, &mut [0; 3]).cast::<[u32; 2]>();
            let [length, back] = (!entry.is_null()).then(|| entry.read_unaligned())?;
            // The largest length announces the 64-bit format, which no linker makes here.
            let start = (back as usize).checked_sub(4).filter(|_| length != u32::MAX)?;
            let common = entry.cast::<u8>().sub(start);
            Some(Self { table: slice::from_raw_parts(common, start + 4 + length as usize), start })
        }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.table[self.start..]
    }

    /// `None` if it takes more than a [`Rule`] can say, as a signal's frame does.
    #[inline(never)]
    pub(super) fn rule_at(&self, address: usize) -> Option<Rule> {
        let table = EhFrame::new(self.table, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(self.table.as_ptr().addr() as u64);
        let entry =
            table.fde_from_offset(&bases, EhFrameOffset(self.start), EhFrame::cie_from_offset);
        let entry = entry.ok().filter(|entry| !entry.is_signal_trampoline())?;
        let mut context = UnwindContext::<usize, OnStack>::new_in();
        let row =
            entry.unwind_info_for_address(&table, &bases, &mut context, address as u64).ok()?;
        let words_in = |bytes: i64| {
            let bytes = usize::try_from(bytes).ok()?;
            (bytes != 0 && bytes.is_multiple_of(WORD)).then_some(bytes / WORD)
        };
        match (row.register(X86_64::RA)?, row.register(X86_64::RSP)) {
            (RegisterRule::Undefined, _) => return Some(Rule::OUTERMOST),
            (RegisterRule::Offset(-8), None) => {}
            _ => return None,
        }
        let saved_base = match row.register(X86_64::RBP) {
            None | Some(RegisterRule::SameValue) => 0,
            Some(RegisterRule::Offset(offset)) => words_in((-8_i64).checked_sub(offset)?)?,
            Some(_) => return None,
        };
        let &CfaRule::RegisterAndOffset { register: from @ (X86_64::RSP | X86_64::RBP), offset } =
            row.cfa()
        else {
            return None;
        };
        Some(Rule { is_from_base: from == X86_64::RBP, words: words_in(offset)?, saved_base })
    }
}
