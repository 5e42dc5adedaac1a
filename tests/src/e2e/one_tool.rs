//! The flags that every command shares, and the order of the source's folders.

use anyhow::{Result, ensure};
use simdtop_tests::*;

use crate::history::recorder;

tests![a_files_ending_chooses_the_format, wide_and_top_mean_the_same_everywhere, folders_depend_one_way];

fn a_files_ending_chooses_the_format() -> Result<()> {
    let scratch = Scratch::new()?;
    drop(recorder(&scratch.path(""), "")?);
    for (command, rest) in [
        ("-n 1 -d 0.05", ""),
        ("doctor", ""),
        ("explain", "c5f877"),
        ("scan --quick", "/bin/true"),
        ("mix", "true"),
        ("trap syscall", "true"),
        ("profile", "true"),
        ("time exit", "-- true"),
        ("report", "--dir history"),
        ("replay", "--dir history"),
        ("export", "--dir history"),
    ] {
        let line =
            scratch.shell(&format!("$simdtop {command} -o out.JSON {rest}; head -n 1 out.JSON")).json()?;
        ensure!(line.is_object(), "{command}: {line}");
        let refusal = scratch.shell(&format!("$simdtop {command} -o out.svg {rest}")).fails_with(2)?;
        ensure!(
            refusal.contains("no SVG format") && !scratch.path("out.svg").exists(),
            "{command}: {refusal}"
        );
        let full = scratch.shell(&format!("$simdtop {command} -o /dev/full {rest}")).fails_with(2)?;
        ensure!(full.contains("/dev/full: No space left"), "{command}: {full}");
    }
    scratch
        .shell("$simdtop export --dir history -o all.parquet; test -s all.parquet/*/*/activity.parquet")
        .text()?;
    ensure!(simdtop("--json --csv").fails_with(2)?.contains("one format"));
    ensure!(simdtop("explain --syntax att c5fdfec1").text()?.starts_with("vpaddd %ymm1,%ymm0,%ymm0"));
    Ok(())
}

fn wide_and_top_mean_the_same_everywhere() -> Result<()> {
    need_avx2()?;
    let (scratch, wide) = (Scratch::new()?, workload("mix --seconds 60 v256_divide").start()?);
    let narrow = workload("mix --seconds 60 scalar_multiply").start()?;
    let pids = format!("-p {},{}", wide.pid(), narrow.pid());
    scratch.shell(&format!("$simdtop record --dir history -F 499 --duration 0.5 {pids}")).text()?;
    for (command, list) in [
        (format!("-n 1 -d 0.3 {pids}"), "processes"),
        (format!("profile --duration 0.3 {pids}"), "threads"),
        ("replay --dir history".into(), "processes"),
        ("report --dir history".into(), "rows"),
    ] {
        for (flag, expected) in [("-w", 1), ("--wide", 1), ("--width v256", 1), ("--width 512", 0)] {
            let found = scratch.shell(&format!("$simdtop {command} --json {flag}")).json()?;
            ensure!(found[list].as_array().map(Vec::len) == Some(expected), "{command} {flag}: {found}");
        }
    }
    scratch.shell("$simdtop report --dir history -w v512 --count 3").text()?;
    for command in [
        &format!("profile -n 1 --duration 0.3 {pids}"),
        "mix -n 1 true",
        "time -n 1 exit _exit -- true",
        "report -n 0 --dir history",
    ] {
        let text = scratch.shell(&format!("$simdtop {command} 2>&1")).text()?;
        ensure!(text.contains("more: see --top"), "{command}: {text}");
    }
    Ok(())
}

/// lib.rs declares the folders in groups, with a blank line between.
fn folders_depend_one_way() -> Result<()> {
    let (library, mut above) = (std::fs::read_to_string(source("monitor/src/lib.rs"))?, Vec::new());
    let folders_of = |group: &str| -> Vec<String> {
        group
            .lines()
            .filter_map(|line| line.strip_prefix("pub mod ")?.strip_suffix(';').map(Into::into))
            .collect()
    };
    let all = folders_of(&library);
    for group in library.split("\n\n").map(folders_of) {
        for folder in &group {
            let text = shell("find \"$0\" -name '*.rs' -exec cat {} +")
                .arg(source("monitor/src").join(folder))
                .text()?;
            for rest in text.split("crate::").skip(1) {
                let paths = if rest.starts_with('{') {
                    rest.split(';').next().unwrap_or(rest)
                } else {
                    rest.split("::").next().unwrap_or(rest)
                };
                let mut depth = 0;
                for part in paths.split_inclusive(['{', '}', ',']) {
                    let first = part.trim().split("::").next().unwrap_or_default();
                    let is_barred = all.iter().any(|name| name == first)
                        && first != folder
                        && !above.iter().any(|name| name == first);
                    ensure!(depth > 1 || !is_barred, "{folder} uses {first}");
                    depth += i32::from(part.ends_with('{')) - i32::from(part.ends_with('}'));
                }
            }
        }
        above.extend(group);
    }
    ensure!(above.len() > 15, "{above:?}");
    Ok(())
}
