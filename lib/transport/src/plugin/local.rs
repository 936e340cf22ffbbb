//! Finding a plug-in as NCCL does, and choosing among its devices.

use std::{fmt, path::Path};

use allfold_bootstrap::{Bootstrap, Config, RankGpu};
use allfold_topology::{Candidate, Place};

use super::{
    library::{Device, Plugin},
    setup::Setup,
    transport::PluginTransport,
};
use crate::{assignment::Seat, handshake::NewAttempt, transport::Adapters};

const DEFAULT_FILE: &str = "libnccl-net.so";

pub(crate) enum NoPlugin {
    /// None is installed, and none was asked for.
    Absent,
    Failed(String),
}

pub(crate) struct LocalPlugin {
    plugin: &'static Plugin,
    device: &'static Device,
}

/// Each name is a file's, or the last part of one.
fn find(names: &[String]) -> Result<&'static Plugin, NoPlugin> {
    if names.is_empty() {
        return Plugin::get(DEFAULT_FILE).ok_or(NoPlugin::Absent)?.map_err(NoPlugin::Failed);
    }
    let mut reasons = Vec::new();
    for name in names {
        let long = format!("libnccl-net-{name}.so");
        match Plugin::get(name).or_else(|| Plugin::get(&long)) {
            Some(Ok(plugin)) => return Ok(plugin),
            Some(Err(reason)) => reasons.push(reason),
            None => reasons.push(format!("the loader finds neither {name} nor {long}")),
        }
    }
    Err(NoPlugin::Failed(reasons.join("; ")))
}

impl LocalPlugin {
    pub(crate) fn open(config: &Config, seat: &Seat) -> Result<Self, NoPlugin> {
        let _inside = config.gpu.as_ref().map(RankGpu::enter);
        let plugin = find(&config.plugin.names)?;
        let places: Vec<_> =
            plugin.devices.iter().map(|it| Place::of_folder(Path::new(&it.folder))).collect();
        let candidates = plugin
            .devices
            .iter()
            .zip(&places)
            .map(|(it, place)| Candidate { place: place.as_ref(), megabits: it.megabits });
        // A plug-in that stripes over adapters shows them as one device.
        let nearest = seat.assign(&candidates.collect::<Vec<_>>()).near[0];
        Ok(Self { plugin, device: &plugin.devices[nearest] })
    }

    pub(crate) fn name(&self) -> &str {
        &self.plugin.name
    }

    /// The transport has no peer until it adopts one.
    pub(crate) fn start(
        self,
        bootstrap: &Bootstrap,
    ) -> allfold_bootstrap::Result<(NewAttempt, Box<dyn Adapters>)> {
        let transport = PluginTransport::start(bootstrap)?;
        let (shared, gpu) = (transport.shared.clone(), bootstrap.config().gpu.clone());
        let attempt: NewAttempt = Box::new(move |peer| {
            Box::new(Setup::new(&shared, self.plugin, self.device.index, gpu.clone(), peer))
        });
        Ok((attempt, Box::new(transport)))
    }
}

impl fmt::Display for LocalPlugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { plugin: Plugin { name, version, .. }, device } = self;
        write!(f, "{name} (version {version}), by its device {}", device.name)
    }
}

/// Starts the plug-in that `config` leads to, if there is any, and describes it or its failure.
pub fn plugin_survey(config: &Config) -> Option<Result<String, String>> {
    match config.transports.plugin.then(|| LocalPlugin::open(config, &Seat::new(None, (0, 1))))? {
        Ok(plugin) => Some(Ok(plugin.to_string())),
        Err(NoPlugin::Failed(reason)) => Some(Err(reason)),
        Err(NoPlugin::Absent) => None,
    }
}
