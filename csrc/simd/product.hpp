// Convolutions and dense layers, as sums of small matrix products over lanes.
#pragma once

#include "lanes.hpp"

namespace pyclever {
namespace {

// The rows of one product: `terms` runs of `depth` consecutive input elements, each with its tap's weights.
struct Terms {
  Pixels in;
  const int32_t *sources, *taps;
  int64_t terms, depth;
};

// multiply_tile computes N output channels in registers, and hands each to store(channel, sums). kSingles says that
// depth is 1. It keeps two sums a channel, as fewer would leave the multipliers waiting for their own results.
#ifdef __AVX512F__

// An element is one vector, so the two sums take the inputs in turn.
template <int N, bool kSingles, class Store>
PYCLEVER_INLINE void multiply_tile(const Terms& rows, const float* weights, const float* bias, Store store) {
  const int64_t depth = kSingles ? 1 : rows.depth;
  Vector first[N], second[N];
#pragma GCC unroll 6
  for (int n = 0; n < N; ++n) first[n] = bias ? bias[n] - Vector{} : Vector{}, second[n] = Vector{};
  const auto add = [&](Vector* sums, int64_t term, int64_t k) __attribute__((always_inline)) {
    const Vector value = *parts(rows.in[rows.sources[term]] + k);
    const float* weight = weights + (rows.taps[term] * depth + k) * N;
#pragma GCC unroll 6
    for (int n = 0; n < N; ++n) sums[n] += weight[n] * value;
  };
  if (depth == 1) {
    for (int64_t term = 1; term < rows.terms; term += 2) add(first, term - 1, 0), add(second, term, 0);
    if (rows.terms % 2) add(first, rows.terms - 1, 0);
  } else {
    for (int64_t term = 0; term < rows.terms; ++term) {
#pragma GCC unroll 2
      for (int64_t k = 1; k < depth; k += 2) add(first, term, k - 1), add(second, term, k);
      if (depth % 2) add(first, term, depth - 1);
    }
  }
#pragma GCC unroll 6
  for (int n = 0; n < N; ++n) {
    const Vector sum = first[n] + second[n];
    store(n, &sum);
  }
}

#else

// The two sums are two vectors of an element, which share each weight.
template <int N, bool kSingles, class Store>
PYCLEVER_INLINE void multiply_tile(const Terms& rows, const float* weights, const float* bias, Store store) {
  Vector result[N][kParts];
  const int64_t depth = kSingles ? 1 : rows.depth;
  for (int part = 0; part < kParts; part += 2) {
    Vector first[N], second[N];
#pragma GCC unroll 6
    for (int n = 0; n < N; ++n) first[n] = second[n] = bias ? bias[n] - Vector{} : Vector{};
    for (int64_t term = 0; term < rows.terms; ++term) {
      const Vector* in = parts(rows.in[rows.sources[term]]) + part;
      const float* weight = weights + rows.taps[term] * depth * N;
#pragma GCC unroll 4
      for (int64_t k = 0; k < depth; ++k, in += kParts, weight += N) {
        const Vector a = in[0], b = in[1];
#pragma GCC unroll 6
        for (int n = 0; n < N; ++n) {
          first[n] += weight[n] * a;
          second[n] += weight[n] * b;
        }
      }
    }
#pragma GCC unroll 6
    for (int n = 0; n < N; ++n) result[n][part] = first[n], result[n][part + 1] = second[n];
  }
#pragma GCC unroll 6
  for (int n = 0; n < N; ++n) store(n, result[n]);
}

#endif

template <bool kSingles, int N = kTileChannels, class Store>
PYCLEVER_INLINE void multiply_any(int64_t width, const Terms& rows, const float* weights, const float* bias,
                                  Store store) {
  if constexpr (N > 1) {
    if (width < N) return multiply_any<kSingles, N - 1>(width, rows, weights, bias, store);
  }
  multiply_tile<N, kSingles>(rows, weights, bias, store);
}

// Calls visit(group, first channel, width, weights) for each tile of output channels.
template <class Visit>
PYCLEVER_INLINE void for_each_tile(const Step& step, Visit visit) {
  const int64_t channels = step.out_channels / step.groups, column = step.tap_count * step.in_channels / step.groups;
  const int64_t tiles = tile_count(channels), narrow = channels / tiles, wide_tiles = channels % tiles;
  for (int64_t group = 0, first = 0; group < step.groups; ++group) {
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t width = narrow + (tile < wide_tiles);
      visit(group, first, width, step.weights + first * column);
      first += width;
    }
  }
}

// Points of one ball switch mostly the same neurons off, so a dense layer skips the inputs that are zero in every lane.
inline void dense(const Step& step, const Workspace& space) {
  const PixelEnding end = Ending(step, space)[0];
  const Pixels in(space, {step.input.offset, -1}, 1);
  typedef int32_t Index __attribute__((may_alias));
  Index* live = reinterpret_cast<Index*>(space.scratch);
  int64_t count = 0;
  for (int32_t k = 0; k < step.in_channels; ++k) {
    Truth any{};
    for (int part = 0; part < kParts; ++part) any |= parts(in[k])[part] != 0;
    live[count] = k;
    count += to_bits(any, 0) != 0;
  }
  for_each_tile(step, [&](int64_t, int64_t first, int64_t width, const float* weights) {
    multiply_any<true>(width, {in, live, live, count, 1}, weights, step.bias ? step.bias + first : nullptr,
                       [&](int n, const Vector* sums) { end(first + n, sums); });
  });
}

inline void product(const Step& step, const Workspace& space, Rows rows) {
  if (step.rows == 1 && step.tap_count == 1 && step.groups == 1 && step.starts[1] == 1 && step.sources[0] == 0) {
    return dense(step, space);
  }
  const Ending ending(step, space);
  const int64_t depth = step.in_channels / step.groups;
  constexpr int64_t kBlock = 4;  // Neighbouring pixels share most of their inputs, and a tile's weights.
  for (int64_t block = rows.begin; block < rows.end; block += kBlock) {
    for_each_tile(step, [&](int64_t group, int64_t first, int64_t width, const float* weights) {
      const Pixels in(space, {step.input.offset + group * depth, step.input.wrap}, step.in_channels);
      for (int64_t row = block; row < smaller(block + kBlock, rows.end); ++row) {
        const int32_t start = step.starts[row];
        const Terms terms{in, step.sources + start, step.taps + start, step.starts[row + 1] - start, depth};
        const PixelEnding end = ending[row];
        multiply_any<false>(width, terms, weights, step.bias ? step.bias + first : nullptr,
                            [&](int n, const Vector* sums) { end(first + n, sums); });
      }
    });
  }
}

}  // namespace
}  // namespace pyclever
