// Conversions to and from float16, linked into every model. TVM emits weak ones that pass the
// value as an integer, which is silently wrong where the ABI puts it in a floating-point register.
#include <stdint.h>

#if defined(__FLT16_MANT_DIG__) && !defined(__arm__)
typedef _Float16 half;
#else
typedef uint16_t half;
#endif

typedef union {
  half value;
  uint16_t bits;
} Half;

typedef union {
  float value;
  uint32_t bits;
} Single;

typedef union {
  double value;
  uint64_t bits;
} Double;

// `magnitude` is an IEEE number without its sign. Rounds to nearest, ties to even.
static half narrow(int negative, uint64_t magnitude, int fraction_bits, int bias) {
  uint64_t one = UINT64_C(1) << fraction_bits, fraction = magnitude & (one - 1);
  int exponent = (int)(magnitude >> fraction_bits) - bias;
  uint32_t bits = 0;
  if (exponent > 15) {
    bits = exponent > bias && fraction ? 0x7e00 : 0x7c00;
  } else if (exponent >= -25) {
    int shift = fraction_bits - 10 + (exponent < -14 ? -14 - exponent : 0);
    uint64_t whole = one | fraction;
    uint64_t rounded = (whole + (UINT64_C(1) << (shift - 1)) - 1 + (whole >> shift & 1)) >> shift;
    bits = (uint32_t)rounded + (exponent < -14 ? 0 : (uint32_t)(exponent + 14) << 10);
  }
  return (Half){.bits = (uint16_t)(bits | (negative ? 0x8000 : 0))}.value;
}

half __truncsfhf2(float value) {
  uint32_t bits = (Single){value}.bits;
  return narrow((int)(bits >> 31), bits << 1 >> 1, 23, 127);
}

half __truncdfhf2(double value) {
  uint64_t bits = (Double){value}.bits;
  return narrow((int)(bits >> 63), bits << 1 >> 1, 52, 1023);
}

float __extendhfsf2(half value) {
  uint32_t bits = (Half){value}.bits, magnitude = bits & 0x7fff;
  if (magnitude >= 0x7c00) {
    magnitude = magnitude << 13 | 0x7f800000;
  } else if (magnitude) {
    uint32_t exponent = 127 - 15;
    for (; magnitude < 0x400; magnitude <<= 1) --exponent;
    magnitude = (magnitude << 13) + (exponent << 23);
  }
  return (Single){.bits = (bits & 0x8000) << 16 | magnitude}.value;
}

double __extendhfdf2(half value) { return __extendhfsf2(value); }

#if defined(__arm__)
// libgcc lacks this one. It takes integer registers under either float ABI.
__attribute__((pcs("aapcs"))) half __aeabi_d2h(double value) { return __truncdfhf2(value); }
#endif
