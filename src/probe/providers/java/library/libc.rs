//! The C library's functions, and memory and a lock that are made of them.

use core::cell::UnsafeCell;
use core::ffi::{c_char, c_int};

pub const EINTR: c_int = 4;

unsafe extern "C" {
    pub safe fn malloc(size: usize) -> *mut u8;
    pub fn free(memory: *mut u8);
    pub fn snprintf(to: *mut u8, size: usize, format: *const c_char, ...) -> c_int;
    pub fn strtod(text: *const u8, end: *mut *mut u8) -> f64;
    pub safe fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    pub fn connect(socket: c_int, address: *const u8, length: u32) -> c_int;
    pub fn setsockopt(socket: c_int, level: c_int, name: c_int, value: *const i64, length: u32) -> c_int;
    pub fn send(socket: c_int, bytes: *const u8, length: usize, flags: c_int) -> isize;
    pub fn recv(socket: c_int, bytes: *mut u8, length: usize, flags: c_int) -> isize;
    pub safe fn shutdown(socket: c_int, how: c_int) -> c_int;
    pub fn close(socket: c_int) -> c_int;
    pub safe fn getpid() -> c_int;
    pub safe fn usleep(microseconds: u32) -> c_int;
    pub safe fn __errno_location() -> &'static c_int;
    fn pthread_mutex_lock(mutex: *mut [u64; 8]) -> c_int;
    fn pthread_mutex_unlock(mutex: *mut [u64; 8]) -> c_int;
}

/// Bytes on the heap.
pub struct Buffer(*mut u8, usize);

impl Buffer {
    pub fn new(length: usize) -> Option<Buffer> {
        let memory = malloc(length.max(1));
        (!memory.is_null()).then(|| Buffer(memory, length))
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: it owns this many bytes.
        unsafe { core::slice::from_raw_parts(self.0, self.1) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { core::slice::from_raw_parts_mut(self.0, self.1) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it came from `malloc`.
        unsafe { free(self.0) }
    }
}

pub struct Mutex<T>(UnsafeCell<[u64; 8]>, UnsafeCell<T>);

// SAFETY: the value is reached only under the lock.
unsafe impl<T> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Mutex<T> {
        Mutex(UnsafeCell::new([0; 8]), UnsafeCell::new(value))
    }

    /// `work` must not run Java code, which could come back here.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: zeroes are an unlocked mutex in glibc and in musl, and it makes the reference the only one.
        unsafe {
            pthread_mutex_lock(self.0.get());
            let result = work(&mut *self.1.get());
            pthread_mutex_unlock(self.0.get());
            result
        }
    }
}
