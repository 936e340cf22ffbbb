//! What goes into a fold and what comes out of it.

/// One operand of a fold: a rank's input, or the partial result of a block of ranks.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// The first element, at any alignment.
    pub data: *const u8,
    /// What the elements are.
    pub form: Form,
    /// The source stands for an aligned block of `2^level` ranks, or what the world has left of it.
    pub level: u8,
}

/// What a [`Source`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// Elements of the type itself. A pre-multiplied sum multiplies them by its scalar.
    Input,
    /// Accumulators of [`partial_size`](crate::DataType::partial_size) bytes, taken as they are.
    Partial,
}

/// What a fold writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    /// Accumulators, for a later fold to read as [`Form::Partial`]. A NaN among them has any bits.
    Partial,
    /// Elements of the type itself: divided for an average, rounded once, with one NaN per type.
    Final,
}
