//! The instruction sets that the kernels are compiled for.

use pulp::Arch;

/// An instruction set for the kernels. All but `Portable` compute the same sums, bit for bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Simd {
    /// Plain code for any CPU. It rounds each product before it adds, so a near tie can fall the other way.
    Portable,
    /// NEON, on 64-bit ARM.
    Neon,
    /// AVX2 with FMA, on x86-64.
    Avx2,
    /// AVX-512, on x86-64.
    Avx512,
}

impl Simd {
    /// Those that this CPU has, from the slowest to the fastest.
    pub fn available() -> Vec<Self> {
        let all = [Self::Portable, Self::Neon, Self::Avx2, Self::Avx512];
        all.into_iter().filter(|simd| simd.arch().is_some()).collect()
    }

    pub(crate) fn arch(self) -> Option<Arch> {
        match self {
            Self::Portable => Some(Arch::Scalar),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => pulp::aarch64::Neon::try_new().map(Arch::Neon),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => pulp::x86::V3::try_new().map(Arch::V3),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => pulp::x86::V4::try_new().map(Arch::V4),
            _ => None,
        }
    }
}
