// The element types of tensors, and vector loads and stores that convert them.
#pragma once

#include <stdexcept>

#include "simd/vectors.h"

namespace robustops {

// robustops/kernels/cpu/average.py relies on this order.
enum class DType { Float64, Float32, BFloat16, Float16, Int64, Int32, Int16, Int8, UInt8 };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
constexpr DType kTypeCode = std::is_same_v<T, double>     ? DType::Float64
                            : std::is_same_v<T, float>    ? DType::Float32
                            : std::is_same_v<T, BFloat16> ? DType::BFloat16
                            : std::is_same_v<T, Float16>  ? DType::Float16
                            : std::is_same_v<T, int64_t>  ? DType::Int64
                                                          : DType::UInt8;

// A bfloat16 that the CPU rounds to in one instruction, which takes subnormals as 0.
struct NativeBFloat16 : BFloat16 {};
template <>
inline constexpr DType kTypeCode<NativeBFloat16> = DType::BFloat16;

#if defined(__AVX512F__)
inline bool has_native_bfloat16() { return __builtin_cpu_supports("avx512bf16"); }
#endif

// Calls `function` with a value of the C++ type that `dtype` names.
template <class Function>
ALWAYS_INLINE auto with_float_type(DType dtype, Function function) {
  switch (dtype) {
    case DType::Float64:
      return function(double{});
    case DType::Float32:
      return function(float{});
    case DType::BFloat16:
      return function(BFloat16{});
    case DType::Float16:
      return function(Float16{});
    default:
      throw std::invalid_argument("expected a floating-point tensor");
  }
}

template <class Function>
ALWAYS_INLINE auto with_integer_type(DType dtype, Function function) {
  switch (dtype) {
    case DType::Int64:
      return function(int64_t{});
    case DType::Int32:
      return function(int32_t{});
    case DType::Int16:
      return function(int16_t{});
    case DType::Int8:
      return function(int8_t{});
    case DType::UInt8:
      return function(uint8_t{});
    default:
      throw std::invalid_argument("expected an integer tensor");
  }
}

// Half types compute in float.
template <class Function>
ALWAYS_INLINE auto with_compute_type(DType dtype, Function function) {
  return dtype == DType::Float64 ? function(double{}) : function(float{});
}

namespace detail {

template <int Lanes>
ALWAYS_INLINE Vec<uint32_t, Lanes> load_halves(const void* from) {
  const auto halves = load<uint16_t, Lanes>(static_cast<const uint16_t*>(from));
  // GCC splits the generic conversion in two.
#if defined(__AVX512F__)
  if constexpr (Lanes == 16) {
    return bit_cast<Vec<uint32_t>>(_mm512_maskz_cvtepu16_epi32(0xFFFF, bit_cast<__m256i>(halves)));
  }
#elif defined(__AVX2__)
  if constexpr (Lanes == 8) {
    return bit_cast<Vec<uint32_t>>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(halves)));
  }
#endif
  return __builtin_convertvector(halves, Vec<uint32_t, Lanes>);
}

// Stores the lower (0) or upper (1) half of each word.
template <int Lanes, int Half>
ALWAYS_INLINE void store_halves(void* to, Vec<uint32_t, Lanes> bits) {
#if defined(__AVX512F__)
  if constexpr (Lanes == 16) {
    constexpr Vec<uint16_t> kEven{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    const __m512i packed = _mm512_permutexvar_epi16(bit_cast<__m512i>(kEven + uint16_t(Half)),
                                                    bit_cast<__m512i>(bits));
    const auto halves = _mm512_maskz_extracti64x4_epi64(0xF, packed, 0);
    return store(static_cast<uint16_t*>(to), bit_cast<Vec<uint16_t, Lanes>>(halves));
  }
#endif
#if defined(__AVX2__)
  if constexpr (Lanes == 8) {
    const __m256i words = bit_cast<__m256i>(bits >> 16 * Half);
    const __m128i halves =
        _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    return store(static_cast<uint16_t*>(to), bit_cast<Vec<uint16_t, Lanes>>(halves));
  }
#endif
  store(static_cast<uint16_t*>(to),
        __builtin_convertvector(bits >> 16 * Half, Vec<uint16_t, Lanes>));
}

template <int Lanes, class Stored>
ALWAYS_INLINE auto widen(const Stored* from) {
  using Floats = Vec<float, Lanes>;
  using Words = Vec<uint32_t, Lanes>;
  if constexpr (std::is_floating_point_v<Stored>) {
    return load<Stored, Lanes>(from);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    return bit_cast<Floats>(load_halves<Lanes>(from) << 16);
#if defined(__AVX512F__)
  } else if constexpr (Lanes == 16) {
    return _mm512_maskz_cvtph_ps(0xFFFF,
                                 _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#endif
#if defined(__F16C__)
  } else if constexpr (Lanes == 8) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#endif
  } else {
    const Words half = load_halves<Lanes>(from);
    const Words magnitude = (half & 0x7FFF) << 13;
    // Multiplying by 2^112 moves the exponent's bias, for subnormals too.
    const Words finite = bit_cast<Words>(bit_cast<Floats>(magnitude) * 0x1p112f);
    const Words bits = magnitude >= 0x0F800000 ? magnitude | 0x7F800000 : finite;
    return bit_cast<Floats>(bits | (half & 0x8000) << 16);
  }
}

#if defined(__AVX512F__)
// In assembly, since the module must also run on CPUs that lack the instruction.
ALWAYS_INLINE __m256i round_natively(Vec<float> values) {
  __m256i halves;
  asm volatile("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(values));
  return halves;
}
#endif

// Rounds to nearest, ties to even.
template <int Lanes, class Stored>
ALWAYS_INLINE void narrow(Stored* to, Vec<float, Lanes> values) {
  using Floats = Vec<float, Lanes>;
  using Words = Vec<uint32_t, Lanes>;
  const Words bits = bit_cast<Words>(values);
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    const Words rounded = (bits & 0x10000) == 0 ? bits + 0x7FFF : bits + 0x8000;
    store_halves<Lanes, 1>(to, values == values ? rounded : Words{} + 0x7FC00000);
#if defined(__AVX512F__)
  } else if constexpr (std::is_same_v<Stored, NativeBFloat16>) {
    store(&to->bits, bit_cast<Vec<uint16_t, Lanes>>(round_natively(values)));
  } else if constexpr (Lanes == 16) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_maskz_cvtps_ph(0xFFFF, values, 0));
#endif
#if defined(__F16C__)
  } else if constexpr (Lanes == 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(values, 0));
#endif
  } else {
    const Words magnitude = bits & 0x7FFFFFFF;
    // Beside 0.5, a float's last place is worth that of a subnormal half.
    const Words subnormal = bit_cast<Words>(bit_cast<Floats>(magnitude) + 0.5f) - 0x3F000000;
    const Words normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    Words half = magnitude < (113u << 23) ? subnormal : normal;
    half = magnitude >= (143u << 23) ? Words{} + 0x7C00 : half;
    half = magnitude > 0x7F800000 ? Words{} + 0x7E00 : half;
    store_halves<Lanes, 0>(to, half | (bits >> 16 & 0x8000));
  }
}

}  // namespace detail

// Reads kLanes<T> elements of any floating type as T.
template <class T, class Stored>
ALWAYS_INLINE Vec<T> load_as(const Stored* from) {
  return __builtin_convertvector(detail::widen<kLanes<T>>(from), Vec<T>);
}

template <class V, class Stored>
ALWAYS_INLINE void store_as(Stored* to, V values) {
  constexpr int kCount = kLanes<Element<V>>;
  if constexpr (std::is_floating_point_v<Stored>) {
    store(to, __builtin_convertvector(values, Vec<Stored, kCount>));
  } else {
    detail::narrow<kCount>(to, __builtin_convertvector(values, Vec<float, kCount>));
  }
}

// Reads `count` <= kLanes<T> elements that lie `stride` apart. The other lanes are 0.
template <class T, class Stored>
ALWAYS_INLINE Vec<T> load_some(const Stored* from, int64_t count, int64_t stride = 1) {
  Stored gathered[kLanes<T>] = {};
  for (int lane = 0; lane < kLanes<T> && lane < count; ++lane) gathered[lane] = from[lane * stride];
  return load_as<T>(gathered);
}

template <class V, class Stored>
ALWAYS_INLINE void store_some(Stored* to, V values, int64_t count, int64_t stride = 1) {
  constexpr int kCount = kLanes<Element<V>>;
  Stored converted[kCount];
  store_as(converted, values);
  for (int lane = 0; lane < kCount && lane < count; ++lane) to[lane * stride] = converted[lane];
}

// As `store_some` with a stride of 1, in one instruction where there is one.
template <class V, class Stored>
ALWAYS_INLINE void store_first(Stored* to, V values, int count) {
#if defined(__AVX512F__)
  const unsigned mask = (1u << count) - 1;
  if constexpr (std::is_same_v<Stored, double>) return _mm512_mask_storeu_pd(to, mask, values);
  if constexpr (std::is_same_v<Stored, float>) return _mm512_mask_storeu_ps(to, mask, values);
  if constexpr (std::is_same_v<Stored, NativeBFloat16>) {
    return _mm256_mask_storeu_epi16(to, mask, detail::round_natively(values));
  }
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<Stored, float>) {
    return _mm256_maskstore_ps(to, bit_cast<__m256i>(lane_numbers<int32_t>() < count), values);
  }
#endif
  store_some(to, values, count);
}

}  // namespace robustops
