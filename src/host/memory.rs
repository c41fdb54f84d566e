//! Keeps the process's resident memory small.

/// Gives the kernel back what a burst of work has left free in the heap. glibc would keep it.
pub fn release() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    // SAFETY: malloc_trim takes no pointer, and touches only memory that is free.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
