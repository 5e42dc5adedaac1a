//! The table of threads that ran in this interval.
//!
//! It is a hash table of our own inside an array, because the kernel inlines array lookups. Where
//! returns are mitigated, the calls behind a BPF hash map cost more than the rest of a switch hook.

use aya_ebpf::{bindings::BPF_F_MMAPABLE, macros::map, maps::Array};
use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg};
use simdtop_ebpf::Slot;

use crate::task::Thread;

/// A thread's slot is among this many, from the one that its ID hashes to.
const PROBES: u32 = 8;

/// Two halves: the kernel fills one while user space empties the other. The loader sizes it.
#[map]
static THREADS: Array<Slot> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[inline(always)]
fn search(half: u32, thread: Thread, mut is_it: impl FnMut(&mut Slot) -> bool) -> Option<&'static mut Slot> {
    let (home, size) = (thread.root_tid().wrapping_mul(0x9e37_79b9) >> 14, config!(table_size));
    for probe in 0..PROBES {
        // SAFETY: a map value. Only its owner's CPU writes to it, apart from the atomic claim.
        let slot = unsafe { &mut *THREADS.get_ptr_mut(half * size + ((home + probe) & (size - 1)))? };
        if is_it(slot) {
            return Some(slot);
        }
    }
    None
}

#[inline(always)]
pub fn find(half: u32, thread: Thread) -> Option<&'static mut Slot> {
    search(half, thread, |slot| slot.owner == thread.address())
}

#[inline(always)]
pub fn claim(half: u32, thread: Thread) -> Option<&'static mut Slot> {
    // SAFETY: the word is aligned, and in a map value.
    search(half, thread, |slot| unsafe {
        atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(&raw mut slot.owner, 0, thread.address()).1
    })
}
