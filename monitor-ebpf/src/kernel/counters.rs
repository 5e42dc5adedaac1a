//! Reads the perf counters that user space has opened on each CPU.

use aya_ebpf::{
    bindings::BPF_F_CURRENT_CPU, helpers::generated::bpf_perf_event_read, macros::map, maps::PerfEventArray,
};
use simdtop_ebpf::{COUNTERS, Cpu};

const LOWEST_ERROR: u64 = -4095_i64 as u64;

/// An array for each event, indexed by CPU: aya allows a perf event array no more entries than that.
macro_rules! event_arrays {
    ($($index:literal $name:ident)*) => {
        $(#[map] static $name: PerfEventArray<()> = PerfEventArray::new(0);)*

        /// The index is always a constant, so this folds away.
        #[inline(always)]
        fn array(event: u32) -> Option<&'static PerfEventArray<()>> {
            match event {
                $($index => Some(&$name),)*
                _ => None,
            }
        }
    };
}

event_arrays!(0 EVENTS_0 1 EVENTS_1 2 EVENTS_2 3 EVENTS_3 4 EVENTS_4 5 EVENTS_5 6 EVENTS_6 7 EVENTS_7 8 EVENTS_8 9 EVENTS_9);

/// `None` for a counter that is not open here, or that has lost its place on the PMU: they are
/// pinned, so the kernel stops them instead of multiplexing.
#[inline(always)]
pub fn read(event: u32) -> Option<u64> {
    // Some 6.12 kernels refuse `bpf_perf_event_read_value` to tracing programs. This older helper
    // mixes errors with values, which only matters for counts near 2^64.
    // SAFETY: the map is a perf event array.
    let value = unsafe {
        bpf_perf_event_read(core::ptr::from_ref(array(event)?).cast_mut().cast(), BPF_F_CURRENT_CPU)
    };
    (value < LOWEST_ERROR).then_some(value)
}

/// Sets `cpu.deltas` and `cpu.missing` to what was counted since the last call.
#[inline(always)]
pub fn advance(cpu: &mut Cpu) {
    let unread_before = cpu.unread;
    cpu.unread = !config!(counters);
    if config!(counters) != 0 {
        // Written out, because a loop would look the arrays up in a table that the loader cannot patch.
        advance_one(cpu, 0);
        advance_one(cpu, 1);
        advance_one(cpu, 2);
        advance_one(cpu, 3);
        advance_one(cpu, 4);
        advance_one(cpu, 5);
        advance_one(cpu, 6);
        advance_one(cpu, 7);
    }
    cpu.missing = cpu.unread | unread_before;
}

#[inline(always)]
fn advance_one(cpu: &mut Cpu, counter: usize) {
    if config!(counters) & 1 << counter == 0 {
        return;
    }
    match read(counter as u32) {
        Some(now) => {
            // APERF can go back after a suspend.
            cpu.deltas[counter] = (now.wrapping_sub(cpu.readings[counter]) as i64).max(0) as u64;
            cpu.readings[counter] = now;
        }
        None => {
            cpu.deltas[counter] = 0;
            cpu.unread |= 1 << counter;
        }
    }
}

#[inline(always)]
pub fn add_deltas(sums: &mut [u64; COUNTERS], deltas: &[u64; COUNTERS]) {
    for counter in 0..COUNTERS {
        if config!(counters) & 1 << counter != 0 {
            sums[counter] += deltas[counter];
        }
    }
}
