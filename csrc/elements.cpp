// Losses of single elements: given ones, binary cross-entropy on logits, and squared error.
// robustops/kernels/reference/elements.py defines the formulas.
#include "simd/maths.h"
#include "step/passes.h"

namespace robustops {
namespace {

// The fields of Elements in robustops/kernels/interface.py.
enum Field {
  kInput,
  kGroup,
  kMask,
  kTarget,
  kSampleWeight,
  kPosWeight,
  kLogitOffset,
  kNumGroups,
  kIsSigmoid,
  kIgnoreIndex,
  kSampleWeightRepeat,
  kPosWeightRepeat,
  kLogitOffsetRepeat
};

// Row i has the value at i / repeat % length.
struct Repeating {
  Array values;
  int64_t length, repeat;
};

struct Elements {
  int64_t rows;
  Array input, target;
  Grouping grouping;
  const uint8_t* mask;
  Repeating sample_weight, pos_weight, logit_offset;
  bool is_sigmoid;
  int64_t ignore_index;
};

Elements parse(Object batch) {
  const TensorView input(field(batch, kInput), "input");
  const int64_t rows = input.size();
  const auto repeating = [&](Field place, Field repeat_place, const char* name) -> Repeating {
    if (field(batch, place).is_none()) return {};
    const TensorView vector(field(batch, place), name);
    const int64_t repeat = field(batch, repeat_place).cast<int64_t>();
    if (vector.size() < 1 || repeat < 1) vector.refuse("a vector that is not empty");
    return {vector.dense(vector.size()), vector.size(), repeat};
  };
  return {rows,
          input.dense(rows),
          TensorView(field(batch, kTarget), "target").dense(rows),
          read_grouping(field(batch, kGroup), field(batch, kNumGroups).cast<int64_t>(),
                        input.size(0), input.size(1) * input.size(2)),
          TensorView(field(batch, kMask), "mask").values<uint8_t>(rows),
          repeating(kSampleWeight, kSampleWeightRepeat, "sample_weight"),
          repeating(kPosWeight, kPosWeightRepeat, "pos_weight"),
          repeating(kLogitOffset, kLogitOffsetRepeat, "logit_offset"),
          field(batch, kIsSigmoid).cast<bool>(),
          field(batch, kIgnoreIndex).cast<int64_t>()};
}

template <class T>
class Cycle {
 public:
  explicit Cycle(const Repeating& source) : source_(source) {
    if (!source.values || source.length >= kTileRows) return;
    // A short vector is laid end to end, so that a tile reads it in at most two runs.
    tiled_.resize(round_up(kTileRows, source.length));
    source.values.read(0, source.length, tiled_.data());
    for (size_t i = source.length; i < tiled_.size(); ++i) tiled_[i] = tiled_[i - source.length];
    source_ = {{{tiled_.data(), kTypeCode<T>}, 1}, int64_t(tiled_.size()), source.repeat};
  }

  explicit operator bool() const { return bool(source_.values); }

  void read(int64_t first, int count, T* to) const {
    const auto& [values, length, repeat] = source_;
    PerRow<T> distinct;
    T* const into = repeat == 1 ? to : &distinct[0];
    const int64_t start = first / repeat % length,
                  size = (first + count - 1) / repeat - first / repeat + 1;
    const int64_t before_end = std::min(size, length - start);
    values.read(start, before_end, into);
    values.read(0, size - before_end, into + before_end);
    if (repeat == 1) return;
    for (int64_t begin = 0, run = repeat - first % repeat, i = 0; begin < count;
         run = repeat, ++i) {
      std::fill_n(to + begin, std::min(run, count - begin), distinct[i]);
      begin += std::min<int64_t>(run, count);
    }
  }

 private:
  Repeating source_;
  std::vector<T> tiled_;
};

template <class T>
struct Cycles {
  Cycle<T> sample_weight, pos_weight, logit_offset;
};

template <class T>
class ElementKernel {
  using V = Vec<T>;
  static constexpr int W = kLanes<T>;

 public:
  ElementKernel(const Elements& batch, const Cycles<T>& cycles) : batch_(batch), cycles_(cycles) {}

  void begin_tile(int64_t first, int count) {
    first_ = first, count_ = count;
    if (batch_.mask) {
      const uint8_t* __restrict bytes = batch_.mask + first;
      for (int i = 0; i < count; ++i) marks_[i] = bytes[i] ? 0 : kIgnored;
    }
    if (!batch_.target) return;
    batch_.target.read_numbers(first, count, &target_[0]);
    if (batch_.is_sigmoid) mark_unlabelled();
  }

  const Int<T>* marks() const { return marks_; }
  void read_counts(T*) const {}

  void compute_losses(T* losses, Saved<T>) { compute<true, false>(losses, {}, nullptr); }

  void write_gradient(const Array& gradient, T* upstream, Saved<T>) {
    compute<false, true>(nullptr, gradient, upstream);
  }

  void compute_both(T* losses, Saved<T>, const Array& gradient, T* upstream) {
    compute<true, true>(losses, gradient, upstream);
  }

 private:
  void mark_unlabelled() {
    std::fill(&target_[count_], &target_[round_up(count_, W)], T(0));
    const T ignored = T(batch_.ignore_index);
    Vec<Int<T>> strays{};
    for (int i = 0; i < count_; i += W) {
      const V y = load(&target_[i]);
      const auto unmasked = batch_.mask ? load(&marks_[i]) : Vec<Int<T>>{};
      const auto marks = y == ignored ? splat(Int<T>(kIgnored)) : unmasked;
      store(&marks_[i], marks);
      // NaN passes, and makes the loss NaN.
      strays |= max(y - T(1), -y) > T(0) ? ~marks : Vec<Int<T>>{};
    }
    if (is_all_zero(strays)) return;
    throw std::invalid_argument(
        "target must lie in [0, 1] or be ignore_index; for a regression use loss=\"squared\"");
  }

  // A zero weight contributes 0 even on an infinite logit.
  static ALWAYS_INLINE V times_unless_zero(V weight, V value) {
    return weight == T(0) ? V{} : weight * value;
  }

  // Leaves each row's gradient in `upstream`, on its way to `gradient`.
  template <bool Losses, bool Gradients>
  NEVER_INLINE void compute(T* losses, const Array& gradient, T* upstream) {
    const bool is_plain = !batch_.target && !cycles_.sample_weight && batch_.grouping.groups > 0;
    if (is_plain) {  // The sums and `upstream` leave the ignored rows out by themselves.
      if (Losses) batch_.input.read(first_, count_, losses);
    } else {
      read_inputs();
      if (!batch_.target) {
        for_each<Losses, Gradients>(
            losses, upstream, [](int, V z) INLINE_LAMBDA { return std::pair{z, splat(T(1))}; });
      } else if (!batch_.is_sigmoid) {
        for_each<Losses, Gradients>(losses, upstream, [&](int i, V z) INLINE_LAMBDA {
          const V error = z - load(&target_[i]);
          return std::pair{error * error, error + error};
        });
      } else {
        const bool has_weights = bool(cycles_.pos_weight);
        for_each<Losses, Gradients>(losses, upstream, [&](int i, V z) INLINE_LAMBDA {
          const V y = load(&target_[i]), no = T(1) - y;
          const V yes = has_weights ? y * load(&pos_weight_[i]) : y;
          const V small = exp_nonpositive(negative_magnitude(z));
          // The weight of the label that z speaks against, and of the one that it speaks for.
          const V against = z < T(0) ? yes : no, agreeing = z < T(0) ? no : yes;
          const V loss = (yes + no) * log_of_sum(splat(T(1)), small) -
                         times_unless_zero(against, negative_magnitude(z));
          const V slope = (against - agreeing * small) / (T(1) + small);
          return std::pair{loss, z < T(0) ? -slope : slope};
        });
      }
    }
    if (Gradients) gradient.write(first_, count_, upstream);
  }

  void read_inputs() {
    batch_.input.read(first_, count_, &input_[0]);
    if (cycles_.sample_weight) cycles_.sample_weight.read(first_, count_, sample_weight_);
    if (cycles_.pos_weight) cycles_.pos_weight.read(first_, count_, pos_weight_);
    if (!cycles_.logit_offset) return;
    cycles_.logit_offset.read(first_, count_, offset_);
    for (int i = 0; i < count_; i += W) store(&input_[i], load(&input_[i]) + load(&offset_[i]));
  }

  // formula(first row of a vector, its inputs) gives the losses and their derivatives.
  template <bool Losses, bool Gradients, class Formula>
  ALWAYS_INLINE void for_each(T* losses, T* upstream, Formula formula) {
    const bool is_weighted = bool(cycles_.sample_weight);
    const int64_t next = first_ + count_;
    const Lookahead inputs = batch_.input.ahead_from(next, 1, 0);
    const Lookahead targets = (batch_.target ? batch_.target : batch_.input).ahead_from(next, 1, 0);
    for (int i = 0, count = count_; i < count; i += W) {
      inputs.touch(i, 0), targets.touch(i, 0);
      const auto [loss, slope] = formula(i, load(&input_[i]));
      const V weight = is_weighted ? load(&sample_weight_[i]) : splat(T(1));
      const auto is_ignored = load(&marks_[i]) < 0;
      if (Losses) store(losses + i, is_ignored ? V{} : loss * weight);
      if (Gradients) store(upstream + i, is_ignored ? V{} : load(upstream + i) * weight * slope);
    }
  }

  const Elements& batch_;
  const Cycles<T>& cycles_;
  int64_t first_ = 0;
  int count_ = 0;
  PerRow<Int<T>> marks_{};
  PerRow<T> input_, target_, sample_weight_, pos_weight_, offset_;
};

// Calls run(a value of the type to compute in, a function that makes a kernel, rows per chunk).
template <class Run>
void with_kernel(const Elements& batch, Run run) {
  with_compute_type(batch.input.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Cycles<T> cycles{Cycle<T>(batch.sample_weight), Cycle<T>(batch.pos_weight),
                           Cycle<T>(batch.logit_offset)};
    const int64_t chunk_rows = batch.target ? rows_per_chunk(batch.rows, batch.is_sigmoid ? 4 : 3)
                                            : rows_per_table(batch.rows, batch.grouping.groups);
    run(zero, [&] { return ElementKernel<T>(batch, cycles); }, chunk_rows);
  });
}

void forward(Object fields, Object head, int kind, Object result, Object coefficient, Object saved,
             Object gradient, double upstream, int threads) {
  const Elements batch = parse(fields);
  ForwardPass pass(batch.rows, batch.grouping, head, HeadKind(kind), result, coefficient, saved,
                   threads);
  const Array early = TensorView(gradient, "gradient", Origin::Fresh).dense(batch.rows);
  if (early) early.advise_huge_pages(batch.rows);
  with_kernel(batch, [&](auto zero, auto make_kernel, int64_t chunk_rows) {
    pass.run<decltype(zero)>(make_kernel, chunk_rows, early, upstream,
                             !batch.mask && !batch.is_sigmoid);
  });
}

void backward(Object fields, Object saved, Object upstream, Object coefficient, Object output,
              int threads) {
  const Elements batch = parse(fields);
  const BackwardPass pass(batch.rows, batch.grouping, saved, upstream, coefficient, threads);
  const Array gradient = TensorView(output, "gradient", Origin::Fresh).dense(batch.rows);
  gradient.advise_huge_pages(batch.rows);
  with_kernel(batch, [&](auto zero, auto make_kernel, int64_t chunk_rows) {
    // The backward pass has no table of sums to pay for.
    pass.run<decltype(zero)>(make_kernel, std::min(chunk_rows, rows_per_chunk(batch.rows, 2)),
                             gradient);
  });
}

}  // namespace

void bind_elements(pybind11::module_& module) {
  module.def("elements_forward", forward);
  module.def("elements_backward", backward);
}

}  // namespace robustops
