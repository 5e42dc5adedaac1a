//! Loads a perf-event program under lockdown=confidentiality.
//!
//! That setting removes `bpf_probe_read_kernel`. aya takes this for a very old kernel, and turns our
//! reads of user memory, which are still allowed, into a helper that is not. So the program is
//! linked here, against the maps that aya has made.

use anyhow::{Context, Result};
use aya::{Ebpf, maps::Map};
use aya_obj::{
    Object,
    generated::{bpf_attr, bpf_cmd, bpf_prog_type},
};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

pub fn load_perf_program(object: &[u8], ebpf: &Ebpf, name: &str) -> Result<OwnedFd> {
    let mut object = Object::parse(object)?;
    let maps = std::mem::take(&mut object.maps);
    let descriptor = |name: &str| match ebpf.map(name)? {
        Map::Array(map) | Map::PerCpuArray(map) | Map::PerfEventArray(map) | Map::RingBuf(map) => {
            Some(map.fd().as_fd().as_raw_fd())
        }
        _ => None,
    };
    let text_sections = object.functions.keys().map(|(section, _)| *section).collect();
    object.relocate_maps(
        maps.iter().filter_map(|(name, map)| Some((name.as_str(), descriptor(name)?, map))),
        &text_sections,
    )?;
    object.relocate_calls(&text_sections)?;
    let function =
        object.programs.get(name).and_then(|program| object.functions.get(&program.function_key()));
    let instructions = &function.context("no such program")?.instructions;
    // SAFETY: all zeros is a valid `bpf_attr`, the instructions and the licence outlive the call,
    // and a result that is not negative is a new descriptor.
    unsafe {
        let mut attributes: bpf_attr = std::mem::zeroed();
        let load = &mut attributes.__bindgen_anon_3;
        load.prog_type = bpf_prog_type::BPF_PROG_TYPE_PERF_EVENT as u32;
        (load.insns, load.insn_cnt) = (instructions.as_ptr() as u64, instructions.len() as u32);
        load.license = object.license.as_ptr() as u64;
        match libc::syscall(
            libc::SYS_bpf,
            bpf_cmd::BPF_PROG_LOAD,
            &raw const attributes,
            size_of::<bpf_attr>(),
        ) {
            ..0 => Err(std::io::Error::last_os_error().into()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32)),
        }
    }
}
