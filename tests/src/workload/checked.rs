//! Vector code whose results show any instruction that a probe has changed.

use std::hint::black_box;

// Each `alone` instruction is a basic block of its own, so only a probe on itself can cover it.
std::arch::global_asm!(
    r"
    .macro alone text:vararg
    jc 2f
    \text
2:
    .endm
    .globl each_opcode, starts_with_vex
    .type each_opcode, @function
each_opcode:
    clc
    alone vmovups ymm0, [rdi]
    alone vmovaps ymm1, ymm0
    alone vbroadcastss ymm2, [rdi + 4]
    alone vbroadcastsd ymm3, [rdi + 8]
    alone vaddps ymm1, ymm1, ymm2
    alone vmulps ymm1, ymm1, ymm3
    alone vsubps ymm1, ymm1, ymm0
    alone vdivps ymm1, ymm1, ymm2
    alone vfmadd213ps ymm1, ymm2, ymm3
    alone vfmadd231ps ymm1, ymm0, ymm3
    alone vsqrtps ymm2, ymm1
    alone vandps ymm3, ymm2, ymm1
    alone vxorps ymm0, ymm3, ymm0
    alone vpaddd ymm0, ymm0, ymm2
    alone vmovups [rdi + 32], ymm0
    alone vmovaps [rdi + 64], ymm1
    xor eax, eax
    mov r8d, 5
    jc 3f
    xchg rax, r8
    vpcmpeqb ymm4, ymm4, ymm4
3:  mov [rdi], eax
    alone vpor ymm0, ymm0, ymm1
    alone vpshufd ymm0, ymm0, 0x1b
    alone vmovdqu [rdi + 96], ymm0
    vzeroupper
    ret
    .size each_opcode, . - each_opcode

    .type starts_with_vex, @function
starts_with_vex:
    vmovdqu [rdi + 128], xmm0
    vpcmpeqb ymm0, ymm0, ymm0
    vmovdqu [rdi + 160], ymm0
    vzeroupper
    ret
    .size starts_with_vex, . - starts_with_vex
"
);

#[repr(C, align(32))]
struct Words([u32; 48]);

unsafe extern "C" {
    fn each_opcode(words: *mut Words);
    fn starts_with_vex(words: *mut Words, marker: f32);
}

/// A checksum of one round.
pub fn round(number: u32) -> u64 {
    let mut words = Words(std::array::from_fn(|index| (index as f32 + 1.5 + number as f32).to_bits()));
    // SAFETY: both stay within the words. The caller has checked for AVX2.
    unsafe {
        each_opcode(&raw mut words);
        starts_with_vex(&raw mut words, 7.0);
    }
    // Only the first lane of the marker's register is known.
    words.0[33..36].fill(0);
    let mut sum = words.0.iter().fold(0_u64, |sum, &word| sum.rotate_left(5) ^ u64::from(word));
    // The C library has a path for each size.
    for length in (0..70).chain([100, 200, 300, 1000, 5000]).map(black_box) {
        let mut text = vec![number as u8 | 1; length];
        text.push(0);
        let copy = black_box(text.clone());
        // SAFETY: the copy ends in a zero.
        sum = sum.rotate_left(5)
            ^ unsafe { libc::strlen(copy.as_ptr().cast()) } as u64
            ^ u64::from(copy == text) << 20;
    }
    sum
}
