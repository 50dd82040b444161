// Exact cosine search. Each block of products is ranked while it is in the cache, and the bank is read in place.
#include "knn.h"

#include <cmath>
#include <functional>
#include <new>

#include "parallel.h"
#include "tile.h"

namespace audoformer {
namespace {

constexpr int64_t kQueryBlock = 256, kBankBlock = 48;
constexpr int64_t kFewQueries = 4;  // Up to this many are searched one by one: a panel would be mostly empty.
constexpr double kLeastParallelWork = 1 << 20;
// A squared length above this, or below its inverse, may have lost digits in fp32.
constexpr float kLargestSafeSquares = 1e24f;

// `a > b` if `a` is the nearer, or is as near and has the lower id.
struct Neighbour {
  float similarity = -INFINITY;
  int64_t id = -1;

  bool operator>(const Neighbour& other) const {
    return (similarity > other.similarity) | ((similarity == other.similarity) & (id < other.id));
  }
};

// Multiplies a row by the power of two that takes its length near 1, which changes none of its digits.
// Returns the inverse of the new length: 1 for a row of zeros, and NaN for a row that is not finite.
float rescale(float* row, int64_t width) {
  double squares = 0;
  for (int64_t column = 0; column < width; ++column) squares += double{row[column]} * row[column];
  if (squares == 0) return 1;
  if (!std::isfinite(squares)) return NAN;
  const double length = std::sqrt(squares);
  const double factor = std::ldexp(1.0, -std::ilogb(length));
  for (int64_t column = 0; column < width; ++column) row[column] *= factor;
  return 1 / (length * factor);
}

// One thread's search of some of the bank for a block of queries. `heaps` holds `k` neighbours for each query.
class Search {
 public:
  Search(const KnnCall& call, const TileKernels& kernels, Range queries, Neighbour* heaps)
      : call_(call),
        kernels_(kernels),
        queries_(queries),
        padded_queries_(round_up(queries.size(), kLine)),
        few_queries_(call.query_rows <= kFewQueries),
        in_bf16_(call.instruction_set == kAvx512Bf16),
        words_(in_bf16_ ? call.width / 2 : call.width),
        heaps_(heaps),
        query_words_(padded_queries_ * words_),
        block_copy_(kBankBlock * words_),
        one_row_(call.width),
        cosines_(kBankBlock * kQueryStrip) {
    std::fill_n(query_words_.at(0), padded_queries_ * words_, 0.0f);
    for (int64_t query = 0; query < queries.size(); ++query) {
      std::copy_n(call.queries + (queries.begin + query) * call.width, call.width, one_row_.at(0));
      query_scales_[query] = rescale(one_row_.at(0), call.width);
      if (few_queries_) {
        store_one_row(query_words_.at(query * words_), 1);
      } else {  // In panels of kLine queries, transposed.
        store_one_row(query_words_.at(round_down(query, kLine) * words_ + query % kLine), kLine);
      }
    }
  }

  void visit(Range block) {
    const ScaledRows rows = read_bank(block);
    if (few_queries_) return visit_one_by_one(block, rows);
    for (int64_t first = 0; first < padded_queries_; first += kQueryStrip) {
      const int64_t count = std::min(padded_queries_ - first, kQueryStrip);
      const ScaledRows strip{query_words_.at(first * words_), query_scales_ + first, count};
      float largest[kQueryStrip];
      kernels_.cosines(rows, strip, words_, cosines_.at(0), largest);
      for (int64_t query = first; query < std::min(first + kQueryStrip, queries_.size()); ++query) {
        if (largest[query - first] >= heaps_[query * call_.k].similarity) offer(query, block);
      }
    }
  }

 private:
  void visit_one_by_one(Range block, const ScaledRows& rows) {
    for (int64_t query = 0; query < queries_.size(); ++query) {
      for (int64_t row = 0; row < block.size(); ++row) {
        const float product = kernels_.dot(rows.words + row * words_, query_words_.at(query * words_), words_);
        *cosines_.at(row * kQueryStrip + query) = product * rows.scales[row] * query_scales_[query];
      }
      offer(query, block);
    }
  }

  // Returns a block of the bank, padded to an even number of rows. It is copied only if it has to be converted,
  // padded or rescaled. A row that may not be returned gets a scale of NaN.
  ScaledRows read_bank(Range block) {
    const int64_t first_word = block.begin * words_, block_words = block.size() * words_;
    float* const copy = block_copy_.at(0);
    const float* rows = copy;
    if (call_.bank_type == kFloat32 || in_bf16_) {
      rows = static_cast<const float*>(call_.bank) + first_word;
    } else {
      const uint16_t* halves = static_cast<const uint16_t*>(call_.bank) + first_word;
      kernels_.widen(halves, call_.bank_type == kBfloat16, block_words, copy);
    }
    const auto switch_to_copy = [&] {
      if (rows != copy) std::copy_n(rows, block_words, copy);
      rows = copy;
    };
    for (int64_t row = 0; row < block.size(); ++row) {
      const float squares = kernels_.dot(rows + row * words_, rows + row * words_, words_);
      if (squares > 1 / kLargestSafeSquares && squares < kLargestSafeSquares) {
        row_scales_[row] = 1 / std::sqrt(squares);
      } else {
        switch_to_copy();
        load_one_row(copy + row * words_);
        row_scales_[row] = rescale(one_row_.at(0), call_.width);
        store_one_row(copy + row * words_, 1);
      }
      if (call_.labels && call_.labels[block.begin + row] < 0) row_scales_[row] = NAN;
    }
    if (block.size() % 2) {
      switch_to_copy();
      std::fill_n(copy + block_words, words_, 0.0f);
      row_scales_[block.size()] = NAN;
    }
    return {rows, row_scales_, round_up(block.size(), 2)};
  }

  // These two convert between a row of words and the fp32 values in `one_row_`.
  void load_one_row(const float* words) {
    float* values = one_row_.at(0);
    for (int64_t word = 0; word < words_; ++word) {
      if (in_bf16_) {
        values[2 * word] = low_half(words[word]);
        values[2 * word + 1] = high_half(words[word]);
      } else {
        values[word] = words[word];
      }
    }
  }

  void store_one_row(float* words, int64_t step) const {
    const float* values = one_row_.at(0);
    for (int64_t word = 0; word < words_; ++word) {
      words[word * step] = in_bf16_ ? bf16_pair(values[2 * word], values[2 * word + 1]) : values[word];
    }
  }

  // Enters the block's rows in the query's heap, which has the worst of its `k` neighbours on top.
  // NaN fails every comparison, and so never enters.
  void offer(int64_t query, Range block) {
    Neighbour* const heap = heaps_ + query * call_.k;
    for (int64_t row = block.begin; row < block.end; ++row) {
      const float similarity = *cosines_.at((row - block.begin) * kQueryStrip + query % kQueryStrip);
      if (!(similarity >= heap->similarity)) continue;
      const Neighbour found{similarity, call_.labels ? call_.labels[row] : row};
      if (!(found > *heap) || (call_.exclude && call_.exclude[queries_.begin + query] == found.id)) continue;
      int64_t place = 0;
      for (int64_t child = 1; child < call_.k; place = child, child = 2 * child + 1) {
        child += child + 1 < call_.k && heap[child] > heap[child + 1];
        if (heap[child] > found) break;
        heap[place] = heap[child];
      }
      heap[place] = found;
    }
  }

  const KnnCall& call_;
  const TileKernels& kernels_;
  const Range queries_;
  const int64_t padded_queries_;
  const bool few_queries_;
  const bool in_bf16_;
  const int64_t words_;  // The length of a row, in 32-bit words.
  Neighbour* const heaps_;
  Floats query_words_, block_copy_, one_row_, cosines_;
  float query_scales_[kQueryBlock] = {};
  float row_scales_[kBankBlock];
};

// Neighbours are totally ordered, so the result does not depend on how the threads share the work.
void search_block(const KnnCall& call, const TileKernels& kernels, Range queries, int threads) {
  const int64_t k = call.k, share = queries.size() * k;
  std::vector<Neighbour> heaps(threads * share), merged(threads * k);
  const int64_t part_rows = round_up(call.bank_rows, threads * kBankBlock) / threads;
  parallel_for(threads, threads, [&](int64_t part) {
    Search search(call, kernels, queries, &heaps[part * share]);
    const Range rows = Range{part * part_rows, (part + 1) * part_rows}.within({0, call.bank_rows});
    for (int64_t row = rows.begin; row < rows.end; row += kBankBlock) {
      search.visit(rows.within({row, row + kBankBlock}));
    }
  });
  for (int64_t query = 0; query < queries.size(); ++query) {
    for (int part = 0; part < threads; ++part) std::copy_n(&heaps[part * share + query * k], k, &merged[part * k]);
    std::nth_element(merged.begin(), merged.begin() + k, merged.end(), std::greater());
    std::sort(merged.begin(), merged.begin() + k, std::greater());
    for (int64_t rank = 0, at = (queries.begin + query) * k; rank < k; ++rank, ++at) {
      call.similarities[at] = merged[rank].id < 0 ? NAN : merged[rank].similarity;
      call.ids[at] = merged[rank].id;
    }
  }
}

// Threads take a block of queries each while there are enough, and share the bank for the rest.
void run(const KnnCall& call, const TileKernels& kernels) {
  const double work = 1.0 * round_up(call.query_rows, kLine) * call.bank_rows * call.width;
  const int threads = work < kLeastParallelWork ? 1 : std::max(call.threads, 1);
  const int64_t blocks = round_up(call.query_rows, kQueryBlock) / kQueryBlock;
  const int64_t alone = round_down(blocks, threads);
  const auto search = [&](int64_t block, int team) {
    const Range queries{block * kQueryBlock, std::min((block + 1) * kQueryBlock, call.query_rows)};
    search_block(call, kernels, queries, team);
  };
  if (alone) parallel_for(threads, alone, [&](int64_t block) { search(block, 1); });
  for (int64_t block = alone; block < blocks; ++block) search(block, threads);
}

}  // namespace
}  // namespace audoformer

Status audoformer_knn(const KnnCall* call) {
  const audoformer::TileKernels* kernels = audoformer::kernels_for(call->instruction_set);
  if (!kernels) return kUnsupportedInstructionSet;
  try {
    audoformer::run(*call, *kernels);
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
  return kDone;
}
