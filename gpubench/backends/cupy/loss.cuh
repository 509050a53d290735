// What the losses' kernels share. Logits are [class][frame], where a frame is one step of one sequence.
//
// In CTC, each state's probability is a mantissa with an exponent of its own, renormalised at every frame;
// docs/workloads.md says why. Pair j is blank j and the label after it (for alpha) or before it (for beta), which
// makes the two recursions mirror images. Their history is [is alpha][sequence][step][pair].
#pragma once
#include "element.cuh"

struct Constants { int steps, batch, classes, width; bool padded; DType dtype; int lanes, ahead; };
constexpr Constants C = CONSTANTS;
using T = Element<C.dtype>;
constexpr unsigned FRAMES = C.steps * C.batch, BLANK = C.classes - 1, PAIRS = C.width + 1;
constexpr float NEVER = -1e30f;  // the exponent of a probability of zero

struct alignas(8) Wide { float mantissa, exponent; };
struct alignas(16) Pair { Wide blank, label; };

inline float infinity() { return __int_as_float(0x7f800000); }

inline bool is_live(unsigned frame, const int* lengths) {
  return !C.padded || frame / C.batch < lengths[frame % C.batch];
}

// 2 to the power of a whole number up to 127. Under -126 it is zero.
inline float power_of_two(float power) { return __int_as_float((int(fmaxf(power, -127.f)) + 127) << 23); }

inline unsigned history_at(bool is_alpha, unsigned sequence, unsigned t) {
  return ((is_alpha * C.batch + sequence) * C.steps + t) * PAIRS;
}
