//! The `verirow` command.

fn main() -> std::process::ExitCode {
    verirow::run()
}
