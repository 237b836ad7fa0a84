// The element types, under NumPy's names, with their arithmetic and conversions.
// No header is included, which keeps compile times short.

#define DEVICE __device__ __forceinline__

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using float64 = double;

// CuPy compiles with -ftz=true, which makes `float` arithmetic flush subnormals to zero.
// This type does the same arithmetic through PTX, which the flag leaves alone.
struct float32 {
  float value;
};

struct float16 {
  uint16 bits;
};

struct bfloat16 {
  uint16 bits;
};

template <class T>
struct Complex {
  T real, imag;
};
using complex64 = Complex<float32>;
using complex128 = Complex<float64>;

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

template <class T>
constexpr bool is_complex = same<T, complex64> || same<T, complex128>;

template <class To, class From>
DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

#define FLOAT32_OPERATOR(symbol, instruction)                                          \
  DEVICE float32 operator symbol(float32 a, float32 b) {                               \
    float32 result;                                                                    \
    asm(instruction " %0, %1, %2;" : "=f"(result.value) : "f"(a.value), "f"(b.value)); \
    return result;                                                                     \
  }
FLOAT32_OPERATOR(+, "add.rn.f32")
FLOAT32_OPERATOR(-, "sub.rn.f32")
FLOAT32_OPERATOR(*, "mul.rn.f32")
FLOAT32_OPERATOR(/, "div.rn.f32")

DEVICE float32 multiply_add(float32 a, float32 b, float32 c) {
  float32 result;
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(result.value) : "f"(a.value), "f"(b.value), "f"(c.value));
  return result;
}
DEVICE float64 multiply_add(float64 a, float64 b, float64 c) { return fma(a, b, c); }
DEVICE int32 multiply_add(int32 a, int32 b, int32 c) { return a * b + c; }

DEVICE bool is_zero(float32 a) {
  uint32 zero;
  asm("set.eq.u32.f32 %0, %1, 0f00000000;" : "=r"(zero) : "f"(a.value));
  return zero != 0;
}
template <class T>
DEVICE bool is_zero(T a) {
  return a == 0;
}

// Returns the built-in float or double, for uses where a flushed subnormal makes no difference.
DEVICE float plain(float32 a) { return a.value; }
DEVICE double plain(float64 a) { return a; }

template <class T>
DEVICE Complex<T> operator+(Complex<T> a, Complex<T> b) {
  return {a.real + b.real, a.imag + b.imag};
}

template <class T>
DEVICE Complex<T> operator*(Complex<T> a, T factor) {
  return {a.real * factor, a.imag * factor};
}

DEVICE float32 widen(float16 a) {
  float32 result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result.value) : "h"(a.bits));
  return result;
}

DEVICE float32 widen(bfloat16 a) { return {__uint_as_float(uint32(a.bits) << 16)}; }

DEVICE float16 round_to_float16(float32 a) {
  float16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(a.value));
  return result;
}

DEVICE bfloat16 round_to_bfloat16(float32 a) {
  bfloat16 result;
#if __CUDA_ARCH__ >= 900  // older cards lack this instruction, or have one that flushes subnormals
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(a.value));
#else
  const uint32 bits = __float_as_uint(a.value);
  result.bits = isnan(a.value) ? 0x7fff : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
#endif
  return result;
}

// Converts between any two element types. Complex to real drops the imaginary part.
template <class To, class From>
DEVICE To convert(From from) {
  if constexpr (same<To, From>) {
    return from;
  } else if constexpr (is_complex<To> && is_complex<From>) {
    return {convert<decltype(To::real)>(from.real), convert<decltype(To::real)>(from.imag)};
  } else if constexpr (is_complex<To>) {
    return {convert<decltype(To::real)>(from), {}};
  } else if constexpr (is_complex<From>) {
    return convert<To>(from.real);
  } else if constexpr (same<From, float16> || same<From, bfloat16>) {
    return convert<To>(widen(from));
  } else if constexpr (same<To, float16>) {
    return round_to_float16(convert<float32>(from));
  } else if constexpr (same<To, bfloat16>) {
    return round_to_bfloat16(convert<float32>(from));
  } else if constexpr (same<From, float32>) {
    float64 result;
    asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(from.value));
    return result;
  } else if constexpr (same<To, float32> && same<From, float64>) {
    float32 result;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result.value) : "d"(from));
    return result;
  } else if constexpr (same<To, float32>) {
    return {float(from)};
  } else {
    return To(from);
  }
}

template <bool IS_FIRST, class First, class Second>
struct EitherOf {
  using Type = First;
};
template <class First, class Second>
struct EitherOf<false, First, Second> {
  using Type = Second;
};
template <bool IS_FIRST, class First, class Second>
using Either = typename EitherOf<IS_FIRST, First, Second>::Type;

template <class T>
using RealPart = Either<same<T, complex64>, float32, Either<same<T, complex128>, float64, T>>;

template <class T>
DEVICE T not_a_number() {
  return convert<T>(__hiloint2double(0x7ff80000, 0));
}

template <class Real>
DEVICE Real clip_to_one(Real a) {
  return plain(a) > 1 ? Real{1} : plain(a) < -1 ? Real{-1} : a;
}

template <class T>
DEVICE T conjugate(T a) {
  if constexpr (is_complex<T>) {  // NVRTC 12.0 and 12.1 misread this without the braces
    a.imag = RealPart<T>{} - a.imag;
  }
  return a;
}

template <class T>
DEVICE Complex<T> operator*(Complex<T> a, Complex<T> b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

// Returns a / divisor, or 0 if the divisor is 0. The divisor may be complex only if `a` is.
template <class T, class Divisor>
DEVICE T divide_or_zero(T a, Divisor divisor) {
  if constexpr (is_complex<Divisor>) {
    // Dividing through by the larger part first keeps the squares in range.
    const bool is_real_larger =
        fabs(plain(divisor.real)) >= fabs(plain(divisor.imag)) && !is_zero(divisor.real);
    const auto larger = is_real_larger ? divisor.real : divisor.imag;
    const Divisor small = divide_or_zero(divisor, larger);
    return divide_or_zero(a * conjugate(small), (small * conjugate(small)).real * larger);
  } else if constexpr (is_complex<T>) {
    return {divide_or_zero(a.real, divisor), divide_or_zero(a.imag, divisor)};
  } else {
    return is_zero(divisor) ? T{} : a / divisor;
  }
}
