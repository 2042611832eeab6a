#pragma once

struct __half {
  _Float16 value;
  __half() = default;
  template <class T> __half(T x) : value(x) {}
  operator float() const { return value; }
};
typedef __half half;

inline float __half2float(__half x) { return x; }
inline __half __float2half_rn(float x) { return x; }
inline __half __float2half(float x) { return x; }
inline __half __double2half(double x) { return x; }
