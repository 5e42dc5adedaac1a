//! Builds the kernel programs. The object is committed, so that users need only stable Rust.

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use std::path::{Path, PathBuf};
use xshell::{Cmd, Shell, cmd};

use crate::tools;

const OBJECT: &str = "monitor/bpf/simdtop.bpf.o";
const SOURCE_HASH: &str = "monitor/bpf/sources.sha256";
const LINKER_VERSION: &str = "0.13.0";

pub fn build(sh: &Shell, check: bool) -> Result<()> {
    cargo(sh, "build")?.run()?;
    let built = tools::target_dir(sh).join("bpfel-unknown-none/bpf/simdtop-kernel");
    let stripped = built.with_extension("o");
    // BTF stays. DWARF would be most of the file.
    let llvm = rustc_fact(sh, "LLVM version")?;
    let strip = format!("llvm-strip-{}", major(&llvm));
    cmd!(sh, "{strip} --strip-debug -o {stripped} {built}").run()?;
    if check {
        return check_source_hash(sh);
    }
    sh.write_file(OBJECT, sh.read_binary_file(stripped)?)?;
    Ok(sh.write_file(SOURCE_HASH, source_hash(sh)?)?)
}

pub fn lint(sh: &Shell) -> Result<()> {
    Ok(cargo(sh, "clippy")?.args(["--", "-D", "warnings"]).run()?)
}

pub fn check_source_hash(sh: &Shell) -> Result<()> {
    ensure!(
        sh.read_file(SOURCE_HASH)? == source_hash(sh)?,
        "{OBJECT} was not built from these sources: run `cargo xtask build-ebpf`"
    );
    Ok(())
}

fn source_hash(sh: &Shell) -> Result<String> {
    let mut hash = Sha256::new();
    let mut pending = vec![PathBuf::from("monitor-ebpf")];
    while let Some(path) = pending.pop() {
        if sh.current_dir().join(&path).is_dir() {
            pending.extend(sh.read_dir(path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs" || extension == "toml") {
            hash.update(sh.read_binary_file(path)?);
        }
    }
    Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect::<String>() + "\n")
}

fn cargo<'a>(sh: &'a Shell, verb: &str) -> Result<Cmd<'a>> {
    let library = standard_library(sh)?;
    let cargo_home = PathBuf::from(sh.var("CARGO_HOME")?);
    let mut flags = vec![
        r#"--cfg=bpf_target_arch="x86_64""#.to_owned(),
        format!("-Clinker={}", linker(sh)?.display()),
        "-Clink-arg=--btf".to_owned(),
        format!("--remap-path-prefix={}=library", library.display()),
        format!("--remap-path-prefix={}=.", sh.current_dir().canonicalize()?.display()),
    ];
    // Each registry's folder is named after its host, so it goes too.
    for registry in sh.read_dir(cargo_home.join("registry/src"))? {
        flags.push(format!("--remap-path-prefix={}=crates", registry.display()));
    }
    Ok(cmd!(
        sh,
        "cargo {verb} --locked --package simdtop-ebpf --features kernel --profile bpf
         --target bpfel-unknown-none -Z build-std=core"
    )
    .env("RUSTC_BOOTSTRAP", "1")
    .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
    .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
}

fn rustc_fact(sh: &Shell, name: &str) -> Result<String> {
    let facts = cmd!(sh, "rustc -vV").read()?;
    let value = facts.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    Ok(value.with_context(|| format!("`rustc -vV` gives no {name}"))?.to_owned())
}

fn major(version: &str) -> &str {
    version.split('.').next().unwrap_or(version)
}

/// The source of `core`: the BPF target has no prebuilt one.
fn standard_library(sh: &Shell) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let from_rustup = Path::new(&cmd!(sh, "rustc --print sysroot").read()?).join(LIBRARY);
    if from_rustup.exists() {
        Ok(from_rustup)
    } else if tools::has(sh, "micromamba") {
        Ok(tools::conda(sh, &format!("rust-src={}", rustc_fact(sh, "release")?))?.join(LIBRARY))
    } else {
        cmd!(sh, "rustup component add rust-src").run()?;
        Ok(from_rustup)
    }
}

/// bpf-linker, on the LLVM that can read this rustc's bitcode.
fn linker(sh: &Shell) -> Result<PathBuf> {
    let llvm = format!("llvm-{}", major(&rustc_fact(sh, "LLVM version")?));
    tools::apt(sh, &[&llvm, &format!("{llvm}-dev")])?;
    let root = tools::cache_dir()?.join(format!("bpf-linker-{LINKER_VERSION}-{llvm}"));
    let linker = root.join("bin/bpf-linker");
    if !linker.exists() {
        let llvm_bin = sh.cmd(llvm.replace("llvm", "llvm-config")).arg("--bindir").read()?;
        cmd!(
            sh,
            "cargo install bpf-linker --version {LINKER_VERSION} --locked --root {root}
             --no-default-features --features {llvm}"
        )
        .env("PATH", format!("{llvm_bin}:{}", sh.var("PATH")?))
        .run()?;
    }
    Ok(linker)
}
