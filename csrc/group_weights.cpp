// From the groups' totals to the loss: plain means, Group DRO and group CVaR.
// robustops/kernels/reference/group_weights.py defines the formulas.
#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "simd_math.h"
#include "tensors.h"

namespace robustops {
namespace {

using V = Vec<double>;
constexpr int W = kLanes<double>;
constexpr double kMemory = 0.9;

// A double per group, read and written a vector at a time.
struct PerGroup {
  double* data;
  int64_t groups;

  PerGroup row(int number) const { return {data + number * groups, groups}; }
  double& operator[](int64_t g) const { return data[g]; }
  ALWAYS_INLINE V at(int64_t g) const {
    return g + W <= groups ? load(data + g) : load_some<double>(data + g, groups - g);
  }
  ALWAYS_INLINE void set(int64_t g, V values) const {
    g + W <= groups ? store(data + g, values) : store_some(data + g, values, groups - g);
  }
};

// The first row of a tensor.
PerGroup per_group(Object tensor, const char* name, int64_t groups, int rows = 1,
                   Origin origin = Origin::Given) {
  return {TensorView(tensor, name, origin).required<double>(rows * groups), groups};
}

PerGroup read_totals(Object tensor) {
  const TensorView totals(tensor, "totals", Origin::Fresh);
  return {totals.required<double>(2 * totals.size(2)), totals.size(2)};
}

PerGroup output_per_group(Object tensor, int64_t groups) {
  return per_group(tensor, "output", groups, 1, Origin::Fresh);
}

void write_output(Object tensor, int64_t size, const double* values) {
  TensorView(tensor, "output", Origin::Fresh).dense(size).write(0, size, values);
}

void write_scalar(Object tensor, double value) { write_output(tensor, 1, &value); }

struct Batch {
  int64_t groups;
  PerGroup sum, count, training_count, adjustment, reference;

  Batch(PerGroup totals, Object constants)
      : groups(totals.groups), sum(totals), count(totals.row(1)),
        training_count(per_group(constants, "constants", groups, 3)),
        adjustment(training_count.row(1)), reference(training_count.row(2)) {}

  // Lanes past the last group read as a group that is absent and has no training example.
  template <class Visit>
  ALWAYS_INLINE void for_each(Visit visit) const {
    for (int64_t g = 0; g < groups; g += W) visit(g);
  }

  template <class Value>
  ALWAYS_INLINE double total(Value value) const {
    V result{};
    for_each([&](int64_t g) INLINE_LAMBDA { result += value(g); });
    return sum_lanes(result)[0];
  }

  template <class Value>
  ALWAYS_INLINE double largest(const PerGroup& where_positive, Value value) const {
    V result = splat(std::numeric_limits<double>::lowest());
    for_each([&](int64_t g) INLINE_LAMBDA {
      result = where_positive.at(g) > 0.0 ? max(value(g), result) : result;
    });
    return max_lanes(result)[0];
  }

  ALWAYS_INLINE V per_row(int64_t g, V value) const {
    return count.at(g) > 0.0 ? value / count.at(g) : V{};
  }
  ALWAYS_INLINE V mean(int64_t g) const { return per_row(g, sum.at(g)); }

  // The loss of a step that must leave the state alone: a non-finite one, or one without rows.
  std::optional<double> skipped_loss(bool is_training) const {
    const auto strays = [&](int64_t g) { return training_count.at(g) > 0.0 ? V{} : count.at(g); };
    if (is_training && total(strays) > 0) {
      int64_t g = 0;
      while (g < groups - 1 && (count[g] == 0 || training_count[g] > 0)) ++g;
      throw std::invalid_argument("group holds " + std::to_string(g) +
                                  ", but group_counts gives that group no training example");
    }
    const double loss = total([&](int64_t g) { return sum.at(g); });
    if (std::isfinite(loss) && total([&](int64_t g) { return count.at(g); }) > 0) return {};
    return loss;
  }
};

void total(Object totals, bool is_mean, Object loss, Object coefficient) {
  const PerGroup sum = read_totals(totals);
  const double divisor = is_mean ? sum.row(1)[0] : 1;
  write_scalar(loss, sum[0] / divisor);
  write_scalar(coefficient, 1 / divisor);
}

void summarise(Object totals, Object sums, Object counts, Object means, Object coefficient) {
  const PerGroup sum = read_totals(totals), count = sum.row(1);
  const int64_t groups = sum.groups;
  const PerGroup scratch = output_per_group(coefficient, groups);
  int64_t* const whole_counts = TensorView(counts, "counts", Origin::Fresh).required<int64_t>(groups);
  write_output(sums, groups, sum.data);
  for (int64_t g = 0; g < groups; ++g) scratch[g] = sum[g] / std::max(count[g], 1.0);
  write_output(means, groups, scratch.data);
  for (int64_t g = 0; g < groups; ++g) {
    whole_counts[g] = int64_t(count[g]);
    scratch[g] = 1 / std::max(count[g], 1.0);
  }
}

// `score` is scratch.
void move_dro_weights(const Batch& batch, PerGroup log_weights, PerGroup level, PerGroup score,
                      double step_size, double smoothing, bool normalize, bool absent_at_level) {
  batch.for_each([&](int64_t g) {
    score.set(g, batch.mean(g) + batch.adjustment.at(g) - batch.reference.at(g));
  });
  if (absent_at_level) {
    const double top = batch.largest(batch.count, [&](int64_t g) { return log_weights.at(g); });
    V mass{};
    const double weighted = batch.total([&](int64_t g) {
      const V share = batch.count.at(g) > 0.0 ? exp_nonpositive(log_weights.at(g) - top) : V{};
      mass += share;
      return share * score.at(g);
    });
    level[0] = kMemory * level[0] + weighted / sum_lanes(mass)[0];
    level[1] = kMemory * level[1] + 1;
    const V baseline = splat(level[0] / level[1]);
    batch.for_each([&](int64_t g) { score.set(g, batch.count.at(g) > 0.0 ? score.at(g) : baseline); });
  }
  const auto if_trained = [&](int64_t g, V value) {
    return batch.training_count.at(g) > 0.0 ? value : V{};
  };
  if (normalize) {
    const double norm =
        batch.total([&](int64_t g) { return if_trained(g, -negative_magnitude(score.at(g))); });
    if (norm > 0) step_size /= norm;
  }
  batch.for_each([&](int64_t g) { score.set(g, log_weights.at(g) + step_size * score.at(g)); });
  const double top = batch.largest(batch.training_count, [&](int64_t g) { return score.at(g); });
  const double log_sum = std::log(
      batch.total([&](int64_t g) { return if_trained(g, exp_nonpositive(score.at(g) - top)); }));
  batch.for_each([&](int64_t g) { log_weights.set(g, (score.at(g) - top) - log_sum); });
  if (smoothing == 0) return;
  const double floor = smoothing / batch.total([&](int64_t g) { return if_trained(g, splat(1.0)); });
  batch.for_each([&](int64_t g) {
    const V mixed = (1 - smoothing) * exp_nonpositive(log_weights.at(g)) + floor;
    log_weights.set(g, log_nonnegative(if_trained(g, mixed)));
  });
}

// Turns the weights in `coefficient` into each row's share of them, and returns the loss.
double apply_weights(const Batch& batch, PerGroup coefficient, bool is_adjusted, double scale) {
  return batch.total([&](int64_t g) {
    const V weight = coefficient.at(g);
    coefficient.set(g, batch.per_row(g, scale * weight));
    return weight * (is_adjusted ? batch.mean(g) + batch.adjustment.at(g) : batch.mean(g));
  });
}

void dro_step(Object loss, Object coefficients, Object totals, Object constants, Object first_state,
              Object second_state, bool is_training, bool lagged, double gradient_scale,
              double step_size, double smoothing, bool normalize, bool absent_at_level) {
  const Batch batch(read_totals(totals), constants);
  const int64_t groups = batch.groups;
  const PerGroup log_weights = per_group(first_state, "log_weights", groups);
  const PerGroup level = per_group(second_state, "level", 2);
  const PerGroup coefficient = output_per_group(coefficients, groups);
  const auto skipped = batch.skipped_loss(is_training);
  const auto move = [&](PerGroup scratch) {
    if (!is_training || skipped) return;
    move_dro_weights(batch, log_weights, level, scratch, step_size, smoothing, normalize,
                     absent_at_level);
  };
  if (!lagged) move(coefficient);
  batch.for_each([&](int64_t g) {
    coefficient.set(g, batch.training_count.at(g) > 0.0 ? exp_nonpositive(log_weights.at(g)) : V{});
  });
  write_scalar(loss, skipped.value_or(apply_weights(batch, coefficient, true, gradient_scale)));
  if (!lagged) return;
  std::vector<double> scratch(groups);
  move({scratch.data(), groups});
}

// Finds the groups that fill the share alpha by halving, in linear time, rather than by sorting.
void write_cvar_weights(const Batch& batch, PerGroup running_loss, double alpha, PerGroup weights) {
  std::vector<std::pair<double, int64_t>> order(batch.groups);
  for (int64_t g = 0; g < batch.groups; ++g) {
    const double score = running_loss[g] + batch.adjustment[g];
    // A NaN from a damaged state would break the ordering that nth_element relies on.
    order[g] = {std::isnan(score) ? 0 : -score, g};
    weights[g] = 0;
  }
  const double budget = alpha * batch.total([&](int64_t g) { return batch.training_count.at(g); });
  double left = budget;
  auto low = order.begin(), high = order.end();
  while (high - low > 1) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high);
    const double mass = std::accumulate(low, middle, 0.0, [&](double sum, const auto& entry) {
      return sum + batch.training_count[entry.second];
    });
    if (mass > left) {
      high = middle;
      continue;
    }
    for (; low != middle; ++low) weights[low->second] = batch.training_count[low->second] / budget;
    left -= mass;
  }
  weights[low->second] = std::min(batch.training_count[low->second], left) / budget;
}

void cvar_step(Object loss, Object coefficients, Object totals, Object constants, Object first_state,
               Object second_state, bool is_training, bool lagged, double gradient_scale,
               double alpha) {
  const Batch batch(read_totals(totals), constants);
  const PerGroup running_loss = per_group(first_state, "running_loss", batch.groups);
  const PerGroup seen = per_group(second_state, "seen", batch.groups);
  const PerGroup coefficient = output_per_group(coefficients, batch.groups);
  const auto skipped = batch.skipped_loss(is_training);
  const auto move = [&] {
    if (!is_training || skipped) return;
    batch.for_each([&](int64_t g) {
      const V before = running_loss.at(g), now = batch.mean(g);
      const V after = seen.at(g) > 0.0 ? kMemory * before + (1 - kMemory) * now : now;
      running_loss.set(g, batch.count.at(g) > 0.0 ? after : before);
      seen.set(g, batch.count.at(g) > 0.0 ? splat(1.0) : seen.at(g));
    });
  };
  if (!lagged) move();
  write_cvar_weights(batch, running_loss, alpha, coefficient);
  write_scalar(loss, skipped.value_or(apply_weights(batch, coefficient, false, gradient_scale)));
  if (lagged) move();
}

}  // namespace

// These keep the GIL, so that two threads cannot interleave their updates of one state.
void bind_group_weights(pybind11::module_& module) {
  module.def("total", total);
  module.def("summarise", summarise);
  module.def("dro_step", dro_step);
  module.def("cvar_step", cvar_step);
}

}  // namespace robustops
