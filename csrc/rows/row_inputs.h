// Reads a tile's logits with their options applied, its targets, and its biased ensemble.
#pragma once

#include "rows/tile.h"

namespace robustops {

template <class T, class Layout>
class RowInputs : public Tile<T, Layout> {
  using V = Vec<T>;
  using Base = Tile<T, Layout>;

 public:
  RowInputs(const Rows& rows, const ClassVectors<T>& vectors, int block_elements)
      : Base(rows, block_elements),
        vectors_(vectors),
        spread_(T(rows.label_smoothing / double(rows.shape.classes))) {}

  // What each row adds to its group's count, where that is not 1.
  void read_counts(T* to) const {
    if (rows_.counts_weights) look_up(vectors_.weight, to);
  }

 protected:
  using Base::at, Base::by_class, Base::change_targets, Base::fill, Base::look_up, Base::next_block,
      Base::read, Base::values_of, Base::count_, Base::first_row_, Base::output_, Base::rows_;

  void read_row_options() {
    if (rows_.sample_weight) rows_.sample_weight.read(first_row_, count_, &sample_weight_[0]);
    if (rows_.target_margin) look_up(vectors_.target_margin, margin_);
    if (rows_.weight && rows_.labels) look_up(vectors_.weight, class_weight_);
  }

  template <class Use>
  ALWAYS_INLINE void with_class_weights(const Region& region, Use use) const {
    if (rows_.weight) return use(by_class(vectors_.weight, region));
    use([](int, int) INLINE_LAMBDA { return splat(T(1)); });
  }

  // Where the offset is the only option, the passes add it as they go, which saves one of its own.
  bool defers_offset() const {
    return rows_.logit_offset && rows_.labels && !rows_.target_margin && spread_ == 0;
  }

  // Calls use(a function of (line, k) that gives the logits, with all their options).
  template <class Use>
  ALWAYS_INLINE void with_logits(const Region& region, Use use) {
    if constexpr (std::is_same_v<T, float>) {
      const bool is_plain = rows_.logit_scale == 1 && !rows_.target_margin &&
                            (!rows_.logit_offset || defers_offset());
      const auto z = in_place<BFloat16, Layout>(rows_.input, region, Layout::overhang(region));
      if (is_plain && z.data) return with_offset(defers_offset(), region, z, use);
    }
    with_offset(defers_offset(), region, read_logits(region), use);
  }

  template <class Stored, class Use>
  ALWAYS_INLINE void with_offset(bool adds_offset, const Region& region, Block<Stored> z,
                                 Use use) const {
    if (!adds_offset) return use(values_of(z));
    const auto offset = by_class(vectors_.logit_offset, region);
    use([=](int i, int k) INLINE_LAMBDA { return at(z, i, k) + offset(i, k); });
  }

  NEVER_INLINE Block<T> read_logits(Region region) {
    Block<T> z = read(rows_.input, region, logits_);
    if (rows_.logit_scale != 1) {
      const T scale = T(rows_.logit_scale);
      z = fill(region, logits_, [&](int i, int k) INLINE_LAMBDA { return at(z, i, k) * scale; });
    }
    if (rows_.logit_offset && !defers_offset()) {
      with_offset(true, region, z,
                  [&](auto logits) INLINE_LAMBDA { z = fill(region, logits_, logits); });
    }
    if (rows_.target_margin) {
      if (z.data != logits_.values) z = fill(region, logits_, values_of(z));
      change_targets(region, logits_, [&](int row, V logit) INLINE_LAMBDA {
        return logit - Layout::of_rows(&margin_[row]);
      });
    }
    return z;
  }

  NEVER_INLINE Block<T> read_targets(Region region) {
    if (rows_.scores) return read(rows_.scores, region, targets_);
    fill(region, targets_, [](int, int) INLINE_LAMBDA { return V{}; });
    change_targets(region, targets_, [](int, V) INLINE_LAMBDA { return splat(T(1)); });
    return {targets_.values, region.pitch};
  }

  const Matrix& first_bias() const {
    return rows_.bias_logits.empty() ? rows_.prior : rows_.bias_logits[0];
  }

  // The biased ensemble: its summed logits under softmax, its summed probabilities under sigmoid.
  NEVER_INLINE Block<T> read_bias(Region region) {
    Block<T> sum{nullptr, 0};
    const auto add = [&](auto term) INLINE_LAMBDA {
      sum = !sum.data ? fill(region, bias_, term)
                      : fill(region, bias_, [&](int i, int k) INLINE_LAMBDA {
                          return at(sum, i, k) + term(i, k);
                        });
    };
    const auto add_matrix = [&](const Matrix& matrix, bool convert, auto conversion) {
      const Block<T> term = read(matrix, region, sum.data ? output_ : bias_);
      if (convert) {
        return add([&, ahead = next_block(matrix, region)](int i, int k) INLINE_LAMBDA {
          ahead.touch(i, k);
          return conversion(at(term, i, k));
        });
      }
      if (sum.data) return add([&](int i, int k) INLINE_LAMBDA { return at(term, i, k); });
      sum = term;
    };
    for (const Matrix& logits : rows_.bias_logits) {
      add_matrix(logits, rows_.is_binary, [](V h) INLINE_LAMBDA { return sigmoid(h); });
    }
    if (!vectors_.shared_prior.empty()) {
      add(by_class(vectors_.shared_prior, region));
    } else if (rows_.prior) {
      add_matrix(rows_.prior, !rows_.is_binary,
                 [](V p) INLINE_LAMBDA { return log_nonnegative(p); });
    }
    return sum;
  }

  const ClassVectors<T>& vectors_;
  const T spread_;  // What smoothing gives each class.
  PerRow<T> sample_weight_, class_weight_, margin_;
  Scratch<T> logits_, targets_, bias_;
};

}  // namespace robustops
