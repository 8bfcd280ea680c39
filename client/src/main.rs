fn main() -> std::process::ExitCode {
    perfctl::main()
}
