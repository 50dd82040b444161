// The loss and its gradient in one pass over tiles of pairs. No N x N matrix is stored.
#include "mmd.h"

#include <new>

#include "parallel.h"
#include "schedule.h"
#include "tile.h"

namespace audoformer {
namespace {

// Below this many multiply-adds in the distances, waking a thread costs more than it saves.
constexpr double kLeastParallelWork = 1 << 21;

const TileKernels* kernels_for(InstructionSet instruction_set) {
  switch (instruction_set) {
    case kPortable: return portable_kernels();
    case kAvx2: return avx2_kernels();
    case kAvx512: return avx512_kernels();
  }
  return nullptr;
}

// One or all: OpenMP ends the spare threads of its pool when a team shrinks, and torch would start them
// again.
int choose_threads(const MmdCall& call) {
  const double rows = call.x_rows + call.y_rows;
  return rows * rows * call.width < kLeastParallelWork ? 1 : std::max(call.threads, 1);
}

class Pass {
 public:
  Pass(const MmdCall& call, const TileKernels& kernels)
      : call_(call),
        kernels_(kernels),
        threads_(choose_threads(call)),
        pooled_(call, threads_),
        mixture_(call, pooled_.mean_squared_distance),
        schedule_(pooled_),
        block_losses_(pooled_.blocks()),
        total_pulls_(call.need_grad ? pooled_.padded_count : 0),
        pulled_rows_(call.need_grad ? pooled_.padded_count * pooled_.features.stride : 0) {}

  void run() {
    const int64_t tile_floats = Tile::floats_needed(pooled_.block_rows);
    Floats tile_memory(threads_ * tile_floats);
    std::vector<Tile> tiles;
    for (int worker = 0; worker < threads_; ++worker) {
      tiles.emplace_back(pooled_.block_rows, tile_memory.at(worker * tile_floats));
    }
    run_workers(threads_, [&](int worker) {
      while (const std::optional<Task> task = schedule_.next()) run_task(*task, tiles[worker]);
    });

    write_loss();
    if (call_.need_grad) {
      parallel_for(threads_, pooled_.blocks(), [&](int64_t block) { write_gradients(pooled_.block(block)); });
    }
  }

 private:
  void run_task(const Task& task, Tile& tile) {
    tile.rows = pooled_.block(task.rows.block);
    tile.columns = pooled_.block(task.columns.block);
    const double loss = kernels_.evaluate(pooled_, mixture_, call_.need_grad, tile);
    schedule_.in_turn(task.rows, [&] {
      block_losses_[task.rows.block] += loss;
      add_side(tile, Side::kRows, task.rows);
    });
    if (task.columns.block != task.rows.block) {
      schedule_.in_turn(task.columns, [&] { add_side(tile, Side::kColumns, task.columns); });
    }
  }

  void add_side(const Tile& tile, Side side, Ticket ticket) {
    if (!call_.need_grad) return;
    const Range rows = pooled_.block(ticket.block);
    const int64_t stride = pooled_.features.stride;
    if (ticket.number == 0) std::fill_n(pulled_rows_.at(rows.begin * stride), rows.size() * stride, 0.0f);
    kernels_.add_pulled_rows(pooled_, tile, side, pulled_rows_.at(0));
    const std::vector<double>& pulls = side == Side::kRows ? tile.row_pulls : tile.column_pulls;
    for (int64_t row = 0; row < rows.size(); ++row) total_pulls_[rows.begin + row] += pulls[row];
  }

  void write_loss() const {
    // A NaN row makes `at_zero` NaN, so multiplying by 0 reports it even if no pair has any weight.
    double loss = (call_.unbiased ? 0 : pooled_.diagonal_weight) * mixture_.at_zero;
    for (double block_loss : block_losses_) loss += block_loss;
    *call_.loss = static_cast<float>(loss);
  }

  void write_gradients(Range block) const {
    for (int64_t position = block.begin; position < std::min(block.end, pooled_.count); ++position) {
      prefetch_ahead(call_, call_.grad_x, call_.grad_y, position);
      float* gradient = row_at(call_, call_.grad_x, call_.grad_y, position);
      if (!is_counted(call_, position)) {
        std::fill_n(gradient, call_.width, 0.0f);
        continue;
      }
      const float* pulled = pulled_rows_.at(position * pooled_.features.stride);
      const float* own = pooled_.features.row(position);
      const float pull = static_cast<float>(total_pulls_[position]);
      for (int64_t column = 0; column < call_.width; ++column) {
        gradient[column] = 4 * (pulled[column] - pull * own[column]);
      }
    }
  }

  const MmdCall& call_;
  const TileKernels& kernels_;
  const int threads_;
  const PooledRows pooled_;
  const Mixture mixture_;
  Schedule schedule_;
  std::vector<double> block_losses_;
  std::vector<double> total_pulls_;
  Floats pulled_rows_;
};

}  // namespace
}  // namespace audoformer

int32_t audoformer_supports(InstructionSet instruction_set) {
  return audoformer::kernels_for(instruction_set) != nullptr;
}

MmdStatus audoformer_mmd(const MmdCall* call) {
  const audoformer::TileKernels* kernels = audoformer::kernels_for(call->instruction_set);
  if (!kernels) return kUnsupportedInstructionSet;
  try {
    audoformer::Pass(*call, *kernels).run();
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
  return kDone;
}
