// The floating formats and a blend, bit for bit as in rust/copy/convert.rs.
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
  static PYDIST_FN Bits narrow(float x) { return x != x ? 0x7fffffff : same_bits<Bits>(x); }
};

struct Bf16 {
  using Bits = uint16_t;
  static PYDIST_FN float widen(Bits bits) { return same_bits<float>(uint32_t(bits) << 16); }

  static PYDIST_FN Bits narrow(float x) {
#if __CUDA_ARCH__ >= 800
    Bits bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    uint32_t bits = same_bits<uint32_t>(x);
    return x != x ? 0x7fff : Bits((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
#endif
  }
};

struct F16 {
  using Bits = uint16_t;

  static PYDIST_FN float widen(Bits bits) {
#ifdef __CUDA_ARCH__
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
#else
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                 : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                : ldexpf(fraction, -24);
    return bits >> 15 ? -size : size;
#endif
  }

  static PYDIST_FN Bits narrow(float x) {
#ifdef __CUDA_ARCH__
    Bits bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    if (x != x) return 0x7fff;
    float size = fminf(fabsf(x), 65536);
    int exponent = ilogbf(fmaxf(size, 0x1p-14f));
    int bits = (exponent + 14) * 1024 + int(rintf(ldexpf(size, 10 - exponent)));
    return Bits(bits | (same_bits<uint32_t>(x) >> 16 & 0x8000));
#endif
  }
};

// The share of the new value, and that of the old.
struct Weights {
  float weight, rest;

  PYDIST_FN float blend(float old, float fresh) const {
    bool is_small = weight < 0.5f;
    float near = fmaf(is_small ? weight : weight - 1, fresh - old, is_small ? old : fresh);
    return near != near ? fmaf(weight, fresh, old * rest) : near;
  }
};

}  // namespace pydist
