//! Collective algorithms as pure functions to steps, with a cost model and a simulator.
