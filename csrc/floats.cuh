// The floating formats and a blend, bit for bit as in rust/copy/convert.rs.
//
// A format has `Bits`, an exact `widen` to float, and a `narrow` that rounds to even. A GPU has
// instructions for most of them, and the other branches serve older GPUs and the host.
#pragma once

#include <cmath>
#include <cstring>

#include "access.cuh"

namespace pydist {

template <class To, class From>
PYDIST_FN To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct F32 {
  using Bits = uint32_t;
  static PYDIST_FN float widen(Bits bits) { return same_bits<float>(bits); }

  static PYDIST_FN Bits narrow(float value) {
    return value != value ? 0x7fffffff : same_bits<Bits>(value);
  }
};

struct Bf16 {
  using Bits = uint16_t;
  static PYDIST_FN float widen(Bits bits) { return same_bits<float>(uint32_t(bits) << 16); }

  static PYDIST_FN Bits narrow(float value) {
#if __CUDA_ARCH__ >= 800
    Bits bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    uint32_t bits = same_bits<uint32_t>(value);
    return value != value ? 0x7fff : Bits((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
#endif
  }
};

struct F16 {
  using Bits = uint16_t;

  static PYDIST_FN float widen(Bits bits) {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    int exponent = bits >> 10 & 31;
    int fraction = bits & 1023;
    float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                      : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                     : ldexpf(fraction, -24);
    return bits >> 15 ? -magnitude : magnitude;
#endif
  }

  static PYDIST_FN Bits narrow(float value) {
#ifdef __CUDA_ARCH__
    Bits bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    if (value != value) return 0x7fff;
    float magnitude = fminf(fabsf(value), 65536);
    int exponent = ilogbf(fmaxf(magnitude, 0x1p-14f));
    int bits = (exponent + 14) * 1024 + int(rintf(ldexpf(magnitude, 10 - exponent)));
    return Bits(bits | (same_bits<uint32_t>(value) >> 16 & 0x8000));
#endif
  }
};

// The share of the new value, and that of the old.
struct Weights {
  float weight, rest;

  // Steps from the nearer end, as `torch.lerp` does, which keeps equal ends exact.
  // That makes a NaN of an infinity, so the plain sum serves there.
  PYDIST_FN float blend(float old, float new_value) const {
    bool is_small = weight < 0.5f;
    float step = is_small ? weight : weight - 1;
    float lerped = fmaf(step, new_value - old, is_small ? old : new_value);
    return lerped != lerped ? fmaf(weight, new_value, old * rest) : lerped;
  }
};

}  // namespace pydist
