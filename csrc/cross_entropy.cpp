// Runs the row kernel over a whole batch: losses, their gradient, and pseudo-labels.
#include "group_sums.h"
#include "row_kernel.h"
#include "tensors.h"

namespace robustops {
namespace {

// The fields of Rows in robustops/kernels/batches.py.
enum Field {
  kInput, kTarget, kGroup, kWeight, kSampleWeight, kLogitOffset, kTargetMargin, kPrior,
  kCurriculum, kBiasLogits, kNumGroups, kIgnoreIndex, kLabelSmoothing, kLogitScale, kIsBinary,
  kCountsWeights
};

std::optional<double> read_curriculum(Object curriculum) {
  if (curriculum.is_none()) return {};
  double share;
  TensorView(curriculum, "curriculum").dense(1).read(0, 1, &share);
  if (share >= 0 && share <= 1) return share;
  throw std::invalid_argument("curriculum must be in [0, 1], got " + std::to_string(share));
}

Rows parse(const pybind11::tuple& fields) {
  const auto field = [&](Field place) { return Object(PyTuple_GetItem(fields.ptr(), place)); };
  const TensorView input(field(kInput), "input"), target(field(kTarget), "target");
  const Shape shape{input.size(0), input.size(1), input.size(2)};
  if (shape.classes < 1 || shape.classes > 1 << 30) input.refuse("of 1 to 2^30 classes");
  const auto by_class = [&](Field place, const char* name) {
    return TensorView(field(place), name).dense(shape.classes);
  };
  std::vector<Matrix> biases;
  for (const Object logits : field(kBiasLogits)) {
    biases.push_back(TensorView(logits, "bias_logits").matrix(shape));
  }
  const bool is_soft = target.is_floating();
  return {shape,
          input.matrix(shape),
          is_soft ? Array{} : target.dense(shape.rows()),
          is_soft ? target.matrix(shape) : Matrix{},
          std::move(biases),
          TensorView(field(kPrior), "prior").matrix(shape),
          by_class(kWeight, "weight"),
          TensorView(field(kSampleWeight), "sample_weight").dense(shape.rows()),
          by_class(kLogitOffset, "logit_offset"),
          by_class(kTargetMargin, "target_margin"),
          read_grouping(field(kGroup), field(kNumGroups).cast<int64_t>(), shape.samples,
                        shape.positions),
          read_curriculum(field(kCurriculum)),
          field(kIgnoreIndex).cast<int64_t>(),
          field(kLabelSmoothing).cast<double>(),
          field(kLogitScale).cast<double>(),
          field(kIsBinary).cast<bool>(),
          field(kCountsWeights).cast<bool>()};
}

template <class T>
Saved<T> read_saved(const TensorView& saved, const Rows& rows) {
  const int count = saved.ndim() ? int(std::min<int64_t>(saved.size(0), kStatistics)) : 0;
  return {saved.values<T>(count * rows.shape.rows()), count};
}

// Calls run(a value of the type to compute in, a function that makes a kernel, rows per chunk).
template <class Run>
void with_kernel(const Rows& rows, bool writes_matrix, Run run) {
  with_compute_type(rows.input.dtype, [&](auto zero) {
    using T = decltype(zero);
    const ClassVectors<T> vectors(rows);
    const int64_t operands = 1 + bool(rows.scores) + int64_t(rows.bias_logits.size());
    const int64_t chunk_rows = rows_per_chunk(rows.shape.rows(), rows.shape.classes * operands + 4);
    const int64_t streams = operands + writes_matrix;
    const int elements = kBlockElements / (streams == 1 ? 1 : streams <= 3 ? 2 : 4);
    if (AcrossRows<T>::suits(rows.input, rows.shape)) {
      run(zero, [&] { return RowKernel<T, AcrossRows<T>>(rows, vectors, elements); }, round_up(chunk_rows, 64));
    } else {
      run(zero, [&] { return RowKernel<T, AlongClasses<T>>(rows, vectors, elements); }, chunk_rows);
    }
  });
}

// Calls visit(kernel, first row, rows) for every tile, in parallel.
template <class MakeKernel, class Visit>
void for_all_tiles(const Rows& rows, MakeKernel make_kernel, int64_t chunk_rows, int threads,
                   Visit visit) {
  parallel_for(divide_up(rows.shape.rows(), chunk_rows), threads, [&](int64_t chunk) {
    auto kernel = make_kernel();
    for_each_tile(chunk, chunk_rows, rows.shape.rows(), [&](int64_t first, int count) {
      kernel.begin_tile(first, count);
      visit(kernel, first, count);
    });
  });
}

// `output` takes a loss per row if there are no groups, and otherwise the groups' totals.
void forward(const pybind11::tuple& fields, Object output_object, Object saved_object, int threads) {
  const Rows rows = parse(fields);
  const TensorView output(output_object, "output", Origin::Fresh);
  const TensorView statistics(saved_object, "saved", Origin::Fresh);
  const int64_t row_count = rows.shape.rows(), groups = rows.grouping.groups;
  const pybind11::gil_scoped_release without_gil;
  with_kernel(rows, false, [&](auto zero, auto make_kernel, int64_t chunk_rows) {
    using T = decltype(zero);
    const Saved<T> saved = read_saved<T>(statistics, rows);
    const auto compute = [&](auto& kernel, T* losses) {
      kernel.compute_losses(losses);
      kernel.save_statistics(saved);
    };
    const auto write_losses = [&](T* all_losses) {
      for_all_tiles(rows, make_kernel, chunk_rows, threads, [&](auto& kernel, int64_t first, int count) {
        PerRow<T> losses;
        compute(kernel, losses);
        write_run(all_losses + first, 1, count, &losses[0]);
      });
    };
    if (groups == 0) return write_losses(output.required<T>(row_count));

    // With many groups a chunk is too short to pay for a table, so the sums get their own pass.
    std::unique_ptr<T[]> all_losses;
    if (chunk_rows < std::min(least_rows_per_table(groups), row_count)) {
      all_losses.reset(new T[row_count]);
      write_losses(all_losses.get());
    }
    const int64_t table_rows = all_losses ? rows_per_table(row_count, groups) : chunk_rows;
    double* const totals = output.required<double>(2 * groups);
    sum_by_group<T>(row_count, rows.grouping, table_rows, threads, totals, [&] {
      return [&, kernel = make_kernel()](int64_t first, int count, GroupedRows<T>& tile) mutable {
        kernel.begin_tile(first, count);
        tile.marks = kernel.marks();
        if (rows.counts_weights) kernel.read_class_weights(tile.count);
        if (all_losses) return read_run(&all_losses[first], 1, count, &tile.value[0]);
        compute(kernel, tile.value);
      };
    });
  });
}

void backward(const pybind11::tuple& fields, Object saved_object, Object upstream_object,
              Object coefficient_object, Object output, int threads) {
  const Rows rows = parse(fields);
  const int64_t groups = rows.grouping.groups;
  const TensorView statistics(saved_object, "saved");
  const Array upstream =
      TensorView(upstream_object, "upstream").strided(groups ? groups : rows.shape.rows());
  const double* coefficient =
      TensorView(coefficient_object, "coefficient", Origin::Fresh).values<double>(groups);
  const Matrix gradient = TensorView(output, "gradient", Origin::Fresh).matrix(rows.shape);
  const pybind11::gil_scoped_release without_gil;
  if (gradient.data != rows.input.data) gradient.advise_huge_pages(gradient.extent);
  with_kernel(rows, true, [&](auto zero, auto make_kernel, int64_t chunk_rows) {
    using T = decltype(zero);
    const Saved<T> saved = read_saved<T>(statistics, rows);
    const RowGradients<T> gradients(upstream, coefficient, rows.grouping);
    for_all_tiles(rows, make_kernel, chunk_rows, threads, [&](auto& kernel, int64_t first, int count) {
      PerRow<T> of_losses;
      gradients.read(first, count, kernel.marks(), of_losses);
      kernel.write_gradient(gradient, of_losses, saved);
    });
  });
}

void pseudo_labels(const pybind11::tuple& fields, Object output, int threads) {
  const Rows rows = parse(fields);
  const Matrix labels = TensorView(output, "labels", Origin::Fresh).matrix(rows.shape);
  const pybind11::gil_scoped_release without_gil;
  labels.advise_huge_pages(labels.extent);
  with_kernel(rows, true, [&](auto, auto make_kernel, int64_t chunk_rows) {
    for_all_tiles(rows, make_kernel, chunk_rows, threads,
                  [&](auto& kernel, int64_t, int) { kernel.write_pseudo_labels(labels); });
  });
}

}  // namespace

void bind_cross_entropy(pybind11::module_& module) {
  module.def("cross_entropy_forward", forward);
  module.def("cross_entropy_backward", backward);
  module.def("pseudo_labels", pseudo_labels);
}

}  // namespace robustops
