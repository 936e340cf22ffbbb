//! The floats narrower than `f32`, by their definitions, in `f64` arithmetic that is always exact.

#[derive(Clone, Copy)]
pub(super) struct SmallFloat {
    /// The sign bit. One less is the canonical NaN.
    sign: u64,
    mantissa_bits: i32,
    /// The exponent of the least normal number.
    least_exponent: i32,
    /// The code of the largest finite value.
    largest: u64,
    saturates: bool,
}

impl SmallFloat {
    pub(super) const F16: Self = Self::new(0x8000, 10, -14, 0x7BFF, false);
    pub(super) const BF16: Self = Self::new(0x8000, 7, -126, 0x7F7F, false);
    pub(super) const E4M3: Self = Self::new(0x80, 3, -6, 0x7E, true);
    pub(super) const E5M2: Self = Self::new(0x80, 2, -14, 0x7B, true);

    const fn new(
        sign: u64,
        mantissa_bits: i32,
        least_exponent: i32,
        largest: u64,
        saturates: bool,
    ) -> Self {
        Self { sign, mantissa_bits, least_exponent, largest, saturates }
    }

    pub(super) fn decode(self, bits: u64) -> f64 {
        let (code, one) = (bits & (self.sign - 1), 1 << self.mantissa_bits);
        let (exponent, mantissa) = ((code >> self.mantissa_bits) as i32, code & (one - 1));
        let magnitude = if code > self.largest {
            if mantissa == 0 { f64::INFINITY } else { f64::NAN }
        } else if exponent == 0 {
            mantissa as f64 * two_to(self.least_exponent - self.mantissa_bits)
        } else {
            (one + mantissa) as f64
                * two_to(self.least_exponent + exponent - 1 - self.mantissa_bits)
        };
        if bits & self.sign == 0 { magnitude } else { -magnitude }
    }

    /// Rounds to nearest-even.
    pub(super) fn encode(self, value: f64) -> u64 {
        if value.is_nan() {
            return self.sign - 1;
        }
        let magnitude = value.abs().min(two_to(200));
        let exponent = ((magnitude.to_bits() >> 52) as i32 - 1023).max(self.least_exponent);
        let steps = (magnitude * two_to(self.mantissa_bits - exponent)).round_ties_even() as u64;
        let code = (((exponent - self.least_exponent) as u64) << self.mantissa_bits) + steps;
        let limit = if self.saturates { self.largest } else { self.largest + 1 };
        code.min(limit) | if value.is_sign_negative() { self.sign } else { 0 }
    }
}

fn two_to(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}
