// What a step makes of its groups' totals; the heads of robustops/kernels/interface.py.
#pragma once

#include <memory>

#include "tensor/tensors.h"

namespace robustops {

// robustops/kernels/cpu/steps.py relies on this order.
enum class HeadKind { Rows, Totals, Groups, Total, Share, Dro, Cvar };

// A head that makes one loss. Totals are each group's sum, and after them each group's count.
// Its caller holds the GIL, so that two threads cannot interleave their updates of one state.
class Head {
 public:
  // What the coefficients depend on.
  enum class Needs { Nothing, CountOfAll, Counts, Sums };

  virtual ~Head() = default;
  virtual Needs needs() const = 0;
  // Writes the coefficients that `apply` will, from totals that hold only what they need.
  virtual void foresee(double* totals, double* coefficient) = 0;
  // Moves any state, writes the coefficients and returns the loss.
  virtual double apply(double* totals, double* coefficient) = 0;
};

// Null for the kinds that make no single loss.
std::unique_ptr<Head> read_head(Object head, HeadKind kind, int64_t groups);

void write_result(Object tensor, int64_t size, const double* values);

// Writes the sums, counts and means of `summary`, and the coefficients of the means.
void summarise(const double* totals, int64_t groups, Object summary, double* coefficient);

}  // namespace robustops
