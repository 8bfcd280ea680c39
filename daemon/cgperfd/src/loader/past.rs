//! Names code in the history, from the files that are there when a query asks.

use std::path::Path;
use std::sync::Arc;

use cgperf_record::{BuildId, Pid, Tid};
use cgperf_symbols::{
    Answer, CodeName, PastCode, ProgramCode, Scope, SearchRoot, Shortfall, confined, find_program,
};

use super::open::HOST_ROOTS;
use super::{Loader, RecordedFiles};
use crate::io_pool::{self, Resource, Stalled};
use crate::procfs;

/// For one query.
pub struct PastLookup {
    loader: Arc<Loader>,
    /// The build whose tables are in the store. Sessions need the room more than the next query does.
    loaded: Option<BuildId>,
}

impl Drop for PastLookup {
    fn drop(&mut self) {
        if self.loaded.is_some() {
            self.loader.store.forget(Scope::Past);
        }
    }
}

/// Those of the processes, and then the host's. With what may stall when they are read.
fn roots_of(processes: &[Pid]) -> (Vec<String>, Resource) {
    let own = processes.iter().filter_map(|&pid| procfs::path(Tid::leader_of(pid), "root"));
    let resource = processes
        .first()
        .map_or(Resource::Mount { major: 0, minor: 0 }, |&pid| Resource::Process(pid));
    (own.chain(HOST_ROOTS.map(String::from)).collect(), resource)
}

fn open_roots(paths: &[String]) -> Vec<SearchRoot> {
    let (mut roots, mut seen) = (Vec::<SearchRoot>::new(), Vec::new());
    for root in paths.iter().flat_map(confined::locate) {
        let place = super::open::place_of(&root).ok();
        if !seen.contains(&place) {
            seen.push(place);
            roots.push(Arc::new(root));
        }
    }
    roots
}

impl PastLookup {
    pub fn new(loader: &Arc<Loader>) -> Self {
        Self { loader: loader.clone(), loaded: None }
    }

    /// `processes` are of the service that ran the code. No other container is looked into.
    pub fn name(&mut self, code: PastCode, processes: &[Pid]) -> Answer<Vec<Option<CodeName>>> {
        if self.loaded.take_if(|id| *id != code.build_id).is_some() {
            self.loader.store.forget(Scope::Past);
        }
        let (paths, resource) = roots_of(processes);
        let (loader, id) = (self.loader.clone(), code.build_id.clone());
        let work = move || loader.store.name_past(&code, &open_roots(&paths));
        // What a late job loads stays for the next try.
        let answer =
            io_pool::call(resource, work).unwrap_or(Answer::short(Vec::new(), Shortfall::Stalled));
        if !answer.value.is_empty() {
            self.loaded = Some(id);
        }
        answer
    }

    /// The functions at its offsets, from a recording's own file if there is one. `None` without the file.
    pub fn read_code(
        &mut self,
        code: PastCode,
        recorded: Option<Arc<RecordedFiles>>,
        processes: &[Pid],
    ) -> Result<Option<ProgramCode>, Stalled> {
        let (loader, (paths, resource)) = (self.loader.clone(), roots_of(processes));
        self.loaded = Some(code.build_id.clone());
        io_pool::call(resource, move || {
            let (path, id) = (Path::new(&code.path), &code.build_id);
            let own = recorded.and_then(|files| files.find_build(path, id).ok());
            let program = own.or_else(|| find_program(&open_roots(&paths), path, id))?;
            loader.store.function_code(program, path, id, &code.offsets)
        })
    }
}
