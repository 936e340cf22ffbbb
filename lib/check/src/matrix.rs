//! The CUDA rows of `ci/matrix.toml`, which `matrix.toml` in this crate links to.
//!
//! Public only for the `allfold` command: this is not part of the crate's stable interface.

use toml::de::{DeTable, DeValue};

use crate::cuda::Cuda;

/// One CUDA generation.
pub struct Row {
    /// Such as `cuda12.9`.
    pub name: String,
    /// The CUDA major version.
    pub major: u16,
    /// The oldest driver for it.
    pub driver: String,
    /// The range of NVIDIA's NCCL that was built for it.
    pub nccl: String,
    pub(crate) cuda: Cuda,
}

/// The rows that have a CUDA, oldest first.
pub fn rows() -> Vec<Row> {
    let matrix = DeTable::parse(include_str!("../matrix.toml")).expect("a test parses the matrix");
    let rows = matrix.get_ref().get("row").and_then(|rows| rows.get_ref().as_array());
    let mut rows: Vec<_> =
        rows.into_iter().flatten().filter_map(|row| parse_row(row.get_ref())).collect();
    rows.sort_by_key(|row| row.major);
    rows
}

fn parse_row(row: &DeValue) -> Option<Row> {
    let text = |key: &str| Some(row.get(key)?.get_ref().as_str()?.to_owned());
    let cuda = Cuda::leading(&text("cuda")?)?;
    Some(Row {
        name: text("name")?,
        major: cuda.major,
        driver: text("driver")?,
        nccl: text("nccl")?,
        cuda,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_cuda_row_is_read() {
        let listed =
            include_str!("../matrix.toml").lines().filter(|line| line.starts_with("cuda = "));
        let rows = super::rows();
        assert!(!rows.is_empty());
        assert_eq!(rows.len(), listed.count());
    }
}
