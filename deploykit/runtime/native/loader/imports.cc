#include "imports.h"

#include <dlfcn.h>

#include <string>

// clang-format off
#define DEPLOYKIT_LIBM(X, name) X(name) X(name##f)

#define DEPLOYKIT_SOFT_FLOAT(X, t)                                                                \
  X(__add##t##3) X(__sub##t##3) X(__mul##t##3) X(__div##t##3) X(__neg##t##2) X(__eq##t##2)        \
  X(__ne##t##2) X(__lt##t##2) X(__le##t##2) X(__gt##t##2) X(__ge##t##2) X(__unord##t##2)          \
  X(__fix##t##si) X(__fix##t##di) X(__fixuns##t##si) X(__fixuns##t##di) X(__floatsi##t)           \
  X(__floatdi##t) X(__floatunsi##t) X(__floatundi##t)

#define DEPLOYKIT_REQUIRED_IMPORTS(X)                                                             \
  X(TVMBackendAllocWorkspace) X(TVMBackendFreeWorkspace) X(TVMBackendParallelLaunch)              \
  X(TVMBackendParallelBarrier) X(TVMFFIEnvModLookupFromImports) X(TVMFFIErrorSetRaisedFromCStr)   \
  X(TVMFFIErrorSetRaisedFromCStrParts) X(TVMFFIFunctionCall) X(TVMFFIHandleInitOnce)              \
  X(TVMFFIObjectDecRef) X(TVMFFIObjectIncRef)                                                     \
  X(memcpy) X(memmove) X(memset) X(memcmp)                                                        \
  DEPLOYKIT_LIBM(X, acos) DEPLOYKIT_LIBM(X, acosh) DEPLOYKIT_LIBM(X, asin)                        \
  DEPLOYKIT_LIBM(X, asinh) DEPLOYKIT_LIBM(X, atan) DEPLOYKIT_LIBM(X, atan2)                       \
  DEPLOYKIT_LIBM(X, atanh) DEPLOYKIT_LIBM(X, ceil) DEPLOYKIT_LIBM(X, copysign)                    \
  DEPLOYKIT_LIBM(X, cos) DEPLOYKIT_LIBM(X, cosh) DEPLOYKIT_LIBM(X, erf) DEPLOYKIT_LIBM(X, exp)    \
  DEPLOYKIT_LIBM(X, exp2) DEPLOYKIT_LIBM(X, exp10) DEPLOYKIT_LIBM(X, expm1)                       \
  DEPLOYKIT_LIBM(X, floor) DEPLOYKIT_LIBM(X, fma) DEPLOYKIT_LIBM(X, fmax) DEPLOYKIT_LIBM(X, fmin) \
  DEPLOYKIT_LIBM(X, fmod) DEPLOYKIT_LIBM(X, hypot) DEPLOYKIT_LIBM(X, ldexp)                       \
  DEPLOYKIT_LIBM(X, log) DEPLOYKIT_LIBM(X, log10) DEPLOYKIT_LIBM(X, log1p)                        \
  DEPLOYKIT_LIBM(X, log2) DEPLOYKIT_LIBM(X, nearbyint) DEPLOYKIT_LIBM(X, nextafter)               \
  DEPLOYKIT_LIBM(X, pow) DEPLOYKIT_LIBM(X, rint) DEPLOYKIT_LIBM(X, round) DEPLOYKIT_LIBM(X, sin)  \
  DEPLOYKIT_LIBM(X, sincos) DEPLOYKIT_LIBM(X, sinh) DEPLOYKIT_LIBM(X, sqrt)                       \
  DEPLOYKIT_LIBM(X, tan) DEPLOYKIT_LIBM(X, tanh) DEPLOYKIT_LIBM(X, trunc)

// What LLVM calls where a CPU lacks an instruction. Each target's library has only its own.
#define DEPLOYKIT_COMPILER_HELPERS(X)                                                             \
  X(__extendhfsf2) X(__extendhfdf2) X(__truncsfhf2) X(__truncdfhf2) X(__gnu_f2h_ieee)             \
  X(__gnu_h2f_ieee) X(__powisf2) X(__powidf2) X(__divdi3) X(__moddi3) X(__udivdi3) X(__umoddi3)   \
  X(__modsi3) X(__umodsi3) X(__divsi3) X(__udivsi3)                                               \
  X(__muldi3) X(__multi3) X(__ashldi3) X(__ashrdi3) X(__lshrdi3) X(__cmpdi2) X(__ucmpdi2)         \
  DEPLOYKIT_SOFT_FLOAT(X, sf) DEPLOYKIT_SOFT_FLOAT(X, df) X(__extendsfdf2) X(__truncdfsf2)        \
  X(__aeabi_idiv) X(__aeabi_idivmod) X(__aeabi_uidiv) X(__aeabi_uidivmod) X(__aeabi_ldivmod)      \
  X(__aeabi_uldivmod) X(__aeabi_lmul) X(__aeabi_llsl) X(__aeabi_llsr) X(__aeabi_lasr)             \
  X(__aeabi_fadd) X(__aeabi_fsub) X(__aeabi_fmul) X(__aeabi_fdiv) X(__aeabi_fcmpeq)               \
  X(__aeabi_fcmplt) X(__aeabi_fcmple) X(__aeabi_fcmpge) X(__aeabi_fcmpgt) X(__aeabi_fcmpun)       \
  X(__aeabi_dadd) X(__aeabi_dsub) X(__aeabi_dmul) X(__aeabi_ddiv) X(__aeabi_dcmpeq)               \
  X(__aeabi_dcmplt) X(__aeabi_dcmple) X(__aeabi_dcmpge) X(__aeabi_dcmpgt) X(__aeabi_dcmpun)       \
  X(__aeabi_f2d) X(__aeabi_d2f) X(__aeabi_f2h) X(__aeabi_h2f) X(__aeabi_d2h)                      \
  X(__aeabi_f2iz) X(__aeabi_f2uiz) X(__aeabi_f2lz) X(__aeabi_f2ulz)                               \
  X(__aeabi_d2iz) X(__aeabi_d2uiz) X(__aeabi_d2lz) X(__aeabi_d2ulz)                               \
  X(__aeabi_i2f) X(__aeabi_ui2f) X(__aeabi_l2f) X(__aeabi_ul2f)                                   \
  X(__aeabi_i2d) X(__aeabi_ui2d) X(__aeabi_l2d) X(__aeabi_ul2d)                                   \
  X(__aeabi_memcpy) X(__aeabi_memcpy4) X(__aeabi_memcpy8)                                         \
  X(__aeabi_memmove) X(__aeabi_memmove4) X(__aeabi_memmove8)                                      \
  X(__aeabi_memset) X(__aeabi_memset4) X(__aeabi_memset8)                                         \
  X(__aeabi_memclr) X(__aeabi_memclr4) X(__aeabi_memclr8)                                         \
  X(__aeabi_unwind_cpp_pr0) X(__aeabi_unwind_cpp_pr1)
// clang-format on

// Only addresses are taken, so each is declared under a private name with no signature.
#define DEPLOYKIT_DECLARE(name) extern "C" void import_##name() __asm__(#name);
#define DEPLOYKIT_DECLARE_WEAK(name) \
  extern "C" void import_##name() __asm__(#name) __attribute__((weak));
#define DEPLOYKIT_ENTRY(name) {#name, import_##name},

DEPLOYKIT_REQUIRED_IMPORTS(DEPLOYKIT_DECLARE)
DEPLOYKIT_COMPILER_HELPERS(DEPLOYKIT_DECLARE_WEAK)

namespace deploykit {

void* ResolveImport(std::string_view name) {
  static const struct {
    std::string_view name;
    void (*function)();
  } kImports[] = {DEPLOYKIT_REQUIRED_IMPORTS(DEPLOYKIT_ENTRY)
                      DEPLOYKIT_COMPILER_HELPERS(DEPLOYKIT_ENTRY)};
  for (const auto& entry : kImports) {
    if (entry.name == name) return reinterpret_cast<void*>(entry.function);
  }
#if DEPLOYKIT_STATIC
  return nullptr;
#else
  return dlsym(RTLD_DEFAULT, std::string(name).c_str());
#endif
}

}  // namespace deploykit
