//! The memory that the allocator holds.

/// Gives free memory back to the kernel. glibc would keep, in each thread's arena, the most that any statement took.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes only an integer, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// For a short run. glibc would grow a thread's arena by a system call for every few pages, and map each large block anew.
pub fn grow_in_large_steps() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the calls take only integers, and may be made at any time.
    unsafe {
        libc::mallopt(libc::M_TOP_PAD, 8 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 8 << 20);
    }
}

/// For a long session. The end of a thread's arena is given back only past a threshold, which glibc raises to 64 MiB.
pub fn keep_little_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the calls take only integers, and may be made at any time.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
    }
}
