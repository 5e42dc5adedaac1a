//! The rings that carry records to user space.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    helpers::bpf_get_smp_processor_id,
    macros::map,
    maps::RingBuf,
};

// The loader sizes the ones in use.
#[map]
static RING_0: RingBuf = RingBuf::with_byte_size(4096, 0);
#[map]
static RING_1: RingBuf = RingBuf::with_byte_size(4096, 0);
#[map]
static RING_2: RingBuf = RingBuf::with_byte_size(4096, 0);
#[map]
static RING_3: RingBuf = RingBuf::with_byte_size(4096, 0);

#[inline(always)]
pub fn for_this_cpu() -> &'static RingBuf {
    // SAFETY: the helper takes no arguments.
    let index = unsafe { bpf_get_smp_processor_id() } & config!(ring_mask);
    // Branches, because a `match` can become a table of map addresses, which the loader cannot patch.
    let mut ring = &RING_0;
    for (number, other) in [(1, &RING_1), (2, &RING_2), (3, &RING_3)] {
        if core::hint::black_box(index) == number {
            ring = other;
        }
    }
    ring
}

/// In an NMI the kernel tries a ring's lock only once, and another CPU may hold it for a moment.
#[inline(always)]
pub fn persist<T>(reserve: impl Fn() -> Option<T>) -> Option<T> {
    reserve().or_else(&reserve).or_else(&reserve).or_else(&reserve)
}

/// A wake-up costs more than a sample, so ask for one only when the ring is filling.
#[inline(always)]
pub fn wake_flag(ring: &RingBuf) -> u64 {
    let filling = ring.query(BPF_RB_AVAIL_DATA.into()) >= config!(wake_bytes).into();
    u64::from(if filling { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP })
}
