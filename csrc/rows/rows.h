// A batch of logits with its targets and options; Rows in robustops/kernels/interface.py.
#pragma once

#include <vector>

#include "simd/maths.h"
#include "tensor/ids.h"

namespace robustops {

struct Rows {
  Shape shape;
  Matrix input;
  Array labels;   // Index targets,
  Matrix scores;  // or soft targets.
  std::vector<Matrix> bias_logits;
  Matrix prior;
  Array weight, sample_weight, logit_offset, target_margin;
  Grouping grouping;
  std::optional<double> curriculum;
  int64_t ignore_index;
  double label_smoothing;
  double logit_scale;
  bool is_binary;
  bool counts_weights;

  bool is_debiased() const { return prior || !bias_logits.empty(); }
};

// A value per class, in the type being computed in, aligned and padded to whole vectors.
template <class T>
class ClassVector {
 public:
  ClassVector() = default;
  ClassVector(const Array& array, int64_t classes) : vectors_(array ? classes / kLanes<T> + 1 : 0) {
    if (array) array.read(0, classes, data());
  }

  bool empty() const { return vectors_.empty(); }
  T* data() { return reinterpret_cast<T*>(vectors_.data()); }
  const T* data() const { return reinterpret_cast<const T*>(vectors_.data()); }

 private:
  struct alignas(kVectorBytes) Aligned {
    T lanes[kLanes<T>];
  };
  std::vector<Aligned> vectors_;
};

template <class T>
struct ClassVectors {
  ClassVector<T> weight, logit_offset, target_margin;
  ClassVector<T> shared_prior;  // A prior that is the same for all rows; its log under softmax.
  T total_weight;

  explicit ClassVectors(const Rows& rows) {
    const int64_t classes = rows.shape.classes;
    const auto copy = [=](const Array& array) { return ClassVector<T>(array, classes); };
    weight = copy(rows.weight);
    logit_offset = copy(rows.logit_offset);
    target_margin = copy(rows.target_margin);
    double total = rows.weight ? 0 : double(classes);
    if (rows.weight && rows.label_smoothing > 0) {
      for (int64_t k = 0; k < classes; ++k) total += weight.data()[k];
    }
    total_weight = T(total);
    if (!rows.prior || !rows.prior.has_equal_rows()) return;
    shared_prior = copy(Array{rows.prior, rows.prior.class_stride});
    for (int64_t k = 0; k < classes && !rows.is_binary; k += kLanes<T>) {
      store(shared_prior.data() + k, log_nonnegative(load(shared_prior.data() + k)));
    }
  }
};

}  // namespace robustops
