//! Answers `cpuid` and `xgetbv` as another CPU would, so far as this one can run what that has.

use iced_x86::Code;
use std::arch::x86_64::{__cpuid_count, _xgetbv};

use crate::isa::{Cpu, Features};
use crate::process::tracee::Regs;

const EXTENDED: u32 = 0x8000_0000;

/// A leaf, its subleaf, a register from eax to edx, and each feature's bit in it.
const BITS: &[(u32, Option<u32>, usize, &str)] = &[
    (
        1,
        None,
        2,
        "0 pni 1 pclmulqdq 9 ssse3 12 fma 13 cx16 19 sse4_1 20 sse4_2 22 movbe 23 popcnt 25 aes 26 xsave 27 xsave 28 avx 29 f16c 30 rdrand",
    ),
    (
        7,
        Some(0),
        1,
        "0 fsgsbase 3 bmi1 4 rtm 5 avx2 8 bmi2 11 rtm 16 avx512f 17 avx512dq 18 rdseed 19 adx 21 avx512ifma 23 clflushopt 24 clwb 26 avx512pf 27 avx512er 28 avx512cd 29 sha_ni 30 avx512bw 31 avx512vl",
    ),
    (
        7,
        Some(0),
        2,
        "1 avx512vbmi 3 pku 4 pku 5 waitpkg 6 avx512_vbmi2 7 user_shstk 8 gfni 9 vaes 10 vpclmulqdq 11 avx512_vnni 12 avx512_bitalg 14 avx512_vpopcntdq 22 rdpid 23 keylocker 27 movdiri 28 movdir64b 29 enqcmd",
    ),
    (
        7,
        Some(0),
        3,
        "2 avx512_4vnniw 3 avx512_4fmaps 5 uintr 8 avx512_vp2intersect 14 serialize 16 tsxldtrk 22 amx_bf16 23 avx512_fp16 24 amx_tile 25 amx_int8",
    ),
    (
        7,
        Some(1),
        0,
        "0 sha512 1 sm3 2 sm4 3 rao_int 4 avx_vnni 5 avx512_bf16 7 cmpccxadd 21 amx_fp16 23 avx_ifma",
    ),
    (7, Some(1), 3, "4 avx_vnni_int8 5 avx_ne_convert 8 amx_complex 10 avx_vnni_int16"),
    (0xd, Some(1), 0, "0 xsaveopt 1 xsavec 2 xsavec 3 xsaves"),
    (EXTENDED + 1, None, 2, "0 lahf_lm 5 abm 6 sse4a 11 xop 15 lwp 16 fma4 21 tbm 29 mwaitx"),
    (EXTENDED + 1, None, 3, "30 3dnowext 31 3dnow"),
    (EXTENDED + 8, None, 1, "0 clzero 4 rdpru"),
];

/// The parts of XCR0 that come with each feature. The x87 and SSE parts are always there.
const STATES: [(&str, u64); 4] = [("avx", 0x4), ("avx512f", 0xe0), ("pku", 0x200), ("amx_tile", 0x6_0000)];

/// The family and model of one CPU of each name, because libraries choose code by them too.
const MODELS: &[(&str, u32, u32)] = &[
    ("nocona", 0xf, 0x04),
    ("core2", 6, 0x0f),
    ("nehalem", 6, 0x1a),
    ("westmere", 6, 0x2c),
    ("sandybridge", 6, 0x2d),
    ("ivybridge", 6, 0x3e),
    ("haswell", 6, 0x3f),
    ("broadwell", 6, 0x4f),
    ("skylake", 6, 0x5e),
    ("skylake-avx512", 6, 0x55),
    ("cascadelake", 6, 0x55),
    ("cooperlake", 6, 0x55),
    ("cannonlake", 6, 0x66),
    ("icelake-client", 6, 0x7e),
    ("icelake-server", 6, 0x6a),
    ("tigerlake", 6, 0x8c),
    ("sapphirerapids", 6, 0x8f),
    ("graniterapids", 6, 0xad),
    ("bonnell", 6, 0x1c),
    ("silvermont", 6, 0x37),
    ("goldmont", 6, 0x5c),
    ("goldmont-plus", 6, 0x7a),
    ("tremont", 6, 0x86),
    ("alderlake", 6, 0x97),
    ("sierraforest", 6, 0xaf),
    ("knl", 6, 0x57),
    ("amdfam10", 0x10, 0x02),
    ("btver1", 0x14, 0x01),
    ("btver2", 0x16, 0x00),
    ("bdver1", 0x15, 0x01),
    ("bdver2", 0x15, 0x02),
    ("bdver3", 0x15, 0x30),
    ("bdver4", 0x15, 0x60),
    ("znver1", 0x17, 0x01),
    ("znver2", 0x17, 0x31),
    ("znver3", 0x19, 0x01),
    ("znver4", 0x19, 0x11),
    ("znver5", 0x1a, 0x02),
];

fn real(leaf: u32, subleaf: u32) -> [u32; 4] {
    let result = __cpuid_count(leaf, subleaf);
    [result.eax, result.ebx, result.ecx, result.edx]
}

/// A level, or a saved cpuinfo, has no model and keeps this CPU's. The other vendor's cache leaves get plain sizes.
fn identify(cpu: &Cpu, leaf: u32, subleaf: u32, words: &mut [u32; 4]) {
    let Some(&(_, family, model)) = MODELS.iter().find(|(name, ..)| {
        Cpu::named(name)
            .is_some_and(|known| known.features == cpu.features && !cpu.name.starts_with("x86-64"))
    }) else {
        return;
    };
    let is_amd = family > 0xf;
    let [b, d, c]: [u32; 3] = bytemuck::cast(if is_amd { *b"AuthenticAMD" } else { *b"GenuineIntel" });
    let cache = |kind: u32, level: u32, sets: u32| [kind | level << 5 | 1 << 8, 7 << 22 | 63, sets - 1, 0];
    match (leaf, real(0, 0)[1] != b) {
        (0, _) => *words = [words[0], b, c, d],
        (1, _) => {
            words[0] = family.saturating_sub(0xf) << 20
                | model >> 4 << 16
                | family.min(0xf) << 8
                | (model & 0xf) << 4
        }
        (2, true) if !is_amd => *words = [0xff01, 0, 0, 0],
        (4, true) if !is_amd => {
            *words = [cache(1, 1, 64), cache(2, 1, 64), cache(3, 2, 512), cache(3, 3, 16384)]
                .get(subleaf as usize)
                .copied()
                .unwrap_or_default()
        }
        (0x8000_0005, true) if is_amd => *words = [0, 0, 0x2008_0140, 0x2008_0140],
        (0x8000_0006, true) if is_amd => *words = [0, 0, 0x0200_6140, 0x0040_8140],
        _ => {}
    }
}

fn cpuid(cpu: &Cpu, leaf: u32, subleaf: u32) -> [u32; 4] {
    // These hold only newer features, so what is not listed, such as AVX10 and APX, is absent.
    let (real, is_closed) = (real(leaf, subleaf), leaf == 7 && subleaf > 0 || leaf == 0x24);
    let mut words = if is_closed { [0; 4] } else { real };
    for &(.., register, bits) in
        BITS.iter().filter(|entry| entry.0 == leaf && entry.1.is_none_or(|wanted| wanted == subleaf))
    {
        let mut parts = bits.split(' ');
        while let Some((bit, name)) = parts.next().and_then(|bit| bit.parse::<u32>().ok()).zip(parts.next()) {
            words[register] &= !(1 << bit);
            words[register] |= real[register] & u32::from(cpu.has(Features::listed(name))) << bit;
        }
    }
    identify(cpu, leaf, subleaf, &mut words);
    words
}

pub fn answer(cpu: &Cpu, code: Code, regs: &mut Regs) {
    if code == Code::Cpuid {
        [regs.rax, regs.rbx, regs.rcx, regs.rdx] =
            cpuid(cpu, regs.rax as u32, regs.rcx as u32).map(u64::from);
    } else {
        let allowed = STATES
            .iter()
            .filter(|(name, _)| cpu.has(Features::listed(name)))
            .fold(3, |all, (_, bits)| all | bits);
        // SAFETY: the CPU has it, as just checked. For the states in use, all that are enabled is a true answer.
        let enabled = if is_x86_feature_detected!("xsave") { unsafe { _xgetbv(0) } } else { 3 };
        (regs.rax, regs.rdx) = (enabled & allowed, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bit_is_the_feature_that_the_kernel_lists() {
        let native = crate::host::cpu::native().unwrap();
        for &(leaf, subleaf, register, bits) in BITS {
            for pair in bits.split(' ').collect::<Vec<_>>().chunks(2) {
                let is_set =
                    real(leaf, subleaf.unwrap_or(0))[register] >> pair[0].parse::<u32>().unwrap() & 1 == 1;
                assert!(
                    is_set
                        || !native.has(Features::named(pair[1]).unwrap())
                        || pair[1] == "xsavec"
                        || pair[1] == "rtm",
                    "{pair:?}"
                );
            }
        }
        assert!(MODELS.iter().all(|(name, ..)| Cpu::named(name).is_some()));
        assert_eq!(cpuid(&Cpu::named("corei7").unwrap(), 1, 0)[0], 0x106a0);
    }
}
