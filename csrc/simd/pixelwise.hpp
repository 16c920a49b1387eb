// The steps that take each pixel by itself.
#pragma once

#include "lanes.hpp"

namespace pyclever {
namespace {

inline void scale(const Step& step, const Workspace& space, Rows rows) {
  const int64_t channels = step.out_channels, stride = step.tap_count > 1 ? channels : 0;
  const Pixels in(space, step.input, step.in_channels);
  const Ending ending(step, space);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const PixelEnding end = ending[row];
    const Element* values = in[row] + step.first_channel;
    const float *weights = step.weights + row * stride, *bias = step.bias ? step.bias + row * stride : nullptr;
    for (int64_t c = 0; c < channels; ++c) {
      end.of(c, [&](int part) { return weights[c] * parts(values + c)[part] + (bias ? bias[c] : 0.0f); });
    }
  }
}

inline void join(const Step& step, const Workspace& space, Rows rows) {
  const int64_t first = step.in_channels, second = step.out_channels - first;
  const Pixels in(space, step.input, first), other(space, step.other, second);
  const Ending ending(step, space);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const PixelEnding end = ending[row];
    for (int64_t c = 0; c < first; ++c) end(c, parts(in[row] + c));
    for (int64_t c = 0; c < second; ++c) end(first + c, parts(other[row] + c));
  }
}

inline void multiply(const Step& step, const Workspace& space, Rows rows) {
  const int64_t channels = step.out_channels;
  const Pixels in(space, step.input, channels), other(space, step.other, channels);
  const Ending ending(step, space);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const PixelEnding end = ending[row];
    const Element *a = in[row], *b = other[row];
    for (int64_t c = 0; c < channels; ++c) end.of(c, [&](int part) { return parts(a + c)[part] * parts(b + c)[part]; });
  }
}

// In runs of pixels, since one long sum of floats would lose digits.
inline void sum_pixels(const Step& step, const Workspace& space, Rows) {
  constexpr int64_t kRun = 64;
  const int64_t vectors = step.out_channels * kParts;
  const Pixels in(space, step.input, step.out_channels), other(space, step.other, step.out_channels);
  Vector *total = parts(space.scratch), *run = total + vectors;
  for (int64_t i = 0; i < 2 * vectors; ++i) total[i] = Vector{};
  for (int64_t pixel = 0; pixel < step.tap_count; ++pixel) {
    const Vector *a = parts(in[pixel]), *b = other ? parts(other[pixel]) : nullptr;
    for (int64_t i = 0; i < vectors; ++i) run[i] += b ? a[i] * b[i] : a[i];
    if (pixel % kRun == kRun - 1 || pixel == step.tap_count - 1) {
      for (int64_t i = 0; i < vectors; ++i) total[i] += run[i], run[i] = Vector{};
    }
  }
  const PixelEnding end = Ending(step, space)[0];
  for (int64_t c = 0; c < step.out_channels; ++c) {
    end.of(c, [&](int part) { return total[c * kParts + part] * step.weights[0]; });
  }
}

inline void normalise(const Step& step, const Workspace& space, Rows rows) {
  const int64_t channels = step.out_channels;
  const Pixels in(space, step.input, channels), kept(space, step.other, channels + 1);
  const Ending ending(step, space);
  const float share = 1.0f / channels;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Element* x = in[row];
    Element* y = kept[row];
    for (int part = 0; part < kParts; ++part) {
      Vector mean{}, variance{};
      for (int64_t c = 0; c < channels; ++c) mean += parts(x + c)[part];
      mean *= share;
      for (int64_t c = 0; c < channels; ++c) variance += (parts(x + c)[part] - mean) * (parts(x + c)[part] - mean);
      Vector reciprocal = variance * share + step.weights[0];
      for (int j = 0; j < kWidth; ++j) reciprocal[j] = 1 / __builtin_sqrtf(reciprocal[j]);
      for (int64_t c = 0; c < channels; ++c) parts(y + c)[part] = (parts(x + c)[part] - mean) * reciprocal;
      parts(y + channels)[part] = reciprocal;
    }
    const PixelEnding end = ending[row];
    for (int64_t c = 0; c < channels; ++c) end(c, parts(y + c));
  }
}

// With y the normalised pixel and g its gradient: (g - mean(g) - y mean(g y)) / deviation.
inline void normalise_back(const Step& step, const Workspace& space, Rows rows) {
  const int64_t channels = step.out_channels;
  const Pixels in(space, step.input, channels), kept(space, step.other, channels + 1);
  const Ending ending(step, space);
  const float share = 1.0f / channels;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Element *g = in[row], *y = kept[row];
    Vector sum[kParts] = {}, along[kParts] = {};
    for (int64_t c = 0; c < channels; ++c) {
      for (int part = 0; part < kParts; ++part) {
        sum[part] += parts(g + c)[part];
        along[part] += parts(g + c)[part] * parts(y + c)[part];
      }
    }
    const PixelEnding end = ending[row];
    for (int64_t c = 0; c < channels; ++c) {
      end.of(c, [&](int part) {
        return (parts(g + c)[part] - share * (sum[part] + parts(y + c)[part] * along[part])) *
               parts(y + channels)[part];
      });
    }
  }
}

}  // namespace
}  // namespace pyclever
