//! The allfold command, run as its users run it. One module per subcommand.

mod check;
mod run;
