//! `scan` and `explain`, beside bin-cpuflags-x86 and objdump.

use anyhow::Result;
use simdtop_tests::{Run, Scratch, need, need_program};

use crate::{Results, race};

const LLVM: &str = "/usr/lib/x86_64-linux-gnu/libLLVM-15.so.1";
const LIBC: &str = "/usr/lib/x86_64-linux-gnu/libc.so.6";

pub fn run(results: &mut Results) -> Result<()> {
    need_program("bin-cpuflags-x86")?;
    need(std::fs::exists(LLVM)?, "libllvm15 is not installed")?;
    let scratch = Scratch::new()?;
    let (quick, full) =
        (format!("$simdtop scan --quick {LLVM}"), format!("$simdtop scan --target v2 --no-libraries {LLVM}"));
    let [quick, peer, full] = race(&scratch, 9, [&quick, &format!("bin-cpuflags-x86 {LLVM}"), &full])?;
    let [objdump] = race(&scratch, 1, [&format!("sh -c 'objdump -d {LLVM} | grep -c [yz]mm'")])?;
    results.note("libLLVM: --quick", quick.0, "s");
    results.note("bin-cpuflags-x86", peer.0, "s");
    results.at_most("ratio", quick.0 / peer.0, 0.5, "");
    results.note("a verdict", full.0, "s");
    results.note("objdump and grep", objdump.0, "s");
    results.at_most("ratio", full.0 / objdump.0, 0.05, "");
    results.at_most(
        "peak memory over the file's size",
        full.1 * 1e6 / std::fs::metadata(LLVM)?.len() as f64,
        2.0,
        "",
    );
    let small = [
        &format!("$simdtop scan --quick {LIBC}"),
        &format!("bin-cpuflags-x86 {LIBC}"),
        "$simdtop explain c5f1efc9",
        "$simdtop explain log",
        "$simdtop doctor",
    ];
    scratch.shell("yes 'Jan 2 10:11:12 host app[1234]: served /index.html <200> in 12 ms' | head -c 10000000 >log; echo 'Code: 90 <c5> f8 77' >>log").text()?;
    for (what, (seconds, _)) in
        ["libc: --quick", "bin-cpuflags-x86", "explain", "explain, in a log of 10 MB", "doctor"]
            .iter()
            .zip(race(&scratch, 9, small)?)
    {
        results.note(what, seconds * 1e3, "ms");
    }
    Ok(())
}
