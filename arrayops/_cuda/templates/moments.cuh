// The mathematics of one pair of vectors: its sums, its cosine and its gradients.
#include "templates/scaling.cuh"

// The sums of x * x, y * y and x * y, with each vector scaled by its own power of two.
template <class Real>
struct Moments {
  Squares<Real> x, y;
  Real xy;

  template <class X, class Y, int N>
  static DEVICE Moments of(const Pack<X, N>& x_elements, const Pack<Y, N>& y_elements) {
    const auto x = scaled<Real>(x_elements);
    const auto y = scaled<Real>(y_elements);
    return {Squares<Real>::of(x), Squares<Real>::of(y), dot_as<Real>(x.values, y.values)};
  }

  // All three sums take the same steps, so that for x == y they are equal and the cosine is 1.
  DEVICE Moments operator+(const Moments& other) const {
    const Squares<Real> x_total = x + other.x, y_total = y + other.y;
    const auto rescaled = [&](const Moments& part) {
      return part.xy * part.x.rescale(x_total.exponent) * part.y.rescale(y_total.exponent);
    };
    return {x_total, y_total, rescaled(*this) + rescaled(other)};
  }

  // Whether x or y is a zero vector. This is false if the other one holds NaN or inf.
  DEVICE bool has_zero_vector() const {
    return (is_zero(x.total) || is_zero(y.total)) && is_zero(x.total * y.total);
  }

  // Unless EXACT, the cosine may be off by two eps, which a half-precision result doesn't show.
  template <bool EXACT>
  DEVICE Real cosine() const {
    Real squares = x.total * y.total, dot = xy;
    if (!(plain(squares) > limit<Real>(-120) && plain(squares) < limit<Real>(120))) {
      if (has_zero_vector()) return {};
      const auto towards_one = [](Real total) {
        return power_of_two<Real>((BIAS<Real> - peak_exponent(Pack<Real, 1>{{total}})) / 2);
      };
      const Real for_x = towards_one(x.total), for_y = towards_one(y.total);
      squares = (x.total * for_x * for_x) * (y.total * for_y * for_y);
      dot = dot * for_x * for_y;
    }
    return clip_to_one(EXACT ? dot / Real{sqrt(plain(squares))}
                             : dot * Real{rsqrt(plain(squares))});
  }
};

template <class Real>
struct QuickMoments {
  QuickSquares<Real> x, y;
  Real xy;

  template <class X, class Y, int N>
  static DEVICE QuickMoments of(const Pack<X, N>& x, const Pack<Y, N>& y) {
    return {QuickSquares<Real>::of(x), QuickSquares<Real>::of(y), dot_as<Real>(x, y)};
  }

  DEVICE QuickMoments operator+(const QuickMoments& other) const {
    return {x + other.x, y + other.y, xy + other.xy};
  }

  DEVICE bool is_safe() const {
    // If both vectors are small, x * y can underflow although the cosine doesn't.
    const bool lost = (fabs(plain(xy)) < limit<Real>(-110)) &
                      (plain(x.total * y.total) < limit<Real>(-20)) & !is_zero(x.total) &
                      !is_zero(y.total);
    return x.is_safe() & y.is_safe() & !lost;
  }

  DEVICE Moments<Real> as_careful() const { return {x.as_careful(), y.as_careful(), xy}; }
};

// What the gradients need to know about a pair of vectors.
template <class Real>
struct Geometry {
  Length<Real> x, y;
  Real cosine;

  static DEVICE Geometry of(const Moments<Real>& moments) {
    const auto x = Length<Real>::of(moments.x), y = Length<Real>::of(moments.y);
    return {x, y, moments.xy * x.inverse * y.inverse};
  }

  // Returns `dout`, or 0 for a pair with a zero vector, whatever `dout` holds.
  template <class Dout>
  DEVICE Real weight(Dout dout) const {
    return is_zero(x.inverse) | is_zero(y.inverse) ? Real{} : convert<Real>(dout);
  }

  // Given one element of each unit vector, returns that element of the part of `other` that is at
  // right angles to `own`.
  DEVICE Real across(Real own, Real other) const {
    return multiply_add(Real{} - cosine, own, other);
  }

  // One element of the gradient for x, or for y if FOR_Y.
  template <bool FOR_Y, class X, class Y, class Dout>
  DEVICE Real gradient(X x_element, Y y_element, Dout dout) const {
    const Real x_unit = x.unit(x_element), y_unit = y.unit(y_element);
    return FOR_Y ? y.template divide<Y>(across(y_unit, x_unit) * weight(dout))
                 : x.template divide<X>(across(x_unit, y_unit) * weight(dout));
  }
};
