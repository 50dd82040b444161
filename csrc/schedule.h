// Hands out the tiles of the upper triangle so that the result does not depend on the number of threads.
//
// A tile adds to the sums of both its blocks. It gets a ticket for each and waits its turn before it writes,
// so each block's sums are formed in one fixed order. Tiles go out diagonal by diagonal, each diagonal in two
// passes within which no two tiles share a block, so waits are rare.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "pooled_rows.h"

namespace audoformer {

struct Ticket {
  int64_t block;
  int64_t number;
};

struct Task {
  Ticket rows;
  Ticket columns;  // The same as `rows` on the diagonal.
};

class Schedule {
 public:
  explicit Schedule(const PooledRows& pooled)
      : pooled_(pooled), issued_(pooled.blocks()), served_(pooled.blocks()) {}

  std::optional<Task> next() {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (;;) {
      const int64_t row_block = next_row_block_++;
      const int64_t column_block = row_block + diagonal_;
      if (column_block >= pooled_.blocks()) {
        if (!start_next_pass()) return std::nullopt;
      } else if (pass_of(row_block) == pass_ && share_a_group(row_block, column_block)) {
        diagonal_had_work_ = true;
        const Ticket rows = issue(row_block);
        return Task{rows, diagonal_ == 0 ? rows : issue(column_block)};
      }
    }
  }

  template <typename Write>
  void in_turn(Ticket ticket, const Write& write) {
    std::atomic<int64_t>& served = served_[ticket.block];
    while (served.load(std::memory_order_acquire) != ticket.number) std::this_thread::yield();
    write();
    served.store(ticket.number + 1, std::memory_order_release);
  }

 private:
  Ticket issue(int64_t block) { return {block, issued_[block]++}; }

  int64_t pass_of(int64_t row_block) const { return diagonal_ == 0 ? 0 : row_block / diagonal_ % 2; }

  bool share_a_group(int64_t row_block, int64_t column_block) const {
    return pooled_.partners(pooled_.block(row_block)).end > pooled_.block(column_block).begin;
  }

  bool start_next_pass() {
    if (pass_ == 1) {
      // Groups are runs of rows, so nothing lies beyond an empty diagonal.
      if (!diagonal_had_work_) return false;
      diagonal_had_work_ = false;
      ++diagonal_;
    }
    pass_ = 1 - pass_;
    next_row_block_ = 0;
    return true;
  }

  const PooledRows& pooled_;
  std::mutex mutex_;
  int64_t diagonal_ = 0;
  int64_t pass_ = 0;
  int64_t next_row_block_ = 0;
  bool diagonal_had_work_ = false;
  std::vector<int64_t> issued_;
  std::vector<std::atomic<int64_t>> served_;
};

}  // namespace audoformer
