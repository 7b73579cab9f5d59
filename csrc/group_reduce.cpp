// Per-group sums and counts of any per-row values, and their gradient.
#include "group_sums.h"
#include "tensors.h"

namespace robustops {
namespace {

// Values in robustops/kernels/batches.py.
using Fields = std::tuple<Object, Object, Object, int64_t>;

struct Values {
  int64_t rows;
  Array values;
  Grouping grouping;
  const uint8_t* mask;

  // Without a mask, the marks stay 0.
  template <class I>
  void read_marks(int64_t first, int count, I* marks) const {
    if (mask == nullptr) return;
    const uint8_t* __restrict bytes = mask + first;
    for (int i = 0; i < count; ++i) marks[i] = bytes[i] ? 0 : kIgnored;
  }
};

Values parse(const Fields& fields) {
  const auto& [input, group, mask, groups] = fields;
  const TensorView values(input, "values");
  const int64_t rows = values.size();
  return {rows, values.dense(rows),
          read_grouping(group, groups, values.size(0), values.size(1) * values.size(2)),
          TensorView(mask, "mask").values<uint8_t>(rows)};
}

void forward(const Fields& fields, Object output, int threads) {
  const Values batch = parse(fields);
  const int64_t groups = batch.grouping.groups;
  double* const totals = TensorView(output, "totals", Origin::Fresh).required<double>(2 * groups);
  const pybind11::gil_scoped_release without_gil;
  with_compute_type(batch.values.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto make_reader = [&] {
      return [&, marks = PerRow<Int<T>>{}](int64_t first, int count, GroupedRows<T>& tile) mutable {
        batch.read_marks(first, count, &marks[0]);
        tile.marks = marks;
        batch.values.read(first, count, &tile.value[0]);
      };
    };
    sum_by_group<T>(batch.rows, batch.grouping, rows_per_table(batch.rows, groups), threads, totals,
                    make_reader);
  });
}

void backward(const Fields& fields, Object upstream_object, Object coefficient_object,
              Object output, int threads) {
  const Values batch = parse(fields);
  const int64_t rows = batch.rows, groups = batch.grouping.groups;
  const Array upstream = TensorView(upstream_object, "upstream").strided(groups);
  const double* coefficient =
      TensorView(coefficient_object, "coefficient", Origin::Fresh).values<double>(groups);
  const Array gradient = TensorView(output, "gradient", Origin::Fresh).dense(rows);
  const pybind11::gil_scoped_release without_gil;
  gradient.advise_huge_pages(rows);
  with_compute_type(gradient.dtype, [&](auto zero) {
    using T = decltype(zero);
    const RowGradients<T> gradients(upstream, coefficient, batch.grouping);
    const int64_t chunk_rows = rows_per_chunk(rows, 2);
    parallel_for(divide_up(rows, chunk_rows), threads, [&](int64_t chunk) {
      PerRow<Int<T>> marks{};
      PerRow<T> values;
      for_each_tile(chunk, chunk_rows, rows, [&](int64_t first, int count) {
        batch.read_marks(first, count, &marks[0]);
        gradients.read(first, count, marks, values);
        gradient.write(first, count, &values[0]);
      });
    });
  });
}

}  // namespace

void bind_group_reduce(pybind11::module_& module) {
  module.def("group_reduce_forward", forward);
  module.def("group_reduce_backward", backward);
}

}  // namespace robustops
