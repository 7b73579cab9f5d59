// Tensors as the loss kernels see them, and runs of their elements in the type being computed in.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <optional>

#include "tensor/dtypes.h"

namespace robustops {

// Rows are handled in tiles of this many, so that the work per row can run on vectors too.
constexpr int kTileRows = 256;

template <class T>
struct alignas(64) PerRow {
  T values[kTileRows];
  operator T*() { return values; }
  operator const T*() const { return values; }
};

// Short or strided runs. Inlining these would double the build's time.
template <class T, class Stored>
NEVER_INLINE void gather_run(const Stored* from, int64_t stride, int64_t count, T* to) {
  if constexpr (std::is_floating_point_v<Stored>) {
    for (int64_t i = 0; i < count; ++i) to[i] = T(from[i * stride]);
  } else {
    for (int64_t i = 0; i < count; i += kLanes<T>) {
      store_some(to + i, load_some<T>(from + i * stride, count - i, stride), count - i);
    }
  }
}

template <class T, class Stored>
NEVER_INLINE void scatter_run(Stored* to, int64_t stride, int64_t count, const T* from) {
  if constexpr (std::is_floating_point_v<Stored>) {
    for (int64_t i = 0; i < count; ++i) to[i * stride] = Stored(from[i]);
  } else {
    for (int64_t i = 0; i < count; i += kLanes<T>) {
      store_some(to + i * stride, load_some<T>(from + i, count - i), count - i, stride);
    }
  }
}

template <class T, class Stored>
ALWAYS_INLINE void read_run(const Stored* from, int64_t stride, int64_t count, T* to) {
  constexpr int W = kLanes<T>;
  if (stride != 1 || count < W) return gather_run(from, stride, count, to);
  for (int64_t i = 0; i < count - W; i += W) store(to + i, load_as<T>(from + i));
  // The last vector overlaps the one before it, which needs no mask.
  store(to + count - W, load_as<T>(from + count - W));
}

template <class T, class Stored>
ALWAYS_INLINE void write_run(Stored* to, int64_t stride, int64_t count, const T* from) {
  constexpr int W = kLanes<T>;
  if (stride != 1 || count < W) return scatter_run(to, stride, count, from);
  for (int64_t i = 0; i < count - W; i += W) store_as(to + i, load(from + i));
  store_as(to + count - W, load(from + count - W));
}

// Asks for memory a little at a time while arithmetic runs, so that the two overlap.
// A prefetch never faults, so the address may lie outside any tensor.
struct Lookahead {
  uintptr_t first;
  int64_t row_step, class_step;

  ALWAYS_INLINE void touch(int row, int k) const {
    __builtin_prefetch(reinterpret_cast<const void*>(first + row * row_step + k * class_step));
  }
};

struct Operand {
  void* data = nullptr;
  DType dtype = DType::Float32;

  explicit operator bool() const { return data != nullptr; }

  int64_t element_bytes() const {
    constexpr int8_t kBytes[] = {8, 4, 2, 2, 8, 4, 2, 1, 1};
    return kBytes[int(dtype)];
  }

  // The steps are counted in elements.
  Lookahead ahead_from(int64_t element, int64_t row_step, int64_t class_step) const {
    const int64_t bytes = element_bytes();
    return {reinterpret_cast<uintptr_t>(data) + element * bytes, row_step * bytes,
            class_step * bytes};
  }

  // A large fresh buffer otherwise spends longer on page faults than on arithmetic.
  void advise_huge_pages([[maybe_unused]] int64_t elements) const {
#ifdef MADV_HUGEPAGE
    constexpr uintptr_t kPage = 2 << 20;
    const uintptr_t address = reinterpret_cast<uintptr_t>(data);
    const uintptr_t begin = (address + kPage - 1) / kPage * kPage;
    const uintptr_t end = (address + elements * element_bytes()) / kPage * kPage;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  }
};

// One value per row, class or group. Integer arrays are always dense.
struct Array : Operand {
  int64_t stride = 0;

  template <class T>
  NEVER_INLINE void read(int64_t first, int64_t count, T* to) const {
    with_float_type(dtype, [&](auto stored) {
      read_run(static_cast<const decltype(stored)*>(data) + first * stride, stride, count, to);
    });
  }

  // As `read`, for an array that may hold integers.
  template <class T>
  NEVER_INLINE void read_numbers(int64_t first, int count, T* __restrict to) const {
    if (dtype < DType::Int64) return read(first, count, to);
    with_integer_type(dtype, [&](auto stored) {
      const auto* __restrict from = static_cast<const decltype(stored)*>(data) + first;
      for (int i = 0; i < count; ++i) to[i] = T(from[i]);
    });
  }

  template <class T>
  NEVER_INLINE void write(int64_t first, int64_t count, const T* from) const {
    with_float_type(dtype, [&](auto stored) {
      write_run(static_cast<decltype(stored)*>(data) + first * stride, stride, count, from);
    });
  }
};

// Logits are (samples, classes, positions), and a row is one position of one sample.
struct Shape {
  int64_t samples, classes, positions;
  int64_t rows() const { return samples * positions; }
};

// A tensor of that shape, seen as runs of rows that lie one stride apart.
struct Matrix : Operand {
  int64_t class_stride = 0, row_stride = 0, run_stride = 0, run_rows = 1;
  int64_t extent = 0;  // From the first element to just past the last.

  Matrix() = default;
  Matrix(const Operand& operand, const int64_t (&strides)[3], const Shape& shape)
      : Operand(operand) {
    const auto [sample_step, class_step, position_step] = strides;
    class_stride = shape.classes == 1 ? 1 : class_step;
    row_stride = shape.positions == 1 ? sample_step : position_step;
    run_stride = sample_step;
    const bool samples_adjoin = sample_step == shape.positions * row_stride;
    run_rows = samples_adjoin ? shape.rows() : shape.positions;
    extent = (shape.samples - 1) * sample_step + (shape.classes - 1) * class_step +
             (shape.positions - 1) * position_step + 1;
  }

  bool has_equal_rows() const { return row_stride == 0 && run_stride == 0; }

  bool is_one_run(int64_t first_row, int rows) const {
    return first_row + rows <= run_rows || first_row % run_rows + rows <= run_rows;
  }

  int64_t offset_of(int64_t row, int64_t class_id) const {
    const int64_t run = row < run_rows ? 0 : row / run_rows;
    return run * run_stride + (row - run * run_rows) * row_stride + class_id * class_stride;
  }

  // Calls visit(address of class 0, rows already visited, rows in this run).
  template <class Visit>
  ALWAYS_INLINE void for_each_run(int64_t first_row, int rows, Visit visit) const {
    with_float_type(dtype, [&](auto stored) INLINE_LAMBDA {
      int64_t run = first_row < run_rows ? 0 : first_row / run_rows;
      int64_t skipped = first_row - run * run_rows;
      for (int done = 0; done < rows; ++run, skipped = 0) {
        const int count = int(std::min<int64_t>(rows - done, run_rows - skipped));
        visit(static_cast<decltype(stored)*>(data) + run * run_stride + skipped * row_stride, done,
              count);
        done += count;
      }
    });
  }
};

}  // namespace robustops
