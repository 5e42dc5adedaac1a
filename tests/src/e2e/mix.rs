//! `mix`, and the translator under it.

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::{Value, json};
use simdtop_tests::{Run, Scratch, eventually, need_avx2};

tests![
    an_assembly_program_has_its_known_total,
    real_programs_count_as_single_steps_do,
    awkward_programs_behave_as_they_do_natively,
    threads_signals_and_crashes_keep_counts_exact,
    what_cannot_be_followed_is_said,
    an_interrupt_gives_a_report_and_our_death_leaves_nothing,
    an_ordinary_user_can_count,
    two_results_are_compared,
];

const BUILD: &str = "cc -O2 $programs/awkward.c -o dynamic; cc -O2 -static $programs/awkward.c -o static";

/// Checks that the output and the status are those of a native run.
pub fn mix(scratch: &Scratch, command: &str) -> Result<Value> {
    let run = |prefix: &str| {
        scratch.shell(&format!("ulimit -c 0; {prefix} {command} 2>errors || echo status $?")).text()
    };
    let (native, counted) = (run("")?, run("timeout --foreground -s KILL 600 $simdtop mix -o mix.json --")?);
    ensure!(
        native == counted,
        "{command}: {native} became {counted}{}",
        std::fs::read_to_string(scratch.path("errors"))?
    );
    Ok(serde_json::from_slice(&std::fs::read(scratch.path("mix.json"))?)?)
}

fn in_function(mix: &Value, name: &str) -> Option<u64> {
    mix["functions"].as_array()?.iter().find(|row| row["function"] == name)?["instructions"].as_u64()
}

fn an_assembly_program_has_its_known_total() -> Result<()> {
    need_avx2()?;
    let scratch = Scratch::with(
        "cc -nostdlib -static $programs/counted.s -o low; cc -nostdlib -pie $programs/counted.s -static-pie -o high",
    )?;
    for program in ["./low", "./high"] {
        let mix = mix(&scratch, program)?;
        ensure!(
            mix["exact"] == true && mix["instructions"] == 14_046,
            "{} {}",
            mix["instructions"],
            mix["gaps"]
        );
        ensure!(mix["memory"] == json!({"read": 5004, "write": 5005, "any": 8009}), "{}", mix["memory"]);
        ensure!(
            mix["width"]["v256"] == 1000
                && mix["features"]["avx2"] == 1000
                && mix["categories"]["call"] == 2000
        );
        ensure!(
            mix["mnemonics"]["stosb"] == 1
                && mix["mnemonics"]["loop"] == 10
                && in_function(&mix, "leaf") == Some(1000)
        );
    }
    Ok(())
}

fn real_programs_count_as_single_steps_do() -> Result<()> {
    let scratch = Scratch::with(&format!("{BUILD}; echo b a c >text"))?;
    for command in ["./static stack", "./static generated", "/usr/bin/sha256sum text"] {
        // Addresses decide how some loops run, so they must not be random.
        let fixed = "taskset 1 env -i setarch -R";
        let stepped = scratch.shell(&format!("{fixed} $workload step {command} 2>&1 >/dev/null")).json()?;
        let counted = scratch
            .shell(&format!("{fixed} $simdtop mix --json {command} 2>&1 >/dev/null || true"))
            .json()?;
        ensure!(
            counted["instructions"] == stepped,
            "{command}: {} against {stepped}",
            counted["instructions"]
        );
    }
    Ok(())
}

fn awkward_programs_behave_as_they_do_natively() -> Result<()> {
    let scratch = Scratch::with(&format!("{BUILD}; c++ -O2 $programs/throws.cc -o throws"))?;
    let cases = [
        "abandon",
        "faults",
        "waits",
        "family",
        "exec",
        "generated",
        "stack",
        "timers",
        "writes",
        "timeouts",
        "resumes",
        "ticks",
    ];
    let commands =
        cases.iter().flat_map(|case| ["dynamic", "static"].map(|program| format!("./{program} {case}")));
    for command in commands
        .chain(["./throws", "sh -c 'seq 1000 | sort -r | xz | cksum; kill -USR1 $$'"].map(String::from))
    {
        let mix = mix(&scratch, &command)?;
        ensure!(mix["exact"] == true, "{command}: {}", mix["gaps"]);
    }
    Ok(())
}

fn threads_signals_and_crashes_keep_counts_exact() -> Result<()> {
    let scratch = Scratch::with(BUILD)?;
    for (case, expected) in [
        ("threads", 40 * 3_000_002),
        ("storm", 150_000_002),
        ("floods", 10 * 3_000_002),
        ("crash", 3002),
        ("family", 3002),
    ] {
        let mix = mix(&scratch, &format!("./dynamic {case}"))?;
        ensure!(
            mix["exact"] == true && in_function(&mix, "spin") == Some(expected),
            "{case}: {:?}",
            in_function(&mix, "spin")
        );
    }
    Ok(())
}

fn what_cannot_be_followed_is_said() -> Result<()> {
    let scratch = Scratch::with(&format!(
        "{BUILD}; printf '.globl _start\n_start: mov $1, %%eax; mov $4, %%ebx; int $0x80\n' | as --32 -o old.o; ld -m elf_i386 old.o -o old"
    ))?;
    let segment = mix(&scratch, "./dynamic segment")?;
    ensure!(
        segment["exact"] == false && segment["gaps"].to_string().contains("GS register"),
        "{}",
        segment["gaps"]
    );
    // The duration holds for a process that was let go, too.
    scratch.shell("timeout -s KILL 20 $simdtop mix --duration 0.3 ./dynamic segment sleep").text()?;
    ensure!(scratch.shell("$simdtop mix ./absent").fails_with(127)?.contains("cannot start"));
    scratch.shell("$simdtop mix ./old.o").fails_with(126)?;
    simdtop_tests::need(
        scratch.shell("./old").output()?.status.code() == Some(4),
        "the kernel runs no 32-bit programs",
    )?;
    ensure!(scratch.shell("$simdtop mix ./old").fails_with(2)?.contains("32-bit"));
    ensure!(mix(&scratch, "sh -c ./old")?["exact"] == false);
    Ok(())
}

fn an_interrupt_gives_a_report_and_our_death_leaves_nothing() -> Result<()> {
    let scratch = Scratch::new()?;
    for signal in [Signal::INT, Signal::KILL] {
        let mut running =
            scratch.shell("exec $simdtop mix -o mix.json sh -c 'echo $$; while :; do :; done'").start()?;
        let child = running.line()?;
        running.signal(signal)?;
        let status = running.child.wait()?;
        let is_gone = || {
            std::fs::read_to_string(format!("/proc/{child}/stat")).map_or(true, |stat| stat.contains(") Z "))
        };
        eventually("the command's end", || Ok(is_gone().then_some(())))?;
        let mix: Value = serde_json::from_slice(&std::fs::read(scratch.path("mix.json"))?)?;
        ensure!(
            signal == Signal::KILL
                || status.code() == Some(130)
                    && mix["exact"] == true
                    && mix["instructions"].as_u64() > Some(1000)
        );
    }
    Ok(())
}

fn an_ordinary_user_can_count() -> Result<()> {
    let scratch = Scratch::with("chmod 755 .; cp $simdtop .")?;
    let mix = scratch.shell("setpriv --reuid 65534 --regid 65534 --clear-groups ./simdtop mix --json sh -c 'ls | cat >/dev/null' 2>&1").json()?;
    ensure!(
        mix["exact"] == true
            && mix["processes"]
                .as_array()
                .context("no processes")?
                .iter()
                .any(|process| process["name"] == "cat")
    );
    Ok(())
}

fn two_results_are_compared() -> Result<()> {
    let scratch = Scratch::with(&format!(
        "{BUILD}; for case in crash threads; do $simdtop mix -o $case.json ./static $case || true; done"
    ))?;
    let text = scratch.shell("$simdtop mix --compare crash.json threads.json").text()?;
    ensure!(
        text.lines().any(|line| line.split_whitespace().take(3).eq(["3,002", "120,000,080", "+119,997,078"])
            && line.ends_with("spin")),
        "{text}"
    );
    ensure!(
        scratch
            .shell("$simdtop mix --compare crash.json /etc/passwd")
            .fails_with(2)?
            .contains("not a saved mix")
    );
    Ok(())
}
