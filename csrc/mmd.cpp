// The loss and its gradient in one pass over tiles of pairs. No N x N matrix is stored.
#include "mmd.h"

#include <new>
#include <numeric>

#include "crop.h"
#include "ema_norm.h"
#include "knn.h"
#include "label_groups.h"
#include "parallel.h"
#include "schedule.h"
#include "tile.h"

namespace audoformer {
namespace {

// Below this many multiply-adds in the distances, waking a thread costs more than it saves.
constexpr double kLeastParallelWork = 1 << 20;

// Returns one thread or all of them. With any number between, OpenMP would end the spare threads of its pool,
// and torch would have to start them again.
int choose_threads(const MmdCall& call) {
  const double rows = call.x_rows + call.y_rows;
  return rows * rows * call.width < kLeastParallelWork ? 1 : std::max(call.threads, 1);
}

// Whether the pairs are so few that threads would lose more in handing data to each other than they gain.
bool has_few_pairs(const MmdCall& call) {
  constexpr int64_t kMostRows = 1024, kMostPairs = kLargestBlock * kLargestBlock;
  const int64_t rows = call.x_rows + call.y_rows;
  if (rows > kMostRows) return false;
  int64_t pairs = 0;
  for (int64_t row = 0; row < rows; ++row) {
    pairs += call.group_starts ? call.group_ends[row] - call.group_starts[row] : rows;
  }
  return pairs <= kMostPairs;
}

const TileKernels& choose_kernels(const MmdCall& call, const PooledRows& pooled) {
  const bool needs_fp32 = call.instruction_set == kAvx512Bf16 && !pooled.bf16;
  return *kernels_for(needs_fp32 ? kAvx512 : call.instruction_set);
}

// Which blocks of rows a pass is responsible for.
enum class Share { kAll, kFirstHalf, kSecondHalf };

// One pass over the tiles, which computes the gradients and the loss of its share of the blocks.
class Pass {
 public:
  Pass(const MmdCall& call, int threads, Share share)
      : call_(call),
        need_grad_(call.grad_x || call.grad_y),
        threads_(threads),
        pooled_(call, threads),
        kernels_(choose_kernels(call, pooled_)),
        own_{share == Share::kSecondHalf ? pooled_.blocks() / 2 : 0,
             share == Share::kFirstHalf ? pooled_.blocks() / 2 : pooled_.blocks()},
        mixture_(call, pooled_.mean_squared_distance, pooled_.zoom),
        schedule_(pooled_),
        block_losses_(pooled_.blocks()),
        total_pulls_(need_grad_ ? pooled_.padded_count : 0),
        pulled_rows_(need_grad_ ? pooled_.padded_count * pooled_.features.stride : 0) {}

  // Returns the terms of the loss. They are added in this order whatever the shares.
  std::vector<double> run() {
    const int64_t tile_floats = Tile::floats_needed(pooled_.block_rows);
    Floats tile_memory(threads_ * tile_floats);
    std::vector<Tile> tiles;
    for (int worker = 0; worker < threads_; ++worker) {
      tiles.emplace_back(pooled_.block_rows, tile_memory.at(worker * tile_floats));
    }
    run_workers(threads_, [&](int worker) {
      while (const std::optional<Task> task = schedule_.next()) run_task(*task, tiles[worker]);
    });
    if (need_grad_) {
      parallel_for(threads_, own_.size(),
                   [&](int64_t index) { write_gradients(pooled_.block(own_.begin + index)); });
    }

    std::vector<double> terms(block_losses_.begin() + own_.begin, block_losses_.begin() + own_.end);
    // A NaN row makes `at_zero` NaN, so multiplying by 0 reports it even if no pair has any weight.
    const double diagonal = (call_.unbiased ? 0 : pooled_.diagonal_weight) * mixture_.at_zero;
    if (own_.end == pooled_.blocks()) terms.push_back(diagonal);
    return terms;
  }

 private:
  bool owns(Ticket ticket) const { return own_.begin <= ticket.block && ticket.block < own_.end; }

  void run_task(const Task& task, Tile& tile) {
    if (!owns(task.rows) && !owns(task.columns)) return;
    tile.rows = pooled_.block(task.rows.block);
    tile.columns = pooled_.block(task.columns.block);
    const double loss = kernels_.evaluate(pooled_, mixture_, need_grad_, tile);
    if (owns(task.rows)) {
      schedule_.in_turn(task.rows, [&] {
        block_losses_[task.rows.block] += loss;
        add_side(tile, Side::kRows, task.rows);
      });
    }
    if (owns(task.columns) && task.columns.block != task.rows.block) {
      schedule_.in_turn(task.columns, [&] { add_side(tile, Side::kColumns, task.columns); });
    }
  }

  void add_side(const Tile& tile, Side side, Ticket ticket) {
    if (!need_grad_) return;
    const Range rows = pooled_.block(ticket.block);
    const int64_t stride = pooled_.features.stride;
    for (int64_t row = rows.begin; ticket.number == 0 && row < rows.end; row += 2) {
      if (pooled_.wanted({row, row + 2})) std::fill_n(pulled_rows_.at(row * stride), 2 * stride, 0.0f);
    }
    kernels_.add_pulled_rows(pooled_, tile, side, pulled_rows_.at(0));
    const std::vector<double>& pulls = side == Side::kRows ? tile.row_pulls : tile.column_pulls;
    for (int64_t row = 0; row < rows.size(); ++row) total_pulls_[rows.begin + row] += pulls[row];
  }

  void write_gradients(Range block) const {
    for (int64_t position = block.begin; position < std::min(block.end, pooled_.count); ++position) {
      if (!wants_gradient(call_, position)) continue;
      if (call_.grad_x && call_.grad_y) prefetch_ahead(call_, call_.grad_x, call_.grad_y, position);
      float* gradient = row_at(call_, call_.grad_x, call_.grad_y, position);
      if (!is_counted(call_, position)) {
        std::fill_n(gradient, call_.width, 0.0f);
        continue;
      }
      const float* pulled = pulled_rows_.at(position * pooled_.features.stride);
      const float* own = pooled_.features.row(position);
      const float factor = 4 * pooled_.zoom;
      const float pull = static_cast<float>(total_pulls_[position]);
      for (int64_t column = 0; column < call_.width; ++column) {
        gradient[column] = factor * (pulled[column] - pull * own[column]);
      }
    }
  }

  const MmdCall& call_;
  const bool need_grad_;
  const int threads_;
  const PooledRows pooled_;
  const TileKernels& kernels_;
  const Range own_;  // The blocks of this pass's share.
  const Mixture mixture_;
  Schedule schedule_;
  std::vector<double> block_losses_;
  std::vector<double> total_pulls_;
  Floats pulled_rows_;
};

// Two threads that share nothing: each centres the rows for itself, and both compute the tiles between the
// halves. Every sum has the order that it has in one pass.
std::vector<double> run_in_halves(const MmdCall& call, int threads) {
  std::vector<double> terms[2];
  parallel_for(threads, 2, [&](int64_t half) {
    terms[half] = Pass(call, 1, half ? Share::kSecondHalf : Share::kFirstHalf).run();
  });
  terms[0].insert(terms[0].end(), terms[1].begin(), terms[1].end());
  return terms[0];
}

void run(const MmdCall& call) {
  const int threads = choose_threads(call);
  const std::vector<double> terms = threads > 1 && has_few_pairs(call)
                                        ? run_in_halves(call, threads)
                                        : Pass(call, threads, Share::kAll).run();
  const double loss = std::accumulate(terms.begin(), terms.end(), 0.0);
  // Only rounding takes the biased estimate below 0.
  *call.loss = static_cast<float>(loss < 0 && !call.unbiased ? 0 : loss);
}

}  // namespace
}  // namespace audoformer

int32_t audoformer_call_size() {
  return sizeof(MmdCall) + sizeof(KnnCall) + sizeof(CropCall) + sizeof(EmaNormCall) + sizeof(EmaNormBackwardCall);
}

int32_t audoformer_supports(InstructionSet instruction_set) {
  return audoformer::kernels_for(instruction_set) != nullptr;
}

Status audoformer_mmd(const MmdCall* call) {
  if (!audoformer_supports(call->instruction_set)) return kUnsupportedInstructionSet;
  try {
    if (call->labelled) {
      audoformer::run(audoformer::LabelGroups(*call).call());
    } else {
      audoformer::run(*call);
    }
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
  return kDone;
}
