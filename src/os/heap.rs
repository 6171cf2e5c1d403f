//! Has the allocator give freed memory back to the system.
//!
//! glibc does so by itself only at the top of its heap, and less and less after a large block was
//! freed, so a burst would stay resident for good. No crate offers the call in a safe form, which
//! makes its declaration the one exception to the ban on unsafe code.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn release_free_pages() {
    #[expect(
        unsafe_code,
        reason = "the function takes no pointer, and locks what it touches"
    )]
    unsafe extern "C" {
        safe fn malloc_trim(keep: usize) -> std::ffi::c_int;
    }
    malloc_trim(0);
}

/// Other allocators need no asking.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn release_free_pages() {}
