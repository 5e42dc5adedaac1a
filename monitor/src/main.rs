fn main() -> std::process::ExitCode {
    simdtop::cli::main()
}
