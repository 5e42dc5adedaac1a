//! simdtop's kernel programs. docs/architecture.md says how they fit together.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "core has no compare-and-swap for the BPF target")]

#[macro_use]
mod config;
mod account;
mod calls;
mod clock;
mod counters;
mod profile;
mod rings;
mod sample;
mod state;
mod table;
mod task;
mod waits;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so no program that can panic ever loads.
    loop {}
}
