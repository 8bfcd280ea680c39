//! Takes out of an answer what only an admin may see.

use cgperf_profile::{Table, Value};
use cgperf_proto as api;

use super::{Caller, Permission};

fn is_user(address: &u64) -> bool {
    address >> 63 == 0
}

fn mask_detail(detail: &mut api::SampleDetail) {
    detail.addr = detail.addr.filter(is_user);
    (detail.phys_addr, detail.user_stack, detail.raw) = (None, None, None);
    (detail.user_regs, detail.intr_regs, detail.fields) = Default::default();
    detail.spe.iter_mut().for_each(|spe| spe.target = spe.target.filter(is_user));
    for branch in detail.branches.iter_mut().flat_map(|stack| &mut stack.entries) {
        [branch.from, branch.to] =
            [branch.from, branch.to].map(|end| Some(end).filter(is_user).unwrap_or(0));
    }
}

impl Caller {
    pub fn mask_samples(&self, message: &mut api::StreamSamplesResponse) {
        if self.has(Permission::SeeRawData) {
            return;
        }
        for sample in message.batch.iter_mut().flat_map(|batch| &mut batch.samples) {
            sample.ip = sample.ip.filter(is_user);
            sample.detail.iter_mut().for_each(|detail| mask_detail(detail));
        }
    }

    pub fn mask_table(&self, table: &mut Table) {
        let is_kernel = |cell: &Value| matches!(cell, Value::Address(address) if !is_user(address));
        if !self.has(Permission::SeeRawData)
            && table.rows.iter().flat_map(|row| &row.cells).any(is_kernel)
        {
            let mask = |cell| if is_kernel(&cell) { "[kernel]".into() } else { cell };
            table.regroup(table.keys.clone(), |cells| Some(cells.into_iter().map(mask).collect()));
        }
    }
}
