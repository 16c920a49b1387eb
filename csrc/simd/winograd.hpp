// Winograd's F(4x4, 3x3) at the points 0, 1, -1, 2, -2 and infinity: 36 products for 16 outputs, in place of 144.
// It rounds about ten times as coarsely as the direct sum, so it serves backward passes only, where no ReLU can flip.
// Forward passes take F(2x2, 3x3) at 0, 1, -1 and infinity: 16 products in place of 36, rounded as finely as those.
#pragma once

#include "product.hpp"

namespace pyclever {
namespace {

template <int kSide, class In, class Out>
PYCLEVER_INLINE void spread(In in, Out out) {
  if constexpr (kSide == 2) {
    const Vector d1 = in(1), d2 = in(2);
    out(0, in(0) - d2);
    out(1, d1 + d2);
    out(2, d2 - d1);
    out(3, in(3) - d1);
  } else {
    const Vector d1 = in(1), d2 = in(2), d3 = in(3), d4 = in(4);
    const Vector a = d4 - 4 * d2, b = d3 - 4 * d1, c = d4 - d2, d = d3 - d1;
    out(0, 4 * (in(0) - d2) + c);
    out(1, a + b);
    out(2, a - b);
    out(3, c + 2 * d);
    out(4, c - 2 * d);
    out(5, (in(5) - d3) - 4 * d);
  }
}

template <int kSide, class In, class Out>
PYCLEVER_INLINE void collect(In in, Out out) {
  const Vector a = in(1) + in(2), b = in(1) - in(2);
  if constexpr (kSide == 2) {
    out(0, in(0) + a);
    out(1, b + in(3));
  } else {
    const Vector c = in(3) + in(4), d = in(3) - in(4);
    out(0, in(0) + a + c);
    out(1, b + 2 * d);
    out(2, a + 4 * c);
    out(3, b + 8 * d + in(5));
  }
}

// The rows are tiles, and are transformed together. The scratch space holds a pixel of zeros, then the planes of
// transformed inputs and those of products.
template <int kSide>
inline void winograd(const Step& step, const Workspace& space, Rows rows) {
  constexpr int kSpan = kSide + 2, kPlanes = kSpan * kSpan;
  const Pixels in(space, step.input, step.in_channels);
  const Ending ending(step, space);
  const int64_t depth = step.in_channels, channels = step.out_channels;
  const int32_t tiles = int32_t(rows.end - rows.begin);
  const int64_t in_plane = (tiles * depth) | 1, out_plane = (tiles * channels) | 1;  // Odd: planes share no cache set.
  Element *zeros = space.scratch, *inputs = zeros + depth, *products = inputs + kPlanes * in_plane;
  __builtin_memset(zeros, 0, depth * sizeof(Element));

  for (int32_t tile = 0; tile < tiles; ++tile) {
    const Vector* pixels[kPlanes];
    for (int i = 0; i < kPlanes; ++i) {
      const int32_t source = step.sources[(rows.begin + tile) * kPlanes + i];
      pixels[i] = parts(source < 0 ? zeros : in[source]);
    }
    for (int64_t k = 0; k < depth; ++k) {
      Vector half[kSpan][kSpan][kParts];
#pragma GCC unroll 6
      for (int y = 0; y < kSpan; ++y) {
        for (int part = 0; part < kParts; ++part) {
          spread<kSide>([&](int x) { return pixels[kSpan * y + x][k * kParts + part]; },
                        [&](int x, Vector value) { half[x][y][part] = value; });
        }
      }
#pragma GCC unroll 6
      for (int x = 0; x < kSpan; ++x) {
        Element* out = inputs + x * in_plane + tile * depth + k;
        for (int part = 0; part < kParts; ++part) {
          spread<kSide>([&](int y) { return half[x][y][part]; },
                        [&](int y, Vector value) { parts(out + kSpan * y * in_plane)[part] = value; });
        }
      }
    }
  }

  for (int32_t plane = 0; plane < kPlanes; ++plane) {
    const Pixels transformed({inputs, nullptr, nullptr}, {plane * in_plane, -1}, depth);
    for_each_tile(step, [&](int64_t, int64_t first, int64_t width, const float* weights) {
      for (int32_t tile = 0; tile < tiles; ++tile) {
        Element* out = products + plane * out_plane + tile * channels + first;
        multiply_any<false>(width, {transformed, &tile, &plane, 1, depth}, weights, nullptr,
                            [&](int n, const Vector* sums) {
                              for (int part = 0; part < kParts; ++part) parts(out + n)[part] = sums[part];
                            });
      }
    });
  }

  for (int32_t tile = 0; tile < tiles; ++tile) {
    const int32_t* targets = step.taps + (rows.begin + tile) * kSide * kSide;
    for (int64_t n = 0; n < channels; ++n) {
      const float bias = step.bias ? step.bias[n] : 0;
      Vector half[kSide][kSpan][kParts];
      for (int x = 0; x < kSpan; ++x) {
        const Element* column = products + x * out_plane + tile * channels + n;
        for (int part = 0; part < kParts; ++part) {
          collect<kSide>([&](int y) { return parts(column + kSpan * y * out_plane)[part]; },
                         [&](int y, Vector value) { half[y][x][part] = value; });
        }
      }
      for (int y = 0; y < kSide; ++y) {
        Vector line[kSide][kParts];
        for (int part = 0; part < kParts; ++part) {
          collect<kSide>([&](int x) { return half[y][x][part]; },
                         [&](int x, Vector value) { line[x][part] = kSide == 2 ? value + bias : value; });
        }
#pragma GCC unroll 4
        for (int x = 0; x < kSide; ++x) {
          if (targets[kSide * y + x] >= 0) ending[targets[kSide * y + x]](n, line[x]);
        }
      }
    }
  }
}

}  // namespace
}  // namespace pyclever
