//! Tunes glibc's allocator for a process that holds many connections.

/// Each thread would get a heap of its own, and keep whatever a burst of handshakes or writes had left free in it.
/// This must come before any thread starts.
pub fn share_between_threads() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    // SAFETY: mallopt takes no pointer, and changes only where later allocations are made.
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
    }
}
