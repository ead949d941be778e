//! The memory that the allocator holds.

/// Gives free memory back to the kernel. glibc would keep, in each thread's arena, the most that any statement took.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes only an integer, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}
