//! `scan` finds what the loader would load, and `scan` and `explain` read what a core file says.

use anyhow::{Result, ensure};
use simdtop_tests::{Run, Scratch, need};

use crate::scan::scan;

tests![
    each_rule_of_the_loader_is_followed,
    a_file_without_sections_never_passes_unread,
    a_core_gives_its_first_fault
];

/// `library BODY FOLDER` builds libbar.so. No CPU since 2015 has XOP, which `bad` uses.
const LIBRARIES: &str = r#"good='' bad='__asm__("vphaddbd %xmm0, %xmm1");'
    library() { mkdir -p "$2"; echo "void bar() { $1 }" | cc -shared -xc - -o "$2/libbar.so"; }
    program() { name=$1; shift; echo 'void bar(); int main() { bar(); }' | cc -xc - -o "$name" -Lgood -lbar "$@"; }
    library "$good" good; library "$bad" bad"#;

fn each_rule_of_the_loader_is_followed() -> Result<()> {
    let scratch = Scratch::with(&format!(
        r#"{LIBRARIES}
        mkdir between; echo 'void bar(); void foo() {{ bar(); }}' | cc -shared -xc - -o between/libfoo.so -Lgood -lbar
        for tags in disable enable; do
            echo 'void foo(); int main() {{ foo(); }}' | cc -xc - -o indirect-$tags -Lbetween -lfoo -Wl,-rpath-link,good,--$tags-new-dtags,-rpath,'$ORIGIN/between:$ORIGIN/bad'
            program direct-$tags -Wl,--$tags-new-dtags,-rpath,'$ORIGIN/good'
        done
        library "$bad" arch/lib64; program by-lib -Wl,-rpath,'${{ORIGIN}}/arch/$LIB'
        library "$good" levels; library "$bad" levels/glibc-hwcaps/x86-64-v3; program by-level -Wl,-rpath,'$ORIGIN/levels'
        library "$bad" image/opt/bar; mkdir -p image/usr/lib image/etc/more; ln -s /opt/bar/libbar.so image/usr/lib/libbar.so; program image/app
        cp -a image listed; rm listed/usr/lib/libbar.so; echo 'include more/*.conf' >listed/etc/ld.so.conf; echo '/opt/bar # ours' >listed/etc/more/bar.conf"#
    ))?;
    for (arguments, verdict, missing) in [
        ("-t v3 indirect-disable", "fails", 0),
        ("-t v3 indirect-enable", "runs", 1),
        ("-t v3 by-lib", "fails", 0),
        ("-t v3 by-level", "fails", 0),
        ("-t v2 by-level", "runs", 0),
        ("-t v3 image", "fails", 0),
        ("-t v3 listed", "fails", 0),
    ] {
        let file = &scan(&scratch, arguments)?[0];
        ensure!(
            file["verdict"] == verdict && file["missing"].as_array().map(Vec::len) == Some(missing),
            "{arguments}: {} {}",
            file["verdict"],
            file["libraries"]
        );
    }
    scratch.shell("LD_LIBRARY_PATH=bad $simdtop scan -t v3 direct-disable").text()?;
    scratch.shell("LD_LIBRARY_PATH=bad $simdtop scan -t v3 direct-enable").fails_with(1).map(drop)
}

fn a_file_without_sections_never_passes_unread() -> Result<()> {
    let scratch = Scratch::with(&format!(
        r#"{LIBRARIES}
        echo '.section .spare,"awx",@nobits; .zero 64; .section .note.GNU-stack' >spare.s; program roomy -xnone spare.s 2>/dev/null
        program app -Wl,-rpath,'$ORIGIN/bad'; cp bad/libbar.so bare.so; objcopy --only-keep-debug app app.debug
        for file in app bare.so; do for at in 40 60; do head -c 4 /dev/zero | dd of=$file bs=1 seek=$at conv=notrunc status=none; done; done"#
    ))?;
    let files = scan(&scratch, "-t v3 app bare.so app.debug roomy")?;
    let verdicts: Vec<_> = files.iter().map(|file| file["verdict"].as_str()).take(4).collect();
    ensure!(verdicts == [Some("fails"), Some("unsure"), None, Some("runs")], "{verdicts:?}");
    Ok(())
}

fn a_core_gives_its_first_fault() -> Result<()> {
    need(
        std::fs::read_to_string("/proc/sys/kernel/core_pattern")?.trim() == "core",
        "core files go elsewhere",
    )?;
    let scratch = Scratch::with(
        r#"cat >crash.c <<'END'
        void handler(int signal) { abort(); }
        void guilty() { __asm__("vphaddbd %xmm0, %xmm1"); }
        int main() {
            int file = memfd_create("jit", 0);
            write(file, "\xc5\xfd\xfe\xc1\xc5\xfd\xfe\xc1\xc5\xf8\x77\xc3", 12);
            mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_SHARED, file, 0);
            signal(SIGILL, handler), guilty();
        }
END
        cc -w -D_GNU_SOURCE -include stdlib.h -include signal.h -include sys/mman.h -include unistd.h crash.c -o crash
        (ulimit -c unlimited; ./crash) 2>/dev/null || mv core* dump"#,
    )?;
    let answer = scratch.shell("$simdtop explain --json dump").json()?;
    ensure!(
        answer["place"]["function"] == "guilty" && answer["diagnosis"]["cause"] == "missing_feature",
        "{answer}"
    );
    let files = scan(&scratch, "dump")?;
    ensure!(
        files.iter().all(|file| file["error"].is_null())
            && files[files.len() - 1]["features"].to_string().contains("avx2")
    );
    for command in ["explain", "scan"] {
        let refusal = scratch.shell(&format!("cp /bin/true crash; $simdtop {command} dump")).fails_with(2)?;
        ensure!(refusal.contains("has been replaced"), "{refusal}");
    }
    Ok(())
}
