//! Conversions between `f32` and narrower IEEE-style floats, one code in each 32-bit lane.
//!
//! They have no branches, and never do arithmetic on an `f32` subnormal of their own making, which
//! some CPUs take a hundred cycles over.

use crate::vector::Vector;

pub(crate) struct Minifloat {
    exponent_bits: u32,
    mantissa_bits: u32,
    /// The code of the largest finite value. Codes above it are infinity or NaN.
    largest: u32,
    /// The code that too large a magnitude becomes.
    overflow: u32,
}

pub(crate) const BINARY16: Minifloat =
    Minifloat { exponent_bits: 5, mantissa_bits: 10, largest: 0x7BFF, overflow: 0x7C00 };
pub(crate) const E4M3: Minifloat =
    Minifloat { exponent_bits: 4, mantissa_bits: 3, largest: 0x7E, overflow: 0x7E };
pub(crate) const E5M2: Minifloat =
    Minifloat { exponent_bits: 5, mantissa_bits: 2, largest: 0x7B, overflow: 0x7B };

const SIGN: u32 = 1 << 31;
const EXPONENT: u32 = 0xFF << 23;

impl Minifloat {
    /// The bits of a code below its sign. With all of them set, it is the canonical NaN.
    const fn magnitude_mask(&self) -> u32 {
        (1 << (self.exponent_bits + self.mantissa_bits)) - 1
    }

    /// How much further left an `f32` has its sign.
    const fn sign_shift(&self) -> u32 {
        31 - self.exponent_bits - self.mantissa_bits
    }

    /// How much further left an `f32` has its exponent.
    const fn shift(&self) -> u32 {
        23 - self.mantissa_bits
    }

    /// The `f32` bits of a code, read as a normal number.
    const fn as_normal(&self, code: u32) -> u32 {
        let bias = (1 << (self.exponent_bits - 1)) - 1;
        (code << self.shift()) + ((127 - bias) << 23)
    }

    const fn least_normal(&self) -> u32 {
        self.as_normal(1 << self.mantissa_bits)
    }

    #[inline(always)]
    pub(crate) fn widen<V: Vector>(&self, code: V) -> V {
        let magnitude = V::and(code, V::splat32(self.magnitude_mask()));
        let sign = V::shift_left32(V::xor(code, magnitude), V::splat32(self.sign_shift()));
        let shifted = V::shift_left32(magnitude, V::splat32(self.shift()));
        let normal = V::add32(shifted, V::splat32(self.as_normal(0)));
        // A subnormal code is worth twice its normal reading less the least normal number. For
        // every other code that is the greater of the two.
        let subnormal =
            V::add_f32(V::add_f32(normal, normal), V::splat32(SIGN | self.least_normal()));
        let special =
            V::if_greater32(magnitude, V::splat32(self.largest), V::splat32(EXPONENT), V::zeroed());
        V::or(V::or(V::min_i32(normal, subnormal), special), sign)
    }

    /// Rounds to nearest-even.
    #[inline(always)]
    pub(crate) fn narrow<V: Vector>(&self, value: V) -> V {
        let magnitude = V::and(value, V::splat32(!SIGN));
        let sign = V::shift_right32(V::xor(value, magnitude), V::splat32(self.sign_shift()));
        let magnitude = V::min_i32(magnitude, V::splat32(self.as_normal(self.overflow)));
        let least_normal = V::splat32(self.least_normal());
        let binade = V::max_i32(V::and(magnitude, V::splat32(EXPONENT)), least_normal);
        // The last bit of `anchor` is worth one step of the result, so the adder does the rounding.
        let anchor = V::add32(binade, V::splat32(self.shift() << 23));
        let steps = V::sub32(V::add_f32(magnitude, anchor), anchor);
        let below = V::shift_right32(V::sub32(binade, least_normal), V::splat32(self.shift()));
        V::if_nan_f32(value, V::splat32(self.magnitude_mask()), V::or(V::add32(below, steps), sign))
    }
}
