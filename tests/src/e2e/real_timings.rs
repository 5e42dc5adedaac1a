//! `time` on what other linkers and compilers make.

use anyhow::{Result, ensure};
use simdtop_tests::{Run, Scratch, need, need_program};

use crate::time::time;

tests![semaphores_work_with_each_linker, stripped_go_with_an_external_linker, and_with_a_recent_go];

fn semaphores_work_with_each_linker() -> Result<()> {
    need_program("ld.lld")?;
    let source = r#"volatile unsigned short shop_pass_semaphore __attribute__((section(".probes")));
        void work() { for (int i = 0; i < 51; i++) if (shop_pass_semaphore) STAP_PROBE(shop, pass); }"#;
    for linker in ["bfd", "lld"] {
        let flags = format!("-fuse-ld={linker} -D_SDT_HAS_SEMAPHORES -include sys/sdt.h");
        let scratch = Scratch::with(&format!(
            r#"echo '{source}' >work.c; echo 'void work(); int main() {{ work(); }}' >main.c
            cc {flags} work.c main.c -o whole; cc {flags} -shared -fPIC work.c -o libwork.so
            echo 'int main() {{ ((void (*)())dlsym(dlopen("./libwork.so", RTLD_NOW), "work"))(); }}' | cc -include dlfcn.h -xc - -o opens"#
        ))?;
        for program in ["whole", "opens"] {
            let part =
                &time(&scratch, &format!("usdt:shop:pass..usdt:shop:pass -- ./{program}"))?["functions"][0];
            ensure!(part["calls"] == 51, "{linker} {program}: {part}");
        }
    }
    Ok(())
}

/// Go's code then starts after the C runtime's, and a probe by the wrong start lands within an instruction.
fn is_timed_unharmed(go: &str) -> Result<()> {
    need_program("ld.lld")?;
    for (mode, linker) in [("exe", "bfd"), ("pie", "bfd"), ("pie", "lld")] {
        let scratch = Scratch::with(&format!(
            r#"cp $programs/naps.go .; printf 'package main\nimport "C"\n' >c.go
            CC=gcc CGO_ENABLED=1 GOCACHE=${{SIMDTOP_TOOLS:-$PWD}}/go {go} build -o naps -buildmode={mode} -ldflags='-s -w -extldflags -fuse-ld={linker}' naps.go c.go"#
        ))?;
        let times = time(&scratch, "main.nap 'runtime.mallocgc*' -- ./naps")?;
        let is_right = |part: &serde_json::Value| part["function"] == "main.nap" && part["calls"] == 40;
        ensure!(
            times["functions"].as_array().is_some_and(|parts| parts.iter().any(is_right)),
            "{mode} {linker}: {times}"
        );
        ensure!(scratch.shell("cat out").text()? == "4000\n", "{mode} {linker}");
    }
    Ok(())
}

fn stripped_go_with_an_external_linker() -> Result<()> {
    need_program("go").and_then(|()| is_timed_unharmed("go"))
}

fn and_with_a_recent_go() -> Result<()> {
    let go = std::env::var("SIMDTOP_TOOLS").unwrap_or_default() + "/go-1.26/go/bin/go";
    need(std::fs::exists(&go)?, "Go 1.26 is not installed").and_then(|()| is_timed_unharmed(&go))
}
