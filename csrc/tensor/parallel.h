// Spreads numbered tasks over torch's OpenMP threads.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <vector>

namespace robustops {

constexpr int64_t divide_up(int64_t size, int64_t step) { return (size + step - 1) / step; }
constexpr int64_t round_up(int64_t size, int64_t step) { return divide_up(size, step) * step; }

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
inline bool is_forked_child = false;
inline const int fork_handler = pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

// Calls run(task) for each task in [0, tasks). A task's result must not depend on its thread.
// If tasks throw, the exception of the lowest one is rethrown.
template <class Run>
void parallel_for(int64_t tasks, int threads, const Run& run) {
  if (tasks <= 1 || threads <= 1 || is_forked_child) {
    for (int64_t task = 0; task < tasks; ++task) run(task);
    return;
  }
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Share> shares(threads);
  for (int thread = 0; thread < threads; ++thread) {
    shares[thread].next = tasks * thread / threads;
    shares[thread].end = tasks * (thread + 1) / threads;
  }
  std::mutex mutex;
  std::exception_ptr error;
  int64_t failed_task = tasks;
  // Always torch's own thread count: a smaller team would make OpenMP end the spare threads.
#ifdef _OPENMP
#pragma omp parallel for schedule(static) num_threads(threads)
#endif
  for (int thread = 0; thread < threads; ++thread) {
    // A thread starts on its own share, which keeps its caches, and then helps any that is slower.
    for (int turn = 0; turn < threads; ++turn) {
      Share& share = shares[(thread + turn) % threads];
      for (int64_t task; share.next < share.end && (task = share.next++) < share.end;) {
        try {
          run(task);
        } catch (...) {
          const std::lock_guard lock(mutex);
          if (task < failed_task) {
            failed_task = task;
            error = std::current_exception();
          }
        }
      }
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace robustops
