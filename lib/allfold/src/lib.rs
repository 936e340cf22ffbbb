//! Collective communication on host and GPU memory, with the same bits every time.
