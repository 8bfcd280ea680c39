//! A setting of the kernel's that a test changes, in a virtual machine only.

use std::path::PathBuf;

/// It has its old value again when this is dropped.
pub struct Setting {
    file: PathBuf,
    before: String,
}

impl Setting {
    pub fn change(file: impl Into<PathBuf>, value: impl ToString) -> Self {
        assert!(std::env::var_os("IN_A_VM").is_some(), "this is not a test's own virtual machine");
        let file = file.into();
        let before = std::fs::read_to_string(&file).unwrap();
        std::fs::write(&file, value.to_string()).unwrap();
        Self { file, before }
    }

    /// A parameter of one of the modules in `vm/pmu`.
    pub fn of_module(module: &str, parameter: &str, value: impl ToString) -> Self {
        Self::change(format!("/sys/module/{module}/parameters/{parameter}"), value)
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        std::fs::write(&self.file, &self.before).unwrap();
    }
}
