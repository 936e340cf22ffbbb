//! Element types, operators and the reduction order of allfold.

mod data_type;
mod element;
mod names;
mod operator;
mod source;

pub use data_type::DataType;
pub use element::{Element, F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use names::UnknownName;
pub use operator::Operator;
pub use source::{Form, Output, Source};
