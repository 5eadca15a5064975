#include "core/comparison.h"

#include <stdlib.h>
#include <string.h>

// DLPack's numbers.
enum { kSigned = 0, kFloat = 2, kBfloat = 4 };

static double from_16_bits(uint16_t bits, bool is_bfloat) {
  union {
    uint32_t bits;
    float value;
  } wide = {(uint32_t)bits << 16};
  if (is_bfloat) return wide.value;
  const bool is_finite = (bits & 0x7c00) != 0x7c00;
  wide.bits = (wide.bits & 0x80000000) | (uint32_t)(bits & 0x7fff) << 13;
  if (!is_finite) wide.bits |= 0x7f800000;
  return is_finite ? wide.value * 0x1p112 : wide.value;
}

static double element(const NamedTensor* tensor, const void* bytes) {
  union {
    float single;
    double twice;
    uint16_t half;
  } number;
  const int width = tensor->type_bits / 8;
  if (tensor->type_code == kFloat || tensor->type_code == kBfloat) {
    memcpy(&number, bytes, width);
    if (width == 2) return from_16_bits(number.half, tensor->type_code == kBfloat);
    return width == 4 ? number.single : number.twice;
  }
  const unsigned char* const digits = bytes;
  const int highest = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? 0 : width - 1;
  double value = tensor->type_code == kSigned && digits[highest] > 127 ? -1 : 0;
  for (int i = 0; i < width; ++i) value = 256 * value + digits[i ^ highest];
  return value;
}

// With nine digits, as in -1.25000000e-3.
static void add_real(Text* text, double value) {
  if (value < 0) add_text(text, "-");
  value = __builtin_fabs(value);
  if (!(value < __builtin_inf())) {
    add_text(text, value == value ? "inf" : "nan");
    return;
  }
  int exponent = 0;
  for (; value >= 10; ++exponent) value /= 10;
  for (; value > 0 && value < 1; --exponent) value *= 10;
  for (int place = 0; place < 9; ++place) {
    const int digit = value;
    add_number(text, digit);
    if (place == 0) add_text(text, ".");
    value = 10 * (value - digit);
  }
  add_text(text, exponent < 0 ? "e-" : "e");
  add_number(text, abs(exponent));
}

bool has_type_and_shape(const NamedTensor* tensor, const NamedTensor* other) {
  if (tensor->type_code != other->type_code || tensor->type_bits != other->type_bits ||
      tensor->rank != other->rank) {
    return false;
  }
  for (int axis = 0; axis < tensor->rank; ++axis) {
    if (tensor->shape[axis] != other->shape[axis]) return false;
  }
  return true;
}

bool agrees(const NamedTensor* actual, const NamedTensor* expected, Limits limits, Text* line) {
  if (!has_type_and_shape(actual, expected)) {
    add_text(line, "its type or shape is wrong");
    return false;
  }
  const size_t width = actual->type_bits / 8;
  const bool is_integer = actual->type_code != kFloat && actual->type_code != kBfloat;
  double squares = 0, allowed_squares = 0;
  for (size_t index = 0, offset = 0; offset < expected->size; ++index, offset += width) {
    const char* const own = (const char*)actual->data + offset;
    const char* const recorded = (const char*)expected->data + offset;
    allowed_squares += limits.noise_rms * limits.noise_rms;
    const double found = element(actual, own), wanted = element(actual, recorded);
    if (!memcmp(own, recorded, width) || (found != found && wanted != wanted)) continue;
    double distance = __builtin_fabs(found - wanted);
    // Large integers that differ can be equal as doubles.
    if (is_integer && distance < 1) distance = 1;
    const double beyond = distance - limits.rtol * __builtin_fabs(wanted) - limits.atol;
    if (!(beyond <= limits.noise_largest)) {
      add_text(line, "element ");
      add_number(line, index);
      add_text(line, " is ");
      add_real(line, found);
      add_text(line, ", not ");
      add_real(line, wanted);
      return false;
    }
    if (beyond > 0) squares += beyond * beyond;
  }
  if (squares <= allowed_squares) return true;
  add_text(line, "it differs by more than rounding explains");
  return false;
}
