// The rule of `deploykit verify`, with limits that the host worked out.
#pragma once

#include "core/params.h"

// For one output.
typedef struct {
  double rtol, atol, noise_rms, noise_largest;
} Limits;

bool has_type_and_shape(const NamedTensor* tensor, const NamedTensor* other);
// If not, it adds why to `line`.
bool agrees(const NamedTensor* actual, const NamedTensor* expected, Limits limits, Text* line);
