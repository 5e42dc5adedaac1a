//! Real programs. Each is also checked against perf and objdump, which share no code with simdtop.

use anyhow::{Context, Result, ensure};
use simdtop_tests::*;
use std::{collections::HashMap, process::Command};

tests![numpy_matrix_product, numpy_exp, openssl_chacha20, java_loop, x264, gzip];

/// simdtop's wide share of a running program, printed beside two bounds from perf's samples.
fn wide_share(target: &Running) -> Result<f64> {
    need_avx2()?;
    need_program("perf")?;
    let total = Total::of_pid(&simdtop("--json -n 3 -F 1999").json_lines()?, target.pid());
    let (on_wide, near_wide) = bounds_from_perf(target.pid())?;
    let wide = total.wide();
    print!(
        "[wide {:.1}%; perf: {:.1}% on a wide instruction, {:.1}% within 64 bytes of one] ",
        wide * 100.0,
        on_wide * 100.0,
        near_wide * 100.0
    );
    ensure!((on_wide - 0.03..=near_wide + 0.03).contains(&wide), "outside perf's bounds: {total:?}");
    Ok(wide)
}

/// The fractions of perf's samples that objdump shows on, and near, a wide instruction.
fn bounds_from_perf(pid: u32) -> Result<(f64, f64)> {
    use std::os::unix::fs::FileExt;
    let folder = tempfile::tempdir()?;
    let script = format!(
        "perf record -q -N -o data -e cpu-clock -F 1999 -p {pid} -- sleep 3; perf script -i data -F ip"
    );
    let mut counts = HashMap::new();
    for line in shell(&script).current_dir(&folder).text()?.lines() {
        *counts.entry(u64::from_str_radix(line.trim(), 16)?).or_insert(0.0) += 1.0;
    }
    // From the process's memory, so that generated code is covered. Each piece is decoded from 96
    // bytes before its sample and again from the sample, and is padded to bring objdump back in step.
    const SLOT: usize = 256;
    let memory = std::fs::File::open(format!("/proc/{pid}/mem"))?;
    let samples: Vec<(u64, f64)> = counts.into_iter().collect();
    let mut code = vec![0x90; samples.len() * SLOT];
    for ((ip, _), slot) in samples.iter().zip(code.chunks_mut(SLOT)) {
        let _ = memory
            .read_exact_at(&mut slot[..96], ip - 96)
            .and_then(|()| memory.read_exact_at(&mut slot[128..128 + 79], *ip));
    }
    std::fs::write(folder.path().join("code"), code)?;
    let listing = command("objdump", "-D -b binary -m i386:x86-64 --no-show-raw-insn code")
        .current_dir(&folder)
        .text()?;
    let (mut on, mut near) = (vec![false; samples.len()], vec![false; samples.len()]);
    for line in listing.lines().filter(|line| line.contains("%ymm") || line.contains("%zmm")) {
        let at = usize::from_str_radix(line.split(':').next().context("no address")?.trim(), 16)?;
        on[at / SLOT] |= at % SLOT == 128;
        near[at / SLOT] |= (32..192).contains(&(at % SLOT));
    }
    let sum = |marks: &[bool]| {
        samples.iter().zip(marks).filter(|(_, marked)| **marked).map(|((_, count), _)| count).sum::<f64>()
    };
    let all = sum(&vec![true; samples.len()]);
    Ok((sum(&on) / all, sum(&near) / all))
}

fn at_least(least: f64, target: &Running) -> Result<()> {
    let wide = wide_share(target)?;
    ensure!(wide >= least, "the wide share is {wide:.3}");
    Ok(())
}

fn ready(command: &mut Command) -> Result<Running> {
    let mut target = command.start()?;
    target.line()?;
    Ok(target)
}

fn numpy(setup: &str, step: &str) -> Result<Running> {
    need(command("python3", "-c").arg("import numpy").text().is_ok(), "numpy is not installed")?;
    let script = format!("import numpy as np\n{setup}\nprint(flush=True)\nwhile True: {step}");
    ready(command("python3", "-c").arg(script).env("OPENBLAS_NUM_THREADS", "1"))
}

fn numpy_matrix_product() -> Result<()> {
    at_least(0.90, &numpy("a = np.random.rand(1500, 1500)", "a @ a")?)
}

fn numpy_exp() -> Result<()> {
    // Without AVX-512, numpy has a vector exp only for float32.
    let kind = if need_avx512().is_ok() { "float64" } else { "float32" };
    at_least(
        0.80,
        &numpy(&format!("a = np.random.rand(100000).astype('{kind}'); b = a.copy()"), "np.exp(a, out=b)")?,
    )
}

fn openssl_chacha20() -> Result<()> {
    need_program("openssl")?;
    at_least(0.95, &shell("exec openssl speed -seconds 30 -bytes 16384 -evp chacha20 2>&1").start()?)
}

fn java_loop() -> Result<()> {
    need_program("java")?;
    at_least(0.85, &ready(command("java", "").arg(source("tests/programs/VectorLoop.java")))?)
}

/// Text that compresses like ordinary files do.
fn endless_input(program: &str) -> Result<(tempfile::NamedTempFile, Running)> {
    let file = tempfile::NamedTempFile::new()?;
    shell("cat $simdtop $simdtop $simdtop > $0").arg(file.path()).text()?;
    let fifo = format!("{}.fifo", file.path().display());
    let script = format!(
        "mkfifo {fifo}; (exec > {fifo}; rm {fifo}; while cat $0; do :; done) 2> /dev/null & exec {program} < {fifo} > /dev/null"
    );
    let target = shell(&script).arg(file.path()).start()?;
    Ok((file, target))
}

fn x264() -> Result<()> {
    need_program("x264")?;
    let (_file, target) = endless_input(
        "x264 --quiet --no-progress --threads 1 --demuxer raw --input-res 640x360 -o /dev/null -",
    )?;
    at_least(0.05, &target)
}

fn gzip() -> Result<()> {
    let (_file, target) = endless_input("gzip")?;
    let wide = wide_share(&target)?;
    ensure!(wide <= 0.005, "the wide share is {wide:.3}");
    Ok(())
}
