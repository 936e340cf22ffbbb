//! The GPU executor of allfold.
