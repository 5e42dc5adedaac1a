//! `mix` and `trap -- CMD`, beside native runs and cachegrind.

use anyhow::Result;
use simdtop_tests::{Scratch, need_program};

use crate::{Results, race};

const WORDS: &str = r#"
import collections, json, re
for round in range(ROUNDS):
    counts = collections.Counter()
    for number in range(10000):
        counts[re.sub("[13]", "x", str(number * round))[:3]] += sum(n * n for n in range(number % 30))
    json.loads(json.dumps(sorted(counts.items())))
"#;

pub fn run(results: &mut Results) -> Result<()> {
    need_program("valgrind")?;
    let scratch = Scratch::with("head -c 90000000 /usr/lib/x86_64-linux-gnu/libLLVM-15.so.1 >input")?;
    std::fs::write(scratch.path("words.py"), WORDS.replace("ROUNDS", "250"))?;
    for (name, command, limit) in
        [("gzip", "gzip -c input", 2.0), ("Python", "/usr/bin/python3 words.py", 4.0)]
    {
        let [native, counted] = race(&scratch, 3, [command, &format!("$simdtop mix -o mix.json {command}")])?;
        let [peer] = race(
            &scratch,
            1,
            [&format!("valgrind -q --tool=cachegrind --cache-sim=no {command} 2>/dev/null")],
        )?;
        results.note(&format!("{name}: native"), native.0, "s");
        results.at_most("under mix", counted.0 / native.0, limit, "x");
        results.note("under cachegrind, counting only", peer.0 / native.0, "x");
    }
    let [numpy, nothing] = race(
        &scratch,
        5,
        ["$simdtop trap v512 -o hits python3 -c 'import numpy'", "$simdtop trap v512 -o hits true"],
    )?;
    results.at_most("import numpy under trap v512", numpy.0, 3.0, "s");
    results.at_most("true under trap v512", nothing.0, 0.1, "s");
    for threads in [1000, 10_000] {
        let [native, counted] = race(
            &scratch,
            1,
            [
                &format!("$workload crowd {threads}"),
                &format!("$simdtop mix -o mix.json $workload crowd {threads}"),
            ],
        )?;
        results.note(
            &format!("added by mix to {threads} threads, all alive at once"),
            counted.0 - native.0,
            "s",
        );
        results.note("  natively", native.0, "s");
    }
    Ok(())
}
