//! `trap -p` and `time`, beside bpftrace.

use anyhow::{Context, Result};
use rustix::process::Signal;
use simdtop_tests::*;
use std::time::{Duration, Instant};

use crate::{Results, median};

/// A function with this many blocks that hold a site, and a loop whose speed it prints once it is told to go.
fn many_sites(count: usize) -> String {
    format!(
        r#"cat >sites.s <<'END'
    .rept {count} / 100
    .cfi_startproc
    .rept 100
    vpaddd %ymm0, %ymm0, %ymm0; jc 1f
1:
    .endr
    ret
    .cfi_endproc
    .endr
    .section .note.GNU-stack, "", @progbits
END
        echo 'int main() {{ puts(""); fflush(0); getchar(); for (;;) {{ for (int i = 0; i < 20000; i++) __asm__ volatile("vpaddd %ymm1, %ymm1, %ymm1"); puts(""); fflush(0); }} }}' | cc -O1 -include stdio.h sites.s -xc - -o sites"#
    )
}

pub fn trap(results: &mut Results) -> Result<()> {
    need_avx2()?;
    for (count, limit) in [(10_000, 1.0), (300_000, 10.0)] {
        let scratch = Scratch::with(&many_sites(count))?;
        let mut target = scratch.shell("exec ./sites").start()?;
        target.line()?;
        if count == 10_000 && need_program("gdb").is_ok() {
            let (start, breaks) = (
                Instant::now(),
                "objdump -d sites | awk '/vpaddd/ { print \"tbreak *0x\" substr($1, 1, length($1) - 1) }' >breaks",
            );
            scratch
                .shell(&format!("{breaks}; gdb -batch -x breaks -p {} >/dev/null 2>&1", target.pid()))
                .text()?;
            results.note("objdump and gdb, to set as many breakpoints", start.elapsed().as_secs_f64(), "s");
        }
        let start = Instant::now();
        let mut trap =
            shell(&format!("exec $simdtop trap v256 --only sites -p {} 2>&1", target.pid())).start()?;
        while !trap.line()?.contains("watching") {}
        results.at_most(&format!("{count} sites: armed"), start.elapsed().as_secs_f64(), limit, "s");
        let (start, mut last) = (target.go().map(|()| Instant::now())?, Instant::now());
        while target.line().map(|_| std::mem::replace(&mut last, Instant::now()).elapsed())?
            > Duration::from_millis(2)
        {}
        results.at_most("a loop has its speed back", start.elapsed().as_secs_f64(), 1.0, "s");
        let start = trap.signal(Signal::INT).map(|()| Instant::now())?;
        trap.child.wait()?;
        results.at_most("left", start.elapsed().as_secs_f64(), limit, "s");
    }
    Ok(())
}

/// It prints the mean time of a call, as its own clock has it.
const CHAIN: &str = r#"
void chain(long rounds);
// The return has a name, because some builds of bpftrace take no offsets.
__asm__(".globl chain, last; .type chain,@function; .type last,@function; chain: mov $3, %eax; 1: imul %rax, %rax; dec %rdi; jnz 1b; last: ret; .size last, 1; .size chain, .-chain");
int main(int count, char **words) {
    struct timespec start, end;
    long rounds = atol(words[1]), calls = 500000000 / rounds;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long i = 0; i < calls; i++) chain(rounds);
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%f", ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / calls), puts("");
}"#;

pub fn time(results: &mut Results) -> Result<()> {
    let scratch = Scratch::with(&format!(
        "echo '{CHAIN}' | cc -O1 -include stdio.h -include stdlib.h -include time.h -xc - -o chain"
    ))?;
    let call_ns = |script: &str| -> Result<f64> {
        scratch.shell(script).text()?.lines().find_map(|line| line.parse().ok()).context("no time")
    };
    for (rounds, limit) in [(10_800, 10.0), (108_000, 2.0), (1_080_000, 2.0)] {
        let error = |_| {
            let truth = call_ns(&format!("./chain {rounds}"))?;
            let read = scratch
                .shell(&format!("$simdtop time --json chain -- ./chain {rounds} 2>&1 >/dev/null"))
                .json()?;
            let figure = |field: &str| read["functions"][0][field].as_f64().unwrap_or(f64::NAN);
            Ok((figure("wall_s") / figure("calls") * 1e9 / truth - 1.0) * 100.0)
        };
        results.at_most(
            &format!("error in a function of {} us", rounds / 1080),
            median((0..5).map(error).collect::<Result<_>>()?).abs(),
            limit,
            "%",
        );
    }
    need_program("bpftrace")?;
    let program = "uprobe:./chain:chain { @s[tid] = nsecs; } uprobe:./chain:last /@s[tid]/ { @t = hist(nsecs - @s[tid]); delete(@s[tid]); }";
    let scripts = [
        "./chain 10800",
        "$simdtop time -o out chain -- ./chain 10800",
        &format!("bpftrace -e '{program}' -c './chain 10800'"),
    ];
    let rounds = (0..15)
        .map(|_| scripts.iter().map(|script| call_ns(script)).collect())
        .collect::<Result<Vec<Vec<_>>>>()?;
    let [ours, theirs] =
        [1, 2].map(|index| median(rounds.iter().map(|round| (round[index] - round[0]) / 1e3).collect()));
    results.note("added to a call", ours, "us");
    results.note("by bpftrace, at the same sites", theirs, "us");
    results.at_most("ratio", ours / theirs, 1.0, "");
    Ok(())
}
