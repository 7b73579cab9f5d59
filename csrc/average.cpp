// average += weight * (value - average) over many tensors at once.
#include <pybind11/pybind11.h>

#include "tensor/dtypes.h"
#include "tensor/parallel.h"

namespace robustops {
namespace {

// One row of the table that robustops/kernels/cpu/average.py builds. The rows are laid end to
// end on one axis, which the tasks divide evenly whatever the sizes of the tensors.
struct Span {
  int64_t average, value, size, average_type, value_type, end;
};

constexpr int64_t kTaskSize = 1 << 15;

// The hardware's own prefetcher stops at the end of each page. A prefetch past the end of a tensor
// cannot fault.
ALWAYS_INLINE void prefetch_ahead(const void* address) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + 4096));
}

// robustops/kernels/reference/average.py explains the arithmetic. Its test, that the lost part is
// more than `dither` places, takes fewer instructions here: times gain = 0.5 / dither, such a part
// survives rounding, and the move that it causes is then cut to one place.
template <class T>
ALWAYS_INLINE Vec<T> blend(Vec<T> average, Vec<T> value, T weight, T gain) {
  using Ints = Vec<Int<T>>;
  const Vec<T> difference = average - value;
  const Vec<T> nearest = average - weight * difference;
  const Vec<T> lost = (average - nearest) - weight * difference;
  const auto bits = bit_cast<Vec<Bits<T>>>(nearest);
  const Ints low = bit_cast<Ints>(bits - 1), high = bit_cast<Ints>(bits + 1);
  const Ints moved = bit_cast<Ints>(nearest + gain * lost);
  const Vec<T> placed = bit_cast<Vec<T>>(max(moved < high ? moved : high, low));
  // NaN if the difference was not finite, or if the move was to the place below a zero.
  const Vec<T> trouble = lost + placed;
  return trouble != trouble ? (1 - weight) * average + weight * value : placed;
}

template <class T, class Average, class Value, class Combine>
ALWAYS_INLINE void combine_into(Average* averages, const Value* values, int64_t size,
                                Combine combine) {
  int64_t done = 0;
  for (; done + kLanes<T> <= size; done += kLanes<T>) {
    prefetch_ahead(averages + done);
    prefetch_ahead(values + done);
    store_as(averages + done, combine(load_as<T>(averages + done), load_as<T>(values + done)));
  }
  if (const int64_t rest = size - done) {
    const auto result =
        combine(load_some<T>(averages + done, rest), load_some<T>(values + done, rest));
    store_some(averages + done, result, rest);
  }
}

template <class Average, class Value>
void update(Average* averages, const Value* values, int64_t size, double exact_weight,
            double dither) {
  using T = std::conditional_t<std::is_same_v<Average, double>, double, float>;
  const T weight = T(exact_weight);
  const T gain = T(0.5 / std::max(dither, 0x1p-22));
  const auto load_value = [](Vec<T>, Vec<T> value) INLINE_LAMBDA { return value; };
  const auto move_towards = [=](Vec<T> average, Vec<T> value)
                                INLINE_LAMBDA { return blend<T>(average, value, weight, gain); };
  if (weight == 1) {
    combine_into<T>(averages, values, size, load_value);
  } else if (weight != 0) {
    combine_into<T>(averages, values, size, move_towards);
  }
}

void update_part(const Span& span, int64_t first, int64_t size, double weight, double dither) {
  if (DType(span.average_type) == DType::UInt8) {
    std::memcpy(reinterpret_cast<char*>(span.average) + first,
                reinterpret_cast<const char*>(span.value) + first, size);
    return;
  }
  with_float_type(DType(span.average_type), [&](auto average) {
    with_float_type(DType(span.value_type), [&](auto value) {
      update(reinterpret_cast<decltype(average)*>(span.average) + first,
             reinterpret_cast<const decltype(value)*>(span.value) + first, size, weight, dither);
    });
  });
}

void average(int64_t table, int64_t rows, double weight, double dither, int threads) {
  const Span* const spans = reinterpret_cast<const Span*>(table);
  const Span* const last = spans + rows - 1;
  parallel_for(divide_up(last->end, kTaskSize), threads, [=](int64_t task) {
    const int64_t begin = task * kTaskSize, end = begin + kTaskSize;
    const Span* span =
        std::partition_point(spans, last, [=](const Span& row) { return row.end <= begin; });
    for (; span <= last; ++span) {
      const int64_t start = span == spans ? 0 : span[-1].end;
      if (start >= end) break;
      const int64_t first = std::max<int64_t>(begin - start, 0);
      const int64_t size = std::min(span->size, end - start) - first;
      if (size > 0) update_part(*span, first, size, weight, dither);
    }
  });
}

}  // namespace

void bind_average(pybind11::module_& module) {
  module.def("average", &average, pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace robustops
