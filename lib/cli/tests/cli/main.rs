//! The allfold command, run as its users run it. One module per subcommand.

mod bench;
mod check;
mod default;
mod doctor;
mod exec;
mod inspect;
mod install;
mod manual;
mod run;
