//! `trap` on a command.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use simdtop_tests::{Run, Scratch, eventually, need_avx2};

tests![
    each_site_that_runs_is_reported_once,
    libraries_are_chosen_and_grouped,
    first_stop_and_fail,
    an_older_cpu_is_posed_as,
    the_write_that_left_the_uppers_dirty_is_named,
    hostile_names_and_low_limits,
    an_intrinsic_has_the_line_that_uses_it,
];

pub fn strays() -> Result<Scratch> {
    need_avx2()?;
    Scratch::with(
        "cc -g -O1 $programs/strays.c -o strays; cc -DPLUGIN -shared -fPIC $programs/strays.c -o plugin.so",
    )
}

fn trap(scratch: &Scratch, arguments: &str) -> Result<Vec<Value>> {
    scratch
        .shell(&format!("$simdtop trap --json {arguments} -- ./strays 2>&1 >/dev/null | grep '^{{' || true"))
        .json_lines()
}

pub fn functions(sites: &[Value]) -> Vec<&str> {
    sites.iter().map(|site| site["function"].as_str().unwrap_or("-")).collect()
}

fn each_site_that_runs_is_reported_once() -> Result<()> {
    let scratch = strays()?;
    let sites = trap(&scratch, "vpsadbw")?;
    ensure!(
        functions(&sites) == ["in_constructor", "in_thread", "in_child", "in_plugin", "-", "if_avx2"],
        "{sites:?}"
    );
    ensure!(
        sites[1]["pid"] == sites[0]["pid"]
            && sites[1]["tid"] != sites[1]["pid"]
            && sites[2]["pid"] != sites[0]["pid"]
    );
    ensure!(
        sites[4]["object"].is_null()
            && sites[5]["stack"][1]["function"] == "main"
            && sites[5]["line"].is_u64(),
        "{}",
        sites[5]
    );
    ensure!(
        sites[3]["stack"].to_string().contains("\"main\"") && sites[3]["features"][0] == "avx2",
        "{}",
        sites[3]
    );
    let address = sites[5]["address"].as_str().context("no address")?;
    scratch.shell(&format!("objdump -d strays | grep ' {address}:.*vpsadbw'")).text()?;
    ensure!(trap(&scratch, "cpuid --only ld-linux")?.len() > 3);
    Ok(())
}

fn libraries_are_chosen_and_grouped() -> Result<()> {
    let scratch = strays()?;
    ensure!(functions(&trap(&scratch, "v256 --only 'plug*'")?) == ["in_plugin"]);
    ensure!(
        functions(&trap(&scratch, "v256+ --exclude libc,ld-linux --exclude ./strays")?) == ["in_plugin", "-"]
    );
    let text = scratch.shell("$simdtop trap v256 ./strays").fails_with(3)?;
    let (own, runtime) = text
        .split_once("In the program")
        .and_then(|(_, summary)| summary.split_once("In the C library"))
        .context(text.clone())?;
    ensure!(own.contains("plugin.so") && !own.contains("libc.so") && runtime.contains("libc.so"), "{text}");
    Ok(())
}

fn first_stop_and_fail() -> Result<()> {
    let scratch = strays()?;
    ensure!(scratch.shell("$simdtop trap vpsadbw --first ./strays").text()?.is_empty());
    ensure!(trap(&scratch, "vpsadbw --first")?.len() == 1);
    scratch.shell("$simdtop trap vpsadbw --fail ./strays").fails_with(1)?;
    ensure!(scratch.shell("$simdtop trap fma4 --fail ./strays").fails_with(3)?.contains("No fma4"));
    let site =
        scratch.shell("$simdtop trap vpaddd --stop -o hit.json ./strays >out 2>&1; cat hit.json").json()?;
    let pid = &site["pid"];
    eventually("the stop", || {
        Ok(std::fs::read_to_string(format!("/proc/{pid}/stat"))?.contains(") T ").then_some(()))
    })?;
    let place = std::fs::read_to_string(format!("/proc/{pid}/syscall"))?;
    scratch.shell(&format!("kill -CONT {pid}")).text()?;
    let address = site["address"].as_str().context("no address")?;
    ensure!(place.trim().ends_with(&address[address.len() - 3..]), "{place} against {address}");
    eventually("the rest of the run", || {
        Ok((std::fs::read_to_string(scratch.path("out"))?.ends_with("done\n")).then_some(()))
    })
}

fn an_older_cpu_is_posed_as() -> Result<()> {
    let scratch = strays()?;
    for cpu in ["x86-64-v2", "nehalem", "sandybridge", "bdver2"] {
        let sites = trap(&scratch, &format!("beyond:{cpu}"))?;
        let is_chosen =
            |site: &Value| site["function"] == "if_avx2" || site["object"].to_string().contains("/lib");
        ensure!(
            functions(&sites).contains(&"in_thread") && !sites.iter().any(is_chosen),
            "{cpu}: {:?}",
            functions(&sites)
        );
    }
    let mix = scratch.shell("$simdtop mix --json --as core2 sort /etc/passwd 2>&1 >/dev/null").json()?;
    ensure!(
        mix["width"]["v256"] == 0
            && mix["features"]["sse4_2"].is_null()
            && mix["mnemonics"]["cpuid"].as_u64() > Some(3)
    );
    Ok(())
}

fn the_write_that_left_the_uppers_dirty_is_named() -> Result<()> {
    let sites = trap(&strays()?, "dirty-upper")?;
    ensure!(
        functions(&sites) == ["leaks"]
            && sites[0]["stack"][0]["function"] == "suffers"
            && sites[0]["victim"] == "addps xmm2,xmm2",
        "{sites:?}"
    );
    Ok(())
}

fn hostile_names_and_low_limits() -> Result<()> {
    need_avx2()?;
    let scratch = Scratch::with(
        r#"name=$(printf 'ev\033[2Jil\377')
        cc -c $programs/exports.s; objcopy --redefine-sym "leaks_avx2=$name" exports.o
        echo 'void f(void *) __asm__("g"); int main() { char room[32]; f(room); }' | cc -c -xc - -o main.o
        objcopy --redefine-sym "g=$name" main.o; cc main.o exports.o -o "p$name""#,
    )?;
    for command in
        ["scan", "mix --top 9999", "trap v256", "time 'ev*' --", "time libz:f --", "explain 1 --file"]
    {
        let text = scratch.shell(&format!("$simdtop {command} ./pev* 2>&1 || true")).text()?;
        ensure!(text.contains("ev?[2Jil") && !text.contains('\x1b'), "{command}: {text}");
    }
    for limit in ["-v 200000", "-f 1000"] {
        let errors =
            scratch.shell(&format!("ulimit {limit}; $simdtop trap v512 --fail true")).fails_with(2)?;
        ensure!(errors.contains("was not followed"), "{errors}");
    }
    ensure!(scratch.shell("ulimit -n 16; $simdtop time main -- true").fails_with(2)?.contains("open files"));
    ensure!(scratch.shell("$simdtop mix -o /dev/full true").fails_with(2)?.contains("/dev/full: No space"));
    Ok(())
}

fn an_intrinsic_has_the_line_that_uses_it() -> Result<()> {
    need_avx2()?;
    let scratch = Scratch::with(
        r"printf '#include <immintrin.h>\nvolatile __m256i v;\nint main() {\nv = _mm256_sad_epu8(v, v);\n}' >own.c; cc -g -O2 -mavx2 own.c -o own",
    )?;
    let text = scratch.shell("$simdtop trap vpsadbw ./own 2>&1").text()?;
    ensure!(text.contains("at own.c:4"), "{text}");
    Ok(())
}
