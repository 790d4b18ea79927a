//! The `verirow` command.

/// The memory budget counts on freed memory going back to the system. glibc keeps it for the thread that freed it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
    verirow::run()
}
