//! Measures the core's clock, at the moment that a task was running on it.

use simdtop_ebpf::{APERF, Cpu, MPERF};

use crate::{counters, task::now_ns};

const SHORT_ROUNDS: u64 = 2;
const LONG_ROUNDS: u64 = 18;
const CYCLES_PER_ROUND: u64 = 32 * 3;

/// In kHz; zero when this sample has no reading.
#[inline(always)]
pub fn measure(cpu: &mut Cpu) -> u32 {
    let has_chain = config!(chain_every) != 0;
    if config!(tsc_khz) != 0 {
        let khz = since_last_sample(cpu);
        // After a switch, part of that time was another task's.
        if cpu.samples_in_slice > 0 && khz != 0 || !has_chain {
            return khz;
        }
    }
    if !has_chain {
        return 0;
    }
    cpu.chain_countdown =
        if cpu.chain_countdown == 0 { config!(chain_every) } else { cpu.chain_countdown } - 1;
    if cpu.chain_countdown == 0 { by_chain() } else { 0 }
}

/// APERF counts real cycles and MPERF nominal ones, both only while the CPU is awake.
#[inline(always)]
fn since_last_sample(cpu: &mut Cpu) -> u32 {
    let (Some(aperf), Some(mperf)) = (counters::read(APERF), counters::read(MPERF)) else { return 0 };
    let (real, nominal) = (aperf.wrapping_sub(cpu.aperf), mperf.wrapping_sub(cpu.mperf));
    (cpu.aperf, cpu.mperf) = (aperf, mperf);
    real.wrapping_mul(config!(tsc_khz).into()).checked_div(nominal).unwrap_or(0) as u32
}

/// Two chains of different lengths, so that the cost of reading the time cancels out.
#[inline(always)]
fn by_chain() -> u32 {
    time_chain(SHORT_ROUNDS);
    let (short_ns, long_ns) = (time_chain(SHORT_ROUNDS), time_chain(LONG_ROUNDS));
    ((LONG_ROUNDS - SHORT_ROUNDS) * CYCLES_PER_ROUND * 1_000_000)
        .checked_div(long_ns.wrapping_sub(short_ns))
        .unwrap_or(0) as u32
}

/// One copy of the loop, so that the first call warms it for the others.
#[inline(never)]
fn time_chain(rounds: u64) -> u64 {
    let start = now_ns();
    // SAFETY: only the registers named are touched. In assembly, so that the compiler keeps each multiply.
    unsafe {
        core::arch::asm!(
            "2:", ".rept 32", "{value} *= {value}", ".endr", "{rounds} += -1", "if {rounds} != 0 goto 2b",
            value = inout(reg) start => _,
            rounds = inout(reg) rounds => _,
        );
    }
    now_ns().wrapping_sub(start)
}
