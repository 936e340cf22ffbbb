//! NCCL's C ABI over allfold.
