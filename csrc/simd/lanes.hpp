// Vectors of lanes, and the beginning and the end of every step.
#pragma once

#include "../routines.hpp"
#include "../steps.hpp"
#include "elementary.hpp"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace pyclever {
namespace {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif
constexpr int kParts = kLanes / kWidth;  // Vectors in an element.

typedef float Vector __attribute__((vector_size(4 * kWidth), may_alias));
typedef int32_t Truth __attribute__((vector_size(4 * kWidth)));

PYCLEVER_INLINE Vector* parts(Element* element) { return reinterpret_cast<Vector*>(element); }
PYCLEVER_INLINE const Vector* parts(const Element* element) { return reinterpret_cast<const Vector*>(element); }

PYCLEVER_INLINE unsigned to_bits(Truth truth, int part) {
#if defined(__AVX512F__)
  const unsigned bits = _mm512_movepi32_mask(__m512i(truth));
#elif defined(__AVX2__)
  const unsigned bits = _mm256_movemask_ps(__m256(truth));
#else
  const unsigned bits = (truth[0] & 1) | (truth[1] & 2) | (truth[2] & 4) | (truth[3] & 8);
#endif
  return bits << (part * kWidth);
}

PYCLEVER_INLINE Truth from_bits(unsigned mask, int part) {
#if defined(__AVX512F__)
  return Truth(_mm512_movm_epi32(__mmask16(mask >> (part * kWidth))));
#elif defined(__AVX2__)
  const Truth bits = Truth{1, 2, 4, 8, 16, 32, 64, 128} << (part * kWidth);
  return (bits & int32_t(mask)) == bits;
#else
  const Truth bits = Truth{1, 2, 4, 8} << (part * kWidth);
  return (bits & int32_t(mask)) == bits;
#endif
}

// An operand of a step.
class Pixels {
 public:
  Pixels(const Workspace& space, Place place, int64_t channels)
      : first_(place.offset < 0 ? nullptr : space.elements + place.offset), wrap_(place.wrap), channels_(channels) {}

  PYCLEVER_INLINE Element* operator[](int64_t pixel) const { return first_ + (pixel & wrap_) * channels_; }
  PYCLEVER_INLINE explicit operator bool() const { return first_; }

 private:
  Element* first_;
  int64_t wrap_, channels_;
};

// Adds the addend to the sums of one pixel, applies the ReLU and stores them.
struct PixelEnding {
  Element* out;
  const Element* addend;
  LaneMask* mask;
  bool transposed, clamps;
  float slope, low, high;

  PYCLEVER_INLINE void operator()(int64_t channel, const Vector* sums) const {
    unsigned bits = mask && transposed ? mask[channel] : 0;
    for (int part = 0; part < kParts; ++part) {
      Vector value = addend ? sums[part] + parts(addend + channel)[part] : sums[part];
      if (mask && clamps && !transposed) {
        const Truth below = value <= low, above = value >= high;
        bits |= to_bits(~(below | above), part);
        value = below ? low - Vector{} : above ? high - Vector{} : value;
      } else if (mask) {
        const Truth on = transposed ? from_bits(bits, part) : ~(value <= 0);  // NaN passes, as in PyTorch.
        if (!transposed) bits |= to_bits(on, part);
        value = slope == 0 ? Vector(Truth(value) & on) : on ? value : value * slope;
      }
      parts(out + channel)[part] = value;
    }
    if (mask && !transposed) mask[channel] = LaneMask(bits);
  }

  // For the sums that value(part) gives.
  template <class Value>
  PYCLEVER_INLINE void of(int64_t channel, Value value) const {
    Vector sums[kParts];
    for (int part = 0; part < kParts; ++part) sums[part] = value(part);
    (*this)(channel, sums);
  }
};

class Ending {
 public:
  Ending(const Step& step, const Workspace& space)
      : out_(space, step.output, step.out_channels),
        addend_(space, step.addend, step.out_channels),
        channels_(step.out_channels),
        first_{nullptr,         nullptr,     step.relu_mask < 0 ? nullptr : space.masks + step.relu_mask,
               step.transposed, step.clamps, step.slope,
               step.low,        step.high} {}

  PYCLEVER_INLINE PixelEnding operator[](int64_t pixel) const {
    PixelEnding end = first_;
    end.out = out_[pixel];
    if (addend_) end.addend = addend_[pixel];
    if (end.mask) end.mask += pixel * channels_;
    return end;
  }

 private:
  Pixels out_, addend_;
  int64_t channels_;
  PixelEnding first_;
};

// Each lane's norm, or +inf where it is not finite. In double, the squares of floats cannot leave the range.
inline void lane_norms(const Element* gradient, int64_t size, Norm norm, float* norms) {
  double sums[kLanes] = {};
  int32_t peaks[kLanes] = {};
  if (norm == Norm::Linf) {
    for (int64_t i = 0; i < size; ++i) {
#pragma omp simd
      for (int j = 0; j < kLanes; ++j) peaks[j] = larger(peaks[j], bit_cast<int32_t>(gradient[i].lane[j]) & 0x7fffffff);
    }
  } else {
    for (int64_t i = 0; i < size; ++i) {
#pragma omp simd
      for (int j = 0; j < kLanes; ++j) {
        const double value = __builtin_fabsf(gradient[i].lane[j]);
        sums[j] += norm == Norm::L1 ? value : value * value;
      }
    }
  }
  for (int j = 0; j < kLanes; ++j) {
    const float value =
        norm == Norm::Linf ? bit_cast<float>(peaks[j]) : float(norm == Norm::L1 ? sums[j] : __builtin_sqrt(sums[j]));
    norms[j] = value == value ? value : __builtin_inff();
  }
}

}  // namespace
}  // namespace pyclever
