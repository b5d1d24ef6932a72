// C = A W^T + init on one thread, for a packed W and float32 A and C.
//
// For an integer W, each row of A is first rounded to integers on a scale of its own.
#pragma once

#include "core/scratch.h"
#include "packed/matrix.h"

namespace recurra {

// A number is `scale * (integer - zero)`. int16 is signed, and int8 unsigned.
struct RowScale {
  float scale;
  Word zero;
};

// A, as the words that W's are multiplied with.
struct WordRows {
  Word* words = nullptr;
  Index stride = 0;
  RowScale* scales = nullptr;
};

template <class T>
struct Strided {
  T* data;
  Index stride;
};

struct PackedCall {
  const PackedMatrix* matrix;
  Index group;
  Range columns;  // it begins at a multiple of kLineWords; C and `init` begin with its first
  Index rows;
  WordRows a;
  Strided<float> c;
  Strided<const float> init;  // it may be null, one row with a stride of zero, or C itself
};

// Compiled for each instruction set.
struct PackedKernels {
  // It writes whole lines of words.
  void (*quantize)(Precision, Index rows, Index depth, Strided<const float> a, WordRows to);
  void (*multiply)(const PackedCall&);
};

const PackedKernels& selected_packed_kernels();

// One thread's use of a matrix.
class PackedProduct {
 public:
  PackedProduct() = default;

  PackedProduct(Scratch& scratch, const PackedMatrix& matrix, Index most_rows)
      : matrix_(&matrix), kernels_(&selected_packed_kernels()) {
    if (matrix.precision == Precision::kFloat32) return;
    // An odd number of cache lines spreads a column over the cache's sets.
    const Index stride = (ceil_div(matrix.lines, kLineWords) | 1) * kLineWords;
    rounded_ = {scratch.take<Word>(most_rows * stride), stride, scratch.take<RowScale>(most_rows)};
  }

  explicit operator bool() const { return matrix_ != nullptr; }

  // With `again`, the rows of A are those of the call before.
  void apply(Index group, Range columns, Index rows, Strided<const float> a, Strided<float> c,
             Strided<const float> init, bool again = false) const {
    if (rows == 0 || columns.size() == 0) return;
    WordRows words = rounded_;
    if (!words.words) {
      words = {reinterpret_cast<Word*>(const_cast<float*>(a.data)), a.stride, nullptr};
    } else if (!again) {
      kernels_->quantize(matrix_->precision, rows, matrix_->depth, a, words);
    }
    kernels_->multiply({matrix_, group, columns, rows, words, c, init});
  }

 private:
  const PackedMatrix* matrix_ = nullptr;
  const PackedKernels* kernels_ = nullptr;
  WordRows rounded_;
};

}  // namespace recurra
