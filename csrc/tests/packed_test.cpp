// Products with packed matrices against scalar loops, at the integers' limits.
#include <algorithm>
#include <stdexcept>

#include "packed/product.h"
#include "tests/formula.h"

namespace recurra::tests {
namespace {

struct Case {
  Index groups, columns, depth, rows, first_column = 0;
};

// Each row has the largest numbers that are allowed. Rows 0 and 1 have one sign.
template <class T>
std::vector<T> weights_at_the_limit(const Case& c, std::mt19937& engine) {
  std::vector<T> values;
  for (Index row = 0; row < c.groups * c.columns; ++row) {
    for (Index k = 0; k < c.depth; ++k) {
      const int sign = row < 2 ? 1 - 2 * row : engine() % 2 ? 1 : -1;
      if (sizeof(T) > 1) {
        values.push_back(sign * int(std::min(32767.0, kInt16Norm / std::sqrt(c.depth))));
      } else {
        values.push_back(sign *
                         (k % 2 ? kInt8PairSum - std::abs(values.back()) : 1 + engine() % 127));
      }
    }
  }
  return values;
}

// The most that rounding may change a number of this row by.
double rounding_of(Precision precision, const float* row, Index depth) {
  double low = 0, high = 0, squares = 0;
  for (Index k = 0; k < depth; ++k) {
    low = std::min<double>(low, row[k]), high = std::max<double>(high, row[k]);
    squares += row[k] * row[k];
  }
  if (precision == Precision::kInt8) return (high - low) / 255;  // the zero point is rounded too
  const double step = std::max(std::max(high, -low) / 32767, std::sqrt(squares) / 46000);
  return precision == Precision::kInt16 ? 0.51 * step : 0;
}

template <class T>
void check(const Case& c, const std::string& name) {
  constexpr auto kPrecision = static_cast<Precision>(sizeof(Word) / sizeof(T));
  std::mt19937 engine(1);
  std::uniform_real_distribution<float> uniform(-1, 1);
  const std::vector<T> w = weights_at_the_limit<T>(c, engine);
  const Index width = c.columns - c.first_column, group = c.groups - 1;
  std::vector<float> scales(c.groups * c.columns, 1), a(c.rows * c.depth), init(width);
  for (float& scale : scales) scale = sizeof(T) < 4 ? 1.5f + uniform(engine) : 1;
  for (float& number : init) number = 100 * uniform(engine);
  for (Index i = 0; i < c.rows * c.depth; ++i) a[i] = i < c.depth ? 3 : uniform(engine);

  const PackedMatrix matrix(kPrecision, c.groups, c.columns, c.depth, w.data(), scales.data());
  std::vector<T> unpacked(w.size());
  matrix.unpack(unpacked.data());
  expect(unpacked == w, name + ": unpacking");

  std::vector<double> expected, allowed;
  for (Index r = 0; r < c.rows; ++r) {
    // The first row is constant, so its rounding is only that of its scale.
    const double rounding = rounding_of(kPrecision, &a[r * c.depth], c.depth);
    for (Index j = 0; j < width; ++j) {
      const Index channel = group * c.columns + c.first_column + j;
      double sum = 0, squares = 0, size = 0;
      for (Index k = 0; k < c.depth; ++k) {
        const double weight = double(w[channel * c.depth + k]) * scales[channel];
        sum += a[r * c.depth + k] * weight, squares += weight * weight, size += std::abs(weight);
      }
      expected.push_back(sum + init[j]);
      const double reach = r == 0 ? size : std::min(size, 4 * std::sqrt(squares));
      allowed.push_back(rounding * reach + 2e-5 * (size + 100));
    }
  }

  for (const std::string& set : instruction_sets()) {
    select_instruction_set(set);
    Scratch scratch;
    std::vector<float> found(c.rows * width, NAN);
    PackedProduct(scratch, matrix, c.rows)
        .apply(group, {c.first_column, c.columns}, c.rows, {a.data(), c.depth},
               {found.data(), width}, {init.data(), 0});
    bool near = true;
    for (std::size_t i = 0; i < found.size(); ++i) {
      near &= std::abs(found[i] - expected[i]) <= allowed[i];
    }
    expect(near, name + ", " + set);
  }
}

template <class T>
bool is_refused(Precision precision, std::vector<T> row) {
  const float scale = 1;
  try {
    PackedMatrix(precision, 1, 1, row.size(), row.data(), &scale);
  } catch (const std::invalid_argument&) {
    return true;
  }
  return false;
}

}  // namespace

void test_packed() {
  std::vector<Case> cases = {
      {1, 1, 1, 1}, {3, 17, 5, 7}, {2, 83, 67, 13, 16}, {1, 19, 1031, 2}, {1, 20, 3, 101, 16}};
  for (Index rows = 1; rows <= 6; ++rows) cases.push_back({1, 112, 18, rows});  // every tile
  for (const Case& c : cases) {
    const std::string name = "packed case " + std::to_string(&c - cases.data());
    check<float>(c, name + ", float32");
    check<std::int16_t>(c, name + ", int16");
    check<std::int8_t>(c, name + ", int8");
  }
  expect(is_refused<std::int16_t>(Precision::kInt16, {32767, 32767, 300}), "an int16 norm");
  expect(is_refused<std::int8_t>(Precision::kInt8, {0, 0, -127, -2}), "an int8 pair");
  expect(is_refused(Precision::kInt8, std::vector<std::int8_t>(kMostIntegerDepth + 1)), "a depth");
}

}  // namespace recurra::tests
