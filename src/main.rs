fn main() -> std::process::ExitCode {
    masterline::cli::main()
}
