//! The `verirow-loadtest` command.

fn main() -> std::process::ExitCode {
    verirow_loadtest::run_with(std::env::args_os().collect())
}
