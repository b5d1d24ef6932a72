// The part of cuBLAS that _recurrence/gemm.py calls, on host memory.
//
// With REAL_HEADER, the signatures and the constants are NVIDIA's own.
#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef REAL_HEADER
// The 16-bit types' headers need a library that torch does not bring.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
struct __half;
struct __nv_bfloat16;
#include <cublas_v2.h>
#else
using cublasHandle_t = struct cublasContext*;
enum cublasStatus_t { CUBLAS_STATUS_SUCCESS = 0, CUBLAS_STATUS_INVALID_VALUE = 7 };
enum cublasOperation_t { CUBLAS_OP_N = 0, CUBLAS_OP_T = 1 };
enum cublasMath_t { CUBLAS_DEFAULT_MATH = 0, CUBLAS_TF32_TENSOR_OP_MATH = 3 };
#endif

// `Handle` in test_precision.py.
struct cublasContext {
  int tf32, products, refuses;
};

namespace {

float read(cublasHandle_t handle, const float* matrix, cublasOperation_t operation,
           std::int64_t leading, int row, int column) {
  float x = matrix[operation == CUBLAS_OP_N ? column * leading + row : row * leading + column];
  std::uint32_t bits;
  std::memcpy(&bits, &x, sizeof x);
  if (handle->tf32) bits = (bits + 0x1000) & ~0x1fffu;  // to 10 bits of mantissa
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

bool is_valid(cublasOperation_t operation, int leading, int rows, int columns) {
  if (operation != CUBLAS_OP_N && operation != CUBLAS_OP_T) return false;
  return rows >= 0 && columns >= 0 &&
         leading >= std::max(1, operation == CUBLAS_OP_N ? rows : columns);
}

}  // namespace

extern "C" {

const char* cublasGetStatusName(cublasStatus_t status) {
  return status == CUBLAS_STATUS_SUCCESS ? "CUBLAS_STATUS_SUCCESS" : "CUBLAS_STATUS_INVALID_VALUE";
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  if (mode != CUBLAS_DEFAULT_MATH && mode != CUBLAS_TF32_TENSOR_OP_MATH) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  handle->tf32 = mode == CUBLAS_TF32_TENSOR_OP_MATH;
  return CUBLAS_STATUS_SUCCESS;
}

// Column-major:  C (m, n) = alpha op(A) (m, k) op(B) (k, n) + beta C
cublasStatus_t cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t transa,
                              cublasOperation_t transb, int m, int n, int k, const float* alpha,
                              const float* A, int lda, const float* B, int ldb, const float* beta,
                              float* C, int ldc) {
  if (handle->refuses || !is_valid(transa, lda, m, k) || !is_valid(transb, ldb, k, n) ||
      !is_valid(CUBLAS_OP_N, ldc, m, n)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  ++handle->products;
  for (int column = 0; column < n; ++column) {
    for (int row = 0; row < m; ++row) {
      double sum = 0;
      for (int i = 0; i < k; ++i) {
        sum +=
            double{read(handle, A, transa, lda, row, i)} * read(handle, B, transb, ldb, i, column);
      }
      float& c = C[column * std::int64_t{ldc} + row];
      c = *alpha * sum + (*beta == 0 ? 0 : *beta * c);
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
