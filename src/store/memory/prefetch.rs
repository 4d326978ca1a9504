//! Asks the processor for memory ahead of its use. A large window misses the cache on every
//! lookup, and this lets the misses of a whole batch overlap.

#[inline(always)]
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "the standard library has no stable, safe prefetch")]
pub fn prefetch(address: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: a prefetch reads nothing and cannot fault, whatever the address. Every x86-64 has SSE.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) }
}

#[inline(always)]
#[cfg(target_arch = "aarch64")]
#[expect(unsafe_code, reason = "the standard library has no stable, safe prefetch")]
pub fn prefetch(address: usize) {
    // SAFETY: a prefetch reads nothing and cannot fault, whatever the address.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub fn prefetch(_address: usize) {}
