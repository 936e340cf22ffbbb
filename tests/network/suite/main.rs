//! Jobs across hosts, through the public API and the `allfold` command. A host is a network
//! namespace with a name of its own, which does not resolve. Run by `ci/test network`.

mod apart;
mod chaos;
mod delivery;
mod encryption;
mod finding;
mod host;
mod inspecting;
mod job;
mod launchers;
mod privileged;
mod scale;
mod shared_memory;
mod silence;
