#include <atomic>
#include <stdexcept>

#include "kernels.h"
#include "packed/product.h"

namespace recurra {

// clang-format off
namespace baseline { extern const Kernels kernels; extern const PackedKernels packed_kernels; }
namespace avx2 { extern const Kernels kernels; extern const PackedKernels packed_kernels; }
namespace avx2vnni { extern const PackedKernels packed_kernels; }
namespace avx512 { extern const Kernels kernels; extern const PackedKernels packed_kernels; }
namespace avx512vnni { extern const PackedKernels packed_kernels; }
namespace avx512bf16 { extern const Kernels kernels; }
namespace wide { extern const Kernels kernels; extern const PackedKernels packed_kernels; }
namespace widevnni { extern const PackedKernels packed_kernels; }
// clang-format on

namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  const PackedKernels* packed;
  const Kernels* for_bfloat16 = nullptr;  // if it has others
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found = {{"baseline", &baseline::kernels, &baseline::packed_kernels}};
#ifdef RECURRA_WITH_WIDE  // the shapes of AVX-512 on baseline instructions, for tests
  found.push_back({"wide", &wide::kernels, &wide::packed_kernels});
  found.push_back({"widevnni", &wide::kernels, &widevnni::packed_kernels});
#endif
#ifdef RECURRA_WITH_AVX2
  __builtin_cpu_init();
  // Every CPU with these two also has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back({"avx2", &avx2::kernels, &avx2::packed_kernels});
#endif
#ifdef RECURRA_WITH_AVX2_VNNI
  if (__builtin_cpu_supports("avxvnni")) {
    found.push_back({"avx2vnni", &avx2::kernels, &avx2vnni::packed_kernels});
  }
#endif
#ifdef RECURRA_WITH_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", &avx512::kernels, &avx512::packed_kernels});
    if (__builtin_cpu_supports("avx512vnni")) {
      found.push_back({"avx512vnni", &avx512::kernels, &avx512vnni::packed_kernels});
    }
#ifdef RECURRA_WITH_BF16
    // AMD's cores multiply a pair as fast as a float. Intel's take longer than for two floats.
    if (__builtin_cpu_supports("avx512bf16")) {
      found.insert(found.end() - !__builtin_cpu_is("amd"),
                   {"avx512bf16", &avx512::kernels, found.back().packed, &avx512bf16::kernels});
    }
#endif
  }
#endif
  return found;
}

const std::vector<InstructionSet> available = detect();
std::atomic<const InstructionSet*> selected{&available.back()};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : available) names.emplace_back(set.name);
  return names;
}

void select_instruction_set(const std::string& name) {
  std::string choices;
  for (const InstructionSet& set : available) {
    if (name == set.name) return selected.store(&set);
    choices += (choices.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::invalid_argument("'" + name + "' is not an instruction set of this CPU: " + choices);
}

std::string selected_instruction_set() { return selected.load()->name; }

const Kernels& selected_kernels() { return *selected.load()->kernels; }

const PackedKernels& selected_packed_kernels() { return *selected.load()->packed; }

const Kernels& selected_kernels(Dtype dtype) {
  const InstructionSet& set = *selected.load();
  return *(dtype == Dtype::kBfloat16 && set.for_bfloat16 ? set.for_bfloat16 : set.kernels);
}

}  // namespace recurra
