//! Reads an `ncclConfig_t` of any NCCL release: only the fields that its size and version have.

use std::{
    ffi::{CStr, c_char, c_int},
    mem::offset_of,
};

use allfold::{Builder, Communicator, Network, raw};

use crate::{
    Result,
    abi::*,
    argument::{invalid, natural},
    encryption,
    versioned::Versioned,
};

/// The offsets of fields that later layouts than ours have.
const NUM_RMA_CTX: usize = 84;
const NUM_RMA_SIG: usize = 100;

/// The fields that allfold acts on.
#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) blocking: bool,
    name: Option<String>,
    max_blocks: Option<u32>,
    network: Option<Network>,
    /// How many signals each context has, and how many contexts there are.
    signals: [usize; 2],
}

impl Default for Config {
    fn default() -> Self {
        Self { blocking: true, name: None, max_blocks: None, network: None, signals: [1; 2] }
    }
}

impl Config {
    /// `None` for NULL.
    ///
    /// # Safety
    /// `config` is NULL, or starts with its own readable size. Its names are NULL or strings.
    pub(crate) unsafe fn read(config: *const ncclConfig_t) -> Result<Option<Self>> {
        if config.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let config = unsafe { Versioned::new("config", config)? };
        let setting = |offset, since| {
            let value = config.int(offset).filter(|_| config.version() >= since);
            value.filter(|&value| value != NCCL_CONFIG_UNDEF_INT)
        };

        let blocking = match setting(offset_of!(ncclConfig_t, blocking), 21400) {
            None | Some(1) => true,
            Some(0) => false,
            Some(other) => {
                return Err(invalid(format_args!("config.blocking is {other}, not 0 or 1")));
            }
        };
        let max_blocks = match setting(offset_of!(ncclConfig_t, maxCTAs), 21700) {
            Some(blocks @ ..=0) => {
                return Err(invalid(format_args!(
                    "config.maxCTAs is {blocks}, and must be positive"
                )));
            }
            blocks => blocks.map(|blocks| blocks as u32),
        };
        let text = |offset, since| {
            let text = config.pointer::<c_char>(offset).filter(|_| config.version() >= since);
            // SAFETY: the caller's promise.
            text.map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
        };
        let network = text(offset_of!(ncclConfig_t, netName), 21700).and_then(|name| {
            Network::named(&name).or_else(|| {
                raw::warn(&format!("config.netName is {name:?}: use Socket or IB; it is ignored"));
                None
            })
        });
        let name = text(offset_of!(ncclConfig_t, commName), 22700);
        let signals = [NUM_RMA_SIG, NUM_RMA_CTX]
            .map(|offset| setting(offset, 22900).map_or(1, |it| it.max(0) as usize));
        Ok(Some(Self { blocking, name, max_blocks, network, signals }))
    }

    /// The library's index for a context's signal.
    pub(crate) fn signal(&self, index: c_int, context: c_int) -> Result<usize> {
        let [signals, contexts] = self.signals;
        match (natural("sigIdx", index)?, natural("ctx", context)?) {
            (index, context) if index < signals && context < contexts => {
                Ok(context * signals + index)
            }
            _ => Err(invalid(format_args!(
                "sigIdx is {index} and ctx {context}, but config.numRmaSig is {signals} and config.numRmaCtx {contexts}"
            ))),
        }
    }

    pub(crate) fn builder(&self) -> Result<Builder> {
        let builder = Communicator::builder().nccl_rules();
        let builder = self.network.into_iter().fold(builder, Builder::network);
        let builder = self.name.as_deref().into_iter().fold(builder, Builder::name);
        encryption::apply(self.max_blocks.into_iter().fold(builder, Builder::max_blocks))
    }
}
