//! The program with every command.

fn main() -> std::process::ExitCode {
    sluice_cli::main()
}
