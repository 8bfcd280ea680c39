//! Names for the addresses of a recorded kernel.

use std::ops::Range;

use cgperf_record::{Address, BuildId, Mapping};
use cgperf_symbols::{Answer, CodeName};

use super::RecordedFiles;
use crate::loader::RunningKernel;

pub const KERNEL_PATH: &str = "[kernel.kallsyms]";
const MAX_KERNEL_PARTS: usize = 4096;

/// The recorded kernel's text, or a module.
#[derive(Clone, Debug)]
pub struct KernelPart {
    addresses: Range<u64>,
    name: String,
    /// For the text: a symbol, and the address that it had.
    reference: Option<(String, Address)>,
}

impl RecordedFiles {
    pub fn add_kernel_mapping(&self, mapping: &Mapping<'_>) {
        let path = String::from_utf8_lossy(mapping.path);
        let symbol = path.strip_prefix(KERNEL_PATH);
        if let (Some(_), Some(id)) = (symbol, mapping.build_id) {
            self.add_build_id(KERNEL_PATH.as_bytes(), BuildId::new(id));
        }
        let module = path.rsplit('/').next().and_then(|name| name.split('.').next());
        let name = symbol.map_or(module.unwrap_or_default(), |_| "kernel").trim_matches(['[', ']']);
        let mut kernel = self.kernel.lock();
        if kernel.len() < MAX_KERNEL_PARTS {
            kernel.push(KernelPart {
                addresses: mapping.start.0..mapping.start.0.saturating_add(mapping.length),
                name: format!("[{name}]"),
                reference: symbol.map(|symbol| (symbol.to_owned(), Address(mapping.offset.0))),
            });
        }
    }

    /// Whether the recording is this host's, and its kernel lay where the running one does.
    pub(super) fn is_of_running_boot(&self, running: &RunningKernel) -> bool {
        let reference = self.kernel.lock().iter().find_map(|part| part.reference.clone());
        let Some((symbol, was)) = reference.filter(|_| self.from_this_host.is_some()) else {
            return false;
        };
        was.0 != 0
            && running.symbols().is_ok_and(|symbols| symbols.reference(&symbol) == Some(was.0))
    }

    fn kernel_part(&self, address: Address) -> Option<KernelPart> {
        let kernel = self.kernel.lock();
        let holding = kernel.iter().filter(|part| part.addresses.contains(&address.0));
        holding.max_by_key(|part| part.addresses.start).cloned()
    }

    /// The running kernel's names fit a recording of the same build, wherever that was loaded.
    fn name_in_running(
        &self,
        part: &KernelPart,
        address: Address,
        running: &RunningKernel,
    ) -> Option<CodeName> {
        let (symbol, was) = part.reference.as_ref()?;
        let is_same_build = match self.listed_build_id(KERNEL_PATH.as_bytes()) {
            Some(id) => running.build_id.as_ref()?.matches(&id),
            None => self.is_of_running_boot(running),
        };
        if !is_same_build {
            return None;
        }
        let is = running.symbols().ok()?.reference(symbol)?;
        let name = running.name(Address(address.0.wrapping_sub(was.0).wrapping_add(is))).value;
        Some(name).filter(|name| name.dso == part.name)
    }

    pub(in crate::loader) fn kernel_name(
        &self,
        address: Address,
        running: &RunningKernel,
    ) -> Answer<CodeName> {
        if self.is_of_this_boot() {
            return running.name(address);
        }
        let Some(part) = self.kernel_part(address) else {
            return Answer::whole(CodeName {
                dso: "[kernel]".into(),
                offset: address.0,
                ..CodeName::default()
            });
        };
        let name = self.name_in_running(&part, address, running);
        let offset = address.0 - part.addresses.start;
        Answer::whole(name.unwrap_or(CodeName { dso: part.name, offset, ..CodeName::default() }))
    }
}
