//! This program has every command.

fn main() -> std::process::ExitCode {
    sluice_cli::main()
}
