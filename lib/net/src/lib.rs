//! Rendezvous, control plane and links of allfold.
