fn main() -> std::process::ExitCode {
    kdedup::main()
}
