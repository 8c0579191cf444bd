// activation((x + bias) * scale + shift + residual), applied before a result is stored.
#pragma once
#include "scalar.cuh"

// A part that is absent is null, or NO_OP.
struct EpilogueParams {
  const float *bias, *scale, *shift;
  // The start of each row.
  DeviceView residual;
  u32 activation;
};

struct RowEpilogue {
  const EpilogueParams& epilogue;
  const float* residual;
  // Where the row's columns start in the bias, the scale and the shift.
  u32 first_column;

  INLINE RowEpilogue(const EpilogueParams& of, u32 row, u32 first = 0)
      : epilogue(of),
        residual(of.residual.start ? address_of(of.residual, row) : nullptr),
        first_column(first) {}

  INLINE float operator()(u32 column, float x) const {
    if (epilogue.bias) x += __ldg(epilogue.bias + first_column + column);
    if (epilogue.scale) x *= __ldg(epilogue.scale + first_column + column);
    if (epilogue.shift) x += __ldg(epilogue.shift + first_column + column);
    if (residual) x += __ldg(residual + column);
    return epilogue.activation == NO_OP ? x : activate(epilogue.activation, x);
  }
};
