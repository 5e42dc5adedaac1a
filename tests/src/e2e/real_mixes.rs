//! Real runtimes under the translator.

use anyhow::{Result, ensure};
use simdtop_tests::{Run, Scratch, need_program};

use crate::mix::mix;

tests![runtimes_give_their_native_results, part_of_cpythons_suite_passes];

fn runtimes_give_their_native_results() -> Result<()> {
    ["go", "node", "java"].into_iter().try_for_each(need_program)?;
    let scratch = Scratch::with(
        r#"export GOCACHE=$PWD/cache; go build $programs/naps.go
        echo 'class Hot { public static void main(String[] a) { long t = 0; for (int i = 0; i < 3000000; i++) { try { String s = i % 1000 == 0 ? null : "" + i; t += s.hashCode(); } catch (NullPointerException e) { t++; } } System.out.println(t); } }' >Hot.java
        javac Hot.java"#,
    )?;
    for (command, generates) in [
        ("./naps", false),
        (
            "python3 -c 'import numpy; a = numpy.arange(250000.0).reshape(500, 500); print((a @ a).sum())'",
            false,
        ),
        (
            "node -e 'let t = 0; for (let i = 0; i < 3e6; i++) t += `${i}`.replace(/1+/, [i]).length; console.log(t)'",
            true,
        ),
        ("java Hot", true),
    ] {
        let mix = mix(&scratch, command)?;
        ensure!(mix["exact"] == true, "{command}: {}", mix["gaps"]);
        ensure!(
            mix["objects"].as_array().into_iter().flatten().any(|row| row["object"].is_null()) == generates,
            "{command}"
        );
    }
    Ok(())
}

fn part_of_cpythons_suite_passes() -> Result<()> {
    let tests = "test_signal test_threading test_fork1 test_mmap test_ctypes test_faulthandler test_math test_re test_zlib test_select test_exceptions";
    let text = Scratch::new()?
        .shell(&format!(
            "timeout -s KILL 400 $simdtop mix -o mix.txt /usr/bin/python3 -m test {tests} 2>&1 | tail -n 30"
        ))
        .text()?;
    ensure!(text.contains("Tests result: SUCCESS"), "{text}");
    Ok(())
}
