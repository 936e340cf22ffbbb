//! Element types, operators and the reduction order of allfold.
