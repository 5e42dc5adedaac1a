//! `trap -p`, and that probes do no harm.

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::Value;
use simdtop_tests::*;
use std::io::Write;

use crate::trap::{functions, strays};

tests![
    strays_in_threads_and_later_libraries,
    hot_and_generated_code_comes_from_samples,
    data_is_never_probed,
    vector_code_computes_the_same_under_probes,
    a_key_starts_it_from_the_drilldown,
];

/// A `simdtop` whose probes are set, and what it said until then.
pub fn armed(arguments: &str, ready: &str) -> Result<(Running, String)> {
    let (mut running, mut said) = (shell(&format!("exec $simdtop {arguments} 2>&1")).start()?, String::new());
    while !said.contains(ready) {
        said += &(running.line().context(said.clone())? + "\n");
    }
    Ok((running, said))
}

/// The lines of JSON, up to its end.
pub fn rest(running: &mut Running) -> Vec<Value> {
    std::iter::from_fn(|| running.line().ok()).filter_map(|line| serde_json::from_str(&line).ok()).collect()
}

fn strays_in_threads_and_later_libraries() -> Result<()> {
    let scratch = strays()?;
    let mut target = scratch.shell("exec ./strays ready").start()?;
    target.line()?;
    let (mut trap, _) = armed(&format!("trap vpsadbw --json --fail -p {}", target.pid()), "watching 5 of 5")?;
    target.go()?;
    while !trap.line()?.contains("watching 7 of 7") {}
    target.go()?;
    let sites = rest(&mut trap);
    ensure!(target.line()? == "done" && trap.child.wait()?.code() == Some(1));
    let late = sites
        .iter()
        .find(|site| site["function"] == "later_in_plugin")
        .with_context(|| format!("{:?}", functions(&sites)))?;
    ensure!(
        late["stack"][1]["function"] == "main"
            && functions(&sites).contains(&"if_avx2")
            && !functions(&sites).contains(&"never"),
        "{sites:?}"
    );
    Ok(())
}

fn hot_and_generated_code_comes_from_samples() -> Result<()> {
    need_avx2()?;
    for (place, function) in [("text", "v256_divide"), ("generated", "-")] {
        let mut target = workload(&format!("mix --wait --seconds 60 --place {place} v256_divide")).start()?;
        target.line().and_then(|_| target.go())?;
        let sites =
            simdtop(&format!("trap vdivpd --json --duration 0.3 -p {}", target.pid())).json_lines()?;
        ensure!(functions(&sites) == [function], "{sites:?}");
        // The kernel maps this page at the first hit that it must step.
        ensure!(!std::fs::read_to_string(format!("/proc/{}/maps", target.pid()))?.contains("uprobes"));
    }
    Ok(())
}

fn data_is_never_probed() -> Result<()> {
    let scratch = Scratch::with(
        r#"cat >table.s <<'END'
    .globl reads, table, hidden
    .type reads, @function
reads: mov hidden(%rip), %rax; xor table(%rip), %rax; mov $inside, %ecx; xor (%rcx), %rax; ret
inside: push %rbx; vpaddd %ymm0, %ymm0, %ymm0; pop %rbx; ret
    .size reads, . - reads
table: push %rbx; vpaddd %ymm0, %ymm0, %ymm0; pop %rbx; ret
hidden: push %rbx; vpaddd %ymm0, %ymm0, %ymm0; push %rax; pop %rax; pop %rbx; ret
    .section .note.GNU-stack, "", @progbits
END
        echo 'long reads(); int main() { do printf("%lx%c", reads(), 10); while (!fflush(0) && getchar() > 0); }' | cc -w -no-pie -include stdio.h table.s -xc - -o reader"#,
    )?;
    let mut target = scratch.shell("exec ./reader").start()?;
    let unwatched = target.line()?;
    let (_trap, said) = armed(&format!("trap v256 --only reader -p {}", target.pid()), "watching")?;
    target.go()?;
    ensure!(
        target.line()? == unwatched
            && said.contains("3 sites are not covered")
            && said.contains("may be data"),
        "{said}"
    );
    Ok(())
}

/// The lines that a program prints for `input` while `simdtop` watches, and for the same again after it is killed.
fn is_unharmed(program: &str, input: &[u8], tool: &str, ready: &str) -> Result<Vec<Value>> {
    let run = |is_watched: bool| -> Result<_> {
        let (mut target, scratch) = (shell(&format!("exec {program}")).start()?, Scratch::new()?);
        let sleeps = || {
            Ok(std::fs::read_to_string(format!("/proc/{}/syscall", target.pid()))?
                .starts_with("0 0x0 ")
                .then_some(()))
        };
        eventually("it to wait for input", sleeps)?;
        let arguments = format!("{tool} -p {} -o {}", target.pid(), scratch.path("out.json").display());
        let watcher = is_watched.then(|| armed(&arguments, ready)).transpose()?;
        let mut stdin = target.child.stdin.take().context("no stdin")?;
        stdin.write_all(input)?;
        if let Some((watcher, _)) = &watcher {
            std::thread::sleep(std::time::Duration::from_secs(1));
            eventually("a first hit", || {
                Ok((ready == "timing" || std::fs::metadata(scratch.path("out.json"))?.len() > 0)
                    .then_some(()))
            })?;
            stdin.write_all(input)?;
            watcher.signal(Signal::KILL)?;
        } else {
            stdin.write_all(input)?;
        }
        stdin.write_all(input).map(|()| drop(stdin))?;
        let lines: Vec<_> = std::iter::from_fn(|| target.line().ok()).collect();
        let report = std::fs::read_to_string(scratch.path("out.json")).unwrap_or_default();
        Ok((
            lines,
            target.child.wait()?,
            report.lines().filter_map(|line| serde_json::from_str(line).ok()).collect(),
        ))
    };
    let (unwatched, watched): ((_, _, Vec<Value>), _) = (run(false)?, run(true)?);
    ensure!(
        !unwatched.0.is_empty() && (&unwatched.0, unwatched.1) == (&watched.0, watched.1),
        "{tool} changed {program}: {:?}",
        watched.1
    );
    Ok(watched.2)
}

pub fn vector_code_computes_the_same_under_probes() -> Result<()> {
    need_avx2()?;
    let lines = "\n".repeat(50);
    let sites = is_unharmed("$workload checked", lines.as_bytes(), "trap v256 --only workload", "watching")?;
    let probed = functions(&sites).iter().filter(|name| **name == "each_opcode").count();
    ensure!(probed >= 16, "only {probed} of the allowed opcodes were hit");
    ensure!(
        !is_unharmed("$workload checked", lines.as_bytes(), "trap v256 --only libc", "watching")?.is_empty()
    );
    is_unharmed(
        "$workload checked",
        lines.as_bytes(),
        "time starts_with_vex each_opcode memmove strlen --max-rate 9999999",
        "timing",
    )?;
    let timed =
        shell("seq 20 | $simdtop time --json starts_with_vex -- $workload checked 2>&1 >/dev/null").json()?;
    ensure!(timed["functions"][0]["calls"] == 20 && timed["functions"][0]["unreturned"] == 0, "{timed}");
    need_program("openssl")?;
    let key = "00112233445566778899aabbccddeeff";
    let cipher = format!("openssl enc -chacha20 -a -bufsize 4096 -K {key}{key} -iv {key}");
    ensure!(!is_unharmed(&cipher, &[7; 10_000], "trap v256+ --only libcrypto", "watching")?.is_empty());
    Ok(())
}

fn a_key_starts_it_from_the_drilldown() -> Result<()> {
    need(is_x86_feature_detected!("avx2"), "the CPU has no AVX2")?;
    let kernel = if is_x86_feature_detected!("avx512f") { "v512_sqrt" } else { "v256_divide" };
    let target = workload(&format!("mix --seconds 60 {kernel}")).start()?;
    let terminal = Terminal::open(100, 30, &format!("$simdtop -p {}", target.pid()))?;
    terminal.wait_for("workload")?;
    terminal.press("Enter")?;
    terminal.wait_for("Overview")?;
    terminal.press("T")?;
    terminal.wait_for(&format!("in {kernel} (workload)"))?;
    terminal.press("Escape")?;
    terminal.wait_for("Overview").map(drop)
}
