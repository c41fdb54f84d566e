//! This program has only a node's commands. Packages install it on a node as `sluice`.

fn main() -> std::process::ExitCode {
    sluice_node::main()
}
