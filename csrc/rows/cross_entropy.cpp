// Runs the row kernel over a whole batch: losses, their gradient, and pseudo-labels.
#include "rows/row_kernel.h"

namespace robustops {
namespace {

// The fields of Rows in robustops/kernels/interface.py.
enum Field {
  kInput,
  kTarget,
  kGroup,
  kWeight,
  kSampleWeight,
  kLogitOffset,
  kTargetMargin,
  kPrior,
  kCurriculum,
  kBiasLogits,
  kNumGroups,
  kIgnoreIndex,
  kLabelSmoothing,
  kLogitScale,
  kIsBinary,
  kCountsWeights,
  kHostCurriculum
};

std::optional<double> read_curriculum(Object curriculum, Object number) {
  if (!number.is_none()) return number.cast<double>();
  if (curriculum.is_none()) return {};
  double share;
  TensorView(curriculum, "curriculum").dense(1).read(0, 1, &share);
  if (share >= 0 && share <= 1) return share;
  throw std::invalid_argument("curriculum must be in [0, 1], got " + std::to_string(share));
}

Rows parse(Object batch) {
  const auto field = [&](Field place) { return robustops::field(batch, place); };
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
          read_curriculum(field(kCurriculum), field(kHostCurriculum)),
          field(kIgnoreIndex).cast<int64_t>(),
          field(kLabelSmoothing).cast<double>(),
          field(kLogitScale).cast<double>(),
          field(kIsBinary).cast<bool>(),
          field(kCountsWeights).cast<bool>() && !is_soft && !field(kWeight).is_none() &&
              field(kGroup).is_none()};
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
      run(
          zero, [&] { return RowKernel<T, AcrossRows<T>>(rows, vectors, elements); },
          round_up(chunk_rows, 64));
    } else {
      run(zero, [&] { return RowKernel<T, AlongClasses<T>>(rows, vectors, elements); }, chunk_rows);
    }
  });
}

void forward(Object batch, Object head, int kind, Object result, Object coefficient, Object saved,
             Object gradient, double upstream, int threads) {
  const Rows rows = parse(batch);
  ForwardPass pass(rows.shape.rows(), rows.grouping, head, HeadKind(kind), result, coefficient,
                   saved, threads);
  const Matrix early = TensorView(gradient, "gradient", Origin::Fresh).matrix(rows.shape);
  if (early) early.advise_huge_pages(early.extent);
  with_kernel(rows, bool(early), [&](auto zero, auto make_kernel, int64_t chunk_rows) {
    pass.run<decltype(zero)>(make_kernel, chunk_rows, early, upstream, bool(rows.scores));
  });
}

void backward(Object batch, Object saved, Object upstream, Object coefficient, Object output,
              int threads) {
  const Rows rows = parse(batch);
  const BackwardPass pass(rows.shape.rows(), rows.grouping, saved, upstream, coefficient, threads);
  const Matrix gradient = TensorView(output, "gradient", Origin::Fresh).matrix(rows.shape);
  if (gradient.data != rows.input.data) gradient.advise_huge_pages(gradient.extent);
  with_kernel(rows, true, [&](auto zero, auto make_kernel, int64_t chunk_rows) {
    pass.run<decltype(zero)>(make_kernel, chunk_rows, gradient);
  });
}

void pseudo_labels(Object batch, Object output, int threads) {
  const Rows rows = parse(batch);
  const Matrix labels = TensorView(output, "labels", Origin::Fresh).matrix(rows.shape);
  const pybind11::gil_scoped_release without_gil;
  labels.advise_huge_pages(labels.extent);
  with_kernel(rows, true, [&](auto, auto make_kernel, int64_t chunk_rows) {
    for_all_tiles(rows.shape.rows(), make_kernel, chunk_rows, threads,
                  [&](auto& kernel, int64_t, int) { kernel.write_pseudo_labels(labels); });
  });
}

}  // namespace

void bind_cross_entropy(pybind11::module_& module) {
  module.def("rows_forward", forward);
  module.def("rows_backward", backward);
  module.def("pseudo_labels", pseudo_labels);
}

}  // namespace robustops
