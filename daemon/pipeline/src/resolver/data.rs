//! Names for data addresses.

use cgperf_process::Layer;
use cgperf_profile::Text;
use cgperf_record::{Address, Tid, Timestamp};

use super::{ImageId, Resolver, is_kernel};

/// Where a data address points.
#[derive(Debug, Default)]
pub struct DataPlace {
    pub mapping: Option<Text>,
    /// The variable, and how far into it.
    pub variable: Option<(Text, u64)>,
}

pub struct KnownVariable {
    name: Text,
    size: u64,
}

impl Resolver {
    pub(crate) fn data(
        &mut self,
        id: ImageId,
        tid: Tid,
        address: Address,
        time: Timestamp,
    ) -> DataPlace {
        if is_kernel(address) {
            return DataPlace { mapping: Some("[kernel]".into()), variable: None };
        }
        let image = &mut self.images[id.0];
        if !image.has_data {
            let outcome = self.processes.complete(&image.space, tid, Layer::Data);
            image.has_data = outcome.err().and_then(|shortfall| shortfall.hint()).is_none();
        }
        let region = image
            .find(Layer::Data, address, time)
            .or_else(|| image.find(Layer::Code, address, time));
        DataPlace {
            mapping: region.map(|region| region.backing.path().into()),
            variable: self.variable(id, address, time),
        }
    }

    fn variable(&mut self, id: ImageId, address: Address, time: Timestamp) -> Option<(Text, u64)> {
        let image = &mut self.images[id.0];
        if let Some((start, known)) = image.variables.range(..=address).next_back()
            && address.0 - start.0 < known.size
        {
            return Some((known.name.clone(), address.0 - start.0));
        }
        for region in image.space.files_around(address, time).into_iter().flatten() {
            let Some(found) = self.lookup.variable(&image.space, &region, address) else {
                continue;
            };
            image.note_use(Layer::Code, &region);
            let name = Text::from(found.name);
            let start = Address(address.0.saturating_sub(found.offset));
            image.variables.insert(start, KnownVariable { name: name.clone(), size: found.size });
            return Some((name, found.offset));
        }
        None
    }
}
