//! The `verirow` command.

/// We use mimalloc because the memory budget relies on freed memory returning to the OS. glibc's allocator keeps it for
/// the thread that freed it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
    verirow::run()
}
