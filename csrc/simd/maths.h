// exp and log on vectors, to a few units in the last place, for the ranges that losses need.
#pragma once

#include <array>

#include "simd/vectors.h"

namespace robustops {
namespace detail {

template <class T>
constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
template <class T>
constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;

constexpr long double kLn2 = 0.693147180559945309417232121458176568L;

// exp(r) for |r| <= ln(2) / 2: Taylor's series for double, and a minimax fit for float.
template <class T>
constexpr auto exp_series() {
  if constexpr (std::is_same_v<T, float>) {
    return std::array{1.0f,         0.999999707f,  0.499991492f,
                      0.166676366f, 0.0418979756f, 0.00829030623f};
  } else {
    std::array<T, 14> series{};
    T term = 1;
    for (size_t k = 0; k < series.size(); term /= T(++k)) series[k] = term;
    return series;
  }
}

// 2 / (2k + 1), the series of 2 atanh(s) / s in s squared.
template <class T, int Terms = sizeof(T) == 8 ? 11 : 5>
constexpr std::array<T, Terms> log_series() {
  std::array<T, Terms> series{};
  for (int k = 0; k < Terms; ++k) series[k] = T(2) / T(2 * k + 1);
  return series;
}

template <class V, size_t Terms>
ALWAYS_INLINE V polynomial(V x, const std::array<Element<V>, Terms>& series) {
  V sum = splat(series[Terms - 1]);
#pragma GCC unroll 16
  for (size_t k = 2; k <= Terms; ++k) sum = sum * x + series[Terms - k];
  return sum;
}

// Adding this rounds a number to an integer, and leaves its biased value in the lowest bits.
template <class T>
constexpr T kRounder = T(3) * T(Bits<T>(1) << (kMantissaBits<T> - 1)) + T(kExponentBias<T>);

}  // namespace detail

// exp(x) for x <= 0. NaN stays NaN. Subnormal results may become 0.
template <class V>
ALWAYS_INLINE V exp_nonpositive(V x) {
  using namespace detail;
  using T = Element<V>;
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) {
    // 2^y = 2^floor(y) 2^f, with a minimax fit on [0, 1). These instructions save a third.
    constexpr std::array fit{1.0f,          0.693151312f,   0.24016445f,
                             0.0557999134f, 0.00901702994f, 0.00186713025f};
    const V y = x * T(1 / kLn2);
    const V fraction = _mm512_maskz_reduce_ps(0xFFFF, y, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_maskz_scalef_ps(0xFFFF, polynomial(fraction, fit), y);
  }
#endif
  constexpr auto series = exp_series<T>();
  const V biased = x * T(1 / kLn2) + kRounder<T>;
  const V exponent = biased - kRounder<T>;
  // One step is enough: it loses no more than the subtraction that made x already has.
  const V remainder = x - exponent * T(kLn2);
  const V power = bit_cast<V>(bit_cast<Vec<Bits<T>>>(biased) << kMantissaBits<T>);
  constexpr T kSmallest = T(2 - kExponentBias<T>) * T(kLn2);
  return x < kSmallest ? V{} : polynomial(remainder, series) * power;
}

// log(a + b) for a sum that is a positive normal number, or NaN.
// The sum is not rounded first, so log_of_sum(1, x) is log1p(x).
template <class V>
ALWAYS_INLINE V log_of_sum(V a, V b) {
  using namespace detail;
  using T = Element<V>;
  using B = Vec<Bits<T>>;
  constexpr auto series = log_series<T>();
  // a + b = 2^k m with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
  const B biased = bit_cast<B>((a + b) * T(1.4142135623730951)) >> kMantissaBits<T>;
  const V power = bit_cast<V>(biased << kMantissaBits<T>);
  const V shifted = bit_cast<V>(biased + bit_cast<Bits<T>>(kRounder<T> - T(kExponentBias<T>)));
  const V excess = (a - power) + b;
  const V s = excess / (excess + (power + power));
  return s * polynomial(s * s, series) + (shifted - kRounder<T>)*T(kLn2);
}

// log(x) for finite x >= 0, with subnormals taken as 0. Anything else gives NaN.
template <class V>
ALWAYS_INLINE V log_nonnegative(V x) {
  using T = Element<V>;
  const V result = x < std::numeric_limits<T>::min() ? splat(-kInfinity<T>) : log_of_sum(x, V{});
  return x < T(0) ? splat(std::numeric_limits<T>::quiet_NaN()) : result;
}

template <class V>
ALWAYS_INLINE V negative_magnitude(V x) {
  using T = Element<V>;
  return bit_cast<V>(bit_cast<Vec<Bits<T>>>(x) | bit_cast<Bits<T>>(T(-0.0)));
}

template <class V>
ALWAYS_INLINE V sigmoid(V x) {
  using T = Element<V>;
  const V small = exp_nonpositive(negative_magnitude(x));
  return (x < T(0) ? small : splat(T(1))) / (T(1) + small);
}

}  // namespace robustops
