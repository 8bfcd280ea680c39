//! Names for the addresses of the running kernel, or of a recorded one.

use std::fs::File;
use std::io::BufReader;
use std::ops::Range;
use std::sync::Arc;

use cgperf_record::{Address, BuildId};
use parking_lot::Mutex;

use crate::binary::running_kernel_build_id;
use crate::demangle::demangle;
use crate::kallsyms::KernelSymbols;
use crate::{Call, CodeName, KERNEL_PATH, RecordedFiles};

pub struct KernelNames {
    recorded: Option<Arc<RecordedFiles>>,
    kernel_build_id: Option<BuildId>,
    kernel: Mutex<Option<Arc<KernelSymbols>>>,
    modules: Mutex<String>,
}

impl KernelNames {
    pub fn new(recorded: Option<Arc<RecordedFiles>>) -> Self {
        Self {
            recorded,
            kernel_build_id: running_kernel_build_id(),
            kernel: Mutex::default(),
            modules: Mutex::new(loaded_modules()),
        }
    }

    fn running_kernel(&self) -> Arc<KernelSymbols> {
        let read = || match File::open("/proc/kallsyms") {
            Ok(file) => KernelSymbols::read(
                BufReader::with_capacity(1 << 16, file),
                &self.modules.lock().clone(),
            ),
            Err(_) => KernelSymbols::default(),
        };
        self.kernel.lock().get_or_insert_with(|| Arc::new(read())).clone()
    }

    /// The running kernel's text and modules, each with its name.
    pub fn kernel_parts(&self) -> Vec<(Range<u64>, String)> {
        self.running_kernel().parts.clone()
    }

    pub fn kernel_build_id(&self) -> Option<&BuildId> {
        self.kernel_build_id.as_ref()
    }

    /// Whether the recording is this host's, and its kernel lay where the running one does.
    pub(crate) fn is_recorded_boot(&self) -> bool {
        let recorded = self.recorded.as_ref().filter(|it| it.from_this_host.is_some());
        let reference = recorded.and_then(|recorded| recorded.kernel_reference());
        reference.is_some_and(|(symbol, was)| {
            was.0 != 0 && self.running_kernel().reference(&symbol) == Some(was.0)
        })
    }

    pub fn kernel_code(&self, address: Address) -> CodeName {
        let running = |address| {
            let kernel = self.running_kernel();
            let (dso, offset, function) = kernel.name(address);
            CodeName {
                dso: dso.to_owned(),
                offset,
                calls: vec![Call { function: function.map(demangle), source: None }],
                ..CodeName::default()
            }
        };
        let Some(recorded) = self.recorded.as_ref().filter(|recorded| !recorded.of_this_boot)
        else {
            return running(address);
        };
        let Some(part) = recorded.kernel_part(address) else {
            return CodeName { dso: "[kernel]".into(), offset: address.0, ..CodeName::default() };
        };
        // The running kernel's names fit a recording of the same build, wherever that was loaded.
        let moved = part.reference.and_then(|(symbol, was)| {
            let is_same_build = match recorded.build_id(KERNEL_PATH.as_bytes()) {
                Some(id) => self.kernel_build_id.as_ref()?.matches(&id),
                None => self.is_recorded_boot(),
            };
            is_same_build.then_some(())?;
            let is = self.running_kernel().reference(&symbol)?;
            Some(running(Address(address.0.wrapping_sub(was.0).wrapping_add(is))))
        });
        moved.filter(|name| name.dso == part.name).unwrap_or_else(|| CodeName {
            dso: part.name,
            offset: address.0 - part.addresses.start,
            ..CodeName::default()
        })
    }

    /// Returns whether a module has come or gone, which outdates names given for kernel addresses.
    pub fn notice_module_changes(&self) -> bool {
        let now = loaded_modules();
        let changed = std::mem::replace(&mut *self.modules.lock(), now.clone()) != now;
        if changed {
            *self.kernel.lock() = None;
        }
        changed
    }
}

/// /proc/modules without the use counts, which change all the time.
fn loaded_modules() -> String {
    let text = std::fs::read_to_string("/proc/modules").unwrap_or_default();
    let steady = |line: &str| {
        let fields = line
            .split(' ')
            .enumerate()
            .map(|(index, field)| if (2..5).contains(&index) { "-" } else { field });
        fields.collect::<Vec<_>>().join(" ") + "\n"
    };
    text.lines().map(steady).collect()
}
