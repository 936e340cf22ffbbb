//! Windows, puts and signals.
//!
//! A put goes straight into its target's window where that can be mapped. Everything else, the host's
//! signals included, goes through the relay. Signals are counts, apart for host and GPU.

mod calls;
mod inbox;
mod relay;
mod tables;
mod window;
mod windows;

pub(crate) use self::tables::OneSided;
pub use self::{
    calls::{OneSidedCall, Put, SIGNALS, Signals, run_one_sided, validate_one_sided},
    tables::WindowId,
    window::Window,
    windows::{deregister_window, has_host_windows_only, register_window, window_address},
};
