//! A growable array whose growth can fail.

use crate::control::api;
use crate::protocol::Object;

pub struct List<T> {
    start: Object,
    length: usize,
    capacity: usize,
    items: core::marker::PhantomData<T>,
}

impl<T> List<T> {
    pub const fn new() -> Self {
        List { start: Object::NULL, length: 0, capacity: 0, items: core::marker::PhantomData }
    }

    #[must_use]
    pub fn push(&mut self, item: T) -> Option<()> {
        if self.length == self.capacity {
            let capacity = (2 * self.capacity).max(4);
            self.start = (api().realloc)(self.start, capacity.checked_mul(size_of::<T>())?).some()?;
            self.capacity = capacity;
        }
        self.start.write((self.length * size_of::<T>()) as u64, item);
        self.length += 1;
        Some(())
    }

    #[inline(always)]
    fn raw(&self) -> *mut [T] {
        let start = self.start.some().map_or(core::ptr::dangling_mut(), |start| start.0 as *mut T);
        core::ptr::slice_from_raw_parts_mut(start, self.length)
    }
}

impl<T> core::ops::Deref for List<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: this many have been written.
        unsafe { &*self.raw() }
    }
}

impl<T> core::ops::DerefMut for List<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: this many have been written.
        unsafe { &mut *self.raw() }
    }
}

impl<T> Drop for List<T> {
    fn drop(&mut self) {
        // SAFETY: this many have been written, and none is used again.
        unsafe { self.raw().drop_in_place() };
        (api().free)(self.start);
    }
}
