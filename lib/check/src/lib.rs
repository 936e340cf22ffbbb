//! Checks that an NCCL header and library agree.
