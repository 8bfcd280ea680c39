//! Closing a file can hang as well.

use super::{Job, POOL, Resource};

/// Holds a descriptor, and has the pool close it.
pub struct Closing<T: Send + 'static> {
    resource: Resource,
    /// Taken only by `drop`.
    value: Option<T>,
}

impl<T: Send + 'static> Closing<T> {
    pub fn new(resource: Resource, value: T) -> Self {
        Self { resource, value: Some(value) }
    }
}

impl<T: Send + 'static> std::ops::Deref for Closing<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("it is there until it is dropped")
    }
}

impl<T: Send + 'static> Drop for Closing<T> {
    fn drop(&mut self) {
        let value = self.value.take();
        let _ = POOL.submit(self.resource, Job::new(None, move || drop(value)), false);
    }
}
