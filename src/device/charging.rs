//! Charging a request to the budget that its thread is in.

use super::DeviceError;
use super::balances::Charge;
use super::engine::allocation::Allocation;
use super::engine::driver::Memory;
use super::engine::queue::Capturer;
use super::engine::request::LaneRequest;
use super::engine::store::Store;
use crate::accounts::budgets::{ROOT, current};

/// Serves `request`, unless that would pass a budget's limit, and returns what `wrap` makes of it.
///
/// A pooled block is wrapped before its way joins the slow one's. Otherwise it would be copied
/// through memory at each step, and those copies took half of a warm request's time.
#[inline]
pub(super) fn serve_charged<T>(
    request: LaneRequest<'_>,
    wrap: impl FnOnce(Allocation) -> T,
) -> Result<T, DeviceError> {
    if current::id() != ROOT {
        return serve_in_budget(request).map(wrap);
    }
    let capturer = request.capturer()?;
    match request.serve_from_pool(capturer) {
        Some(allocation) => Ok(wrap(allocation)),
        None => serve_after_pool(request, capturer).map(wrap),
    }
}

#[inline(never)]
fn serve_after_pool(
    request: LaneRequest<'_>,
    capturer: Capturer,
) -> Result<Allocation, DeviceError> {
    let refused = |refusal| DeviceError::refused(request.store, request.size, refusal);
    request.serve_after_pool(capturer).map_err(refused)
}

#[inline(never)]
fn serve_in_budget(request: LaneRequest<'_>) -> Result<Allocation, DeviceError> {
    let LaneRequest { store, size, .. } = request;
    // The heap refuses what is larger than the card, and such a charge would crowd out others.
    let granted = store.granted_size(size).filter(|_| size <= store.supply().capacity);
    let charge = charge(store, size, granted.unwrap_or(0))?;
    match (request.serve(), charge) {
        (Ok(mut allocation), Some(charge)) => {
            charge.note_peak();
            allocation.set_charge(charge);
            Ok(allocation)
        }
        (result, charge) => {
            drop(charge);
            result.map_err(|refusal| DeviceError::refused(store, size, refusal))
        }
    }
}

/// Charges `granted` bytes for a request of `requested`. `None` if there is nothing to charge.
pub(super) fn charge(
    store: &'static Store,
    requested: usize,
    granted: usize,
) -> Result<Option<Charge>, DeviceError> {
    if current::id() == ROOT || granted == 0 || store.supply().memory != Memory::Card {
        return Ok(None);
    }
    store.gpu.health()?;
    match store.shared.balances.charge(current::id(), granted) {
        Ok(charge) => Ok(Some(charge)),
        Err(met) => {
            store.shared.note_refusal();
            Err(DeviceError::over_budget(store, requested, &met))
        }
    }
}
