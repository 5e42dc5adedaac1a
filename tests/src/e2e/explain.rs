//! `explain`, on the kinds of report that people paste.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use simdtop_tests::{Run, Scratch, simdtop};

tests![
    each_paste_gets_its_known_answer,
    a_log_without_bytes_is_read_from_the_file,
    text_without_an_instruction_is_refused
];

fn each_paste_gets_its_known_answer() -> Result<()> {
    let valgrind = "vex amd64->IR: unhandled instruction bytes:";
    let cases = [
        (
            &*format!("{valgrind} 0x62 0xF1 0xFD 0x48 0x28 0x84 0x24 0x8 0x1 0x0"),
            json!({"text": "vmovapd zmm0,[rsp+..]", "truncated": true, "width": "v512", "features": ["avx512f"]}),
            "valgrind_gap",
        ),
        (
            &format!("{valgrind} 0xC4 0xE3 0xF1 0x6B 0x15 0x12 0x4 0x0"),
            json!({"mnemonic": "vfmaddsd", "truncated": true, "width": "scalar", "features": ["fma4"]}),
            "valgrind_gap",
        ),
        (
            "vex x86->IR: unhandled instruction bytes: 0xC5 0xF8 0x77 0x40",
            json!({"mnemonic": "vzeroupper"}),
            "valgrind_gap",
        ),
        (
            "instruction bytes: 0xc5 0xf1 0xef 0xc9 0xc5 0xfd 0x6f 0x5 0x18 0xab 0x24 0x0",
            json!({"mnemonic": "vpxor", "length": 4, "features": ["avx"]}),
            "missing_feature",
        ),
        (
            "Invalid instruction at 0x7f0000001157: 0x62, 0xd1, 0xf7, 0x08, 0x7b, 0xde, 0xc5",
            json!({"mnemonic": "vcvtusi2sd", "width": "scalar", "features": ["avx512f"]}),
            "missing_feature",
        ),
        (
            "62 f1 7f 08 7f 83 88 02 00 00",
            json!({"mnemonic": "vmovdqu8", "width": "v128", "features": ["avx512bw", "avx512vl"]}),
            "missing_feature",
        ),
        (
            "c5 fc 46 c8",
            json!({"mnemonic": "kxnorw", "width": "scalar", "features": ["avx512f"]}),
            "missing_feature",
        ),
        ("66 c5 f0 57 c9", json!({"mnemonic": null}), "invalid_encoding"),
        ("c4e27b5ed1", json!({"mnemonic": "tdpbssd", "width": "amx", "features": ["amx_int8"]}), ""),
        ("Code: 0f 0b e9 ea fe ff ff <0f> 0b cc cc", json!({"mnemonic": "ud2"}), "deliberate_trap"),
        ("0x75 0x73 0x72 0x2f 0x62 0x69 0x6e 0x2f 0x7a 0x73 0x68 0x0", json!({}), "wild_jump"),
        (
            "=> 0x7ffff7ff01ae: c4 e3 7b f0 c0 60  rorx $0x60,%eax,%eax",
            json!({"mnemonic": "rorx", "width": "scalar", "features": ["bmi2"]}),
            "missing_feature",
        ),
        (
            "=> 0x401136 <main+4>:\tvpaddd %ymm1,%ymm2,%ymm3",
            json!({"mnemonic": "vpaddd", "width": "v256", "features": ["avx2"]}),
            "missing_feature",
        ),
    ];
    for (paste, expected, cause) in cases {
        let answer = simdtop("explain --json").arg(paste).json()?;
        let agrees = |(key, value): (&String, &Value)| answer["instructions"][0][key] == *value;
        ensure!(expected.as_object().into_iter().flatten().all(agrees), "{paste}: {answer}");
        ensure!(cause.is_empty() || answer["diagnosis"]["cause"] == cause, "{paste}: {answer}");
    }
    let text = simdtop_tests::shell("echo '`c5 fd fe c1`' | iconv -t UTF-16 | $simdtop explain").text()?;
    ensure!(
        ["vpaddd ymm0", "haswell", "-mno-avx2", "this CPU"].iter().all(|part| text.contains(part)),
        "{text}"
    );
    Ok(())
}

fn a_log_without_bytes_is_read_from_the_file() -> Result<()> {
    let scratch = Scratch::with("cc -shared $programs/exports.s -o libx.so")?;
    let at = u64::from_str_radix(&scratch.shell("nm libx.so | grep after_junk").text()?[..16], 16)?;
    // Its one page of code is at the same offset in the file as in memory.
    let (base, start) = (0x7f19_0f92_1000_u64, "traps: app[25] trap invalid opcode");
    let ip = base + at % 4096;
    for mapping in [format!("{base:x}+1000"), format!("{at:x},{base:x}+1000")] {
        let explain =
            format!("$simdtop explain '{start} ip:{ip:x} sp:7ffc8d486220 error:0 in libx.so[{mapping}]'");
        ensure!(scratch.shell(&format!("{explain} --file libx.so")).text()?.starts_with("vaddps zmm1"));
        ensure!(scratch.shell(&explain).fails_with(2)?.contains("--file"));
    }
    let other_build =
        format!("$simdtop explain '{start} ip:{ip:x} sp:0 error:0 in libx.so[{base:x}+9000]' --file libx.so");
    ensure!(scratch.shell(&other_build).fails_with(2)?.contains("very build"));
    Ok(())
}

fn text_without_an_instruction_is_refused() -> Result<()> {
    ensure!(simdtop("explain Illegal instruction (core dumped)").fails_with(2)?.contains("paste the line"));
    Ok(())
}
