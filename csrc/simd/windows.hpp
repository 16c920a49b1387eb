// The steps that take each channel by itself over a window of pixels.
#pragma once

#include "lanes.hpp"

namespace pyclever {
namespace {

template <int N>
PYCLEVER_INLINE void depthwise_channels(const Step& step, const Pixels& in, const Ending& ending, Rows rows,
                                        int64_t first) {
  const int32_t *sources = step.sources, *taps = step.taps;
  const float* weights = step.weights + first;
  const int64_t channels = step.out_channels;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    Vector sums[N][kParts];
#pragma GCC unroll 8
    for (int n = 0; n < N; ++n) {
      for (Vector& sum : sums[n]) sum = step.bias ? step.bias[first + n] - Vector{} : Vector{};
    }
    for (int32_t term = step.starts[row], last = step.starts[row + 1]; term < last; ++term) {
      const Vector* values = parts(in[sources[term]] + first);
      const float* weight = weights + taps[term] * channels;
#pragma GCC unroll 8
      for (int n = 0; n < N; ++n) {
        for (int part = 0; part < kParts; ++part) sums[n][part] += weight[n] * values[n * kParts + part];
      }
    }
    const PixelEnding end = ending[row];
#pragma GCC unroll 8
    for (int n = 0; n < N; ++n) end(first + n, sums[n]);
  }
}

// A few channels go through all the rows, whose windows overlap, while their inputs are in the first cache.
inline void depthwise(const Step& step, const Workspace& space, Rows rows) {
  const Pixels in(space, step.input, step.in_channels);
  const Ending ending(step, space);
  constexpr int kTogether = 8 / kParts;
  int64_t first = 0;
  for (; first + kTogether <= step.out_channels; first += kTogether) {
    depthwise_channels<kTogether>(step, in, ending, rows, first);
  }
  for (; first < step.out_channels; ++first) depthwise_channels<1>(step, in, ending, rows, first);
}

inline void gather(const Step& step, const Workspace& space, Rows rows) {
  const Pixels in(space, step.input, 1);
  const Ending ending(step, space);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    Vector sums[kParts] = {};
    for (int32_t term = step.starts[row]; term < step.starts[row + 1]; ++term) {
      for (int part = 0; part < kParts; ++part) sums[part] += step.weights[term] * parts(in[step.sources[term]])[part];
    }
    ending[row](0, sums);
  }
}

// Of equal terms the first wins, as in PyTorch.
inline void max_pool(const Step& step, const Workspace& space, Rows rows) {
  const int64_t channels = step.out_channels;
  const Pixels in(space, step.input, channels);
  const Ending ending(step, space);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const PixelEnding end = ending[row];
    const int32_t first = step.starts[row], count = step.starts[row + 1] - first, *sources = step.sources + first;
    for (int64_t channel = 0; channel < channels; ++channel) {
      LaneMask* masks = space.masks + step.pool_mask + first * channels + channel;
      Vector best[kParts];
      for (Vector& value : best) value = Vector{} - __builtin_inff();
      for (int32_t term = 0; term < count; ++term) {
        const Vector* values = parts(in[sources[term]] + channel);
        unsigned bits = 0;
        for (int part = 0; part < kParts; ++part) {
          const Truth better = (values[part] > best[part]) | (values[part] != values[part]);
          best[part] = better ? values[part] : best[part];
          bits |= to_bits(better, part);
        }
        masks[term * channels] = LaneMask(bits);
      }
      unsigned taken = 0;
      for (int32_t term = count - 1; term >= 0; --term) {
        masks[term * channels] &= ~taken;
        taken |= masks[term * channels];
      }
      end(channel, best);
    }
  }
}

inline void unpool(const Step& step, const Workspace& space, Rows rows) {
  const int64_t channels = step.out_channels;
  const Pixels in(space, step.input, channels);
  const Ending ending(step, space);
  const LaneMask* masks = space.masks + step.pool_mask;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const PixelEnding end = ending[row];
    const int32_t first = step.starts[row], last = step.starts[row + 1], *sources = step.sources, *taps = step.taps;
    for (int64_t channel = 0; channel < channels; ++channel) {
      Vector sums[kParts] = {};
      for (int32_t term = first; term < last; ++term) {
        const Vector* values = parts(in[sources[term]] + channel);
        const unsigned bits = masks[taps[term] * channels + channel];
        for (int part = 0; part < kParts; ++part) sums[part] += Vector(Truth(values[part]) & from_bits(bits, part));
      }
      end(channel, sums);
    }
  }
}

}  // namespace
}  // namespace pyclever
