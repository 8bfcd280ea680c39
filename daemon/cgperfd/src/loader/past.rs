//! Names code in the history, from the files that are there when a query asks.

use std::sync::Arc;

use cgperf_record::{BuildId, Pid, Tid};
use cgperf_symbols::{Answer, CodeName, PastCode, Scope, SearchRoot, Shortfall, confined};

use super::Loader;
use super::open::HOST_ROOTS;
use crate::io_pool::{self, Resource};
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

impl PastLookup {
    pub fn new(loader: &Arc<Loader>) -> Self {
        Self { loader: loader.clone(), loaded: None }
    }

    /// `processes` are of the service that ran the code. No other container is looked into.
    pub fn name(&mut self, code: PastCode, processes: &[Pid]) -> Answer<Vec<Option<CodeName>>> {
        if self.loaded.take_if(|id| *id != code.build_id).is_some() {
            self.loader.store.forget(Scope::Past);
        }
        let own = processes.iter().filter_map(|&pid| procfs::path(Tid::leader_of(pid), "root"));
        let paths: Vec<String> = own.chain(HOST_ROOTS.map(String::from)).collect();
        let resource = processes
            .first()
            .map_or(Resource::Mount { major: 0, minor: 0 }, |&pid| Resource::Process(pid));
        let (loader, id) = (self.loader.clone(), code.build_id.clone());
        let work = move || {
            let (mut roots, mut seen) = (Vec::<SearchRoot>::new(), Vec::new());
            for root in paths.iter().flat_map(confined::locate) {
                let place = super::open::place_of(&root).ok();
                if !seen.contains(&place) {
                    seen.push(place);
                    roots.push(Arc::new(root));
                }
            }
            loader.store.name_past(&code, &roots)
        };
        // What a late job loads stays for the next try.
        let answer =
            io_pool::call(resource, work).unwrap_or(Answer::short(Vec::new(), Shortfall::Stalled));
        if !answer.value.is_empty() {
            self.loaded = Some(id);
        }
        answer
    }
}
