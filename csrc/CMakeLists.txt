# One part of csrc for each build folder, so that a missing toolchain costs only that part.
# build.py configures and builds them.
cmake_minimum_required(VERSION 3.22)
project(recurra LANGUAGES CXX)
include(CheckCXXSourceCompiles)

set(PART cpu CACHE STRING "cpu, driver, cuda, emulator or tests")
set(OUTPUT "" CACHE STRING "The name of the file that is built")
set(PYTHON_INCLUDES "" CACHE STRING "The folders of Python.h and pybind11")
set(SANITIZE "" CACHE STRING "For the emulator and the tests, as for -fsanitize")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(${PROJECT_SOURCE_DIR})
include_directories(SYSTEM third_party ${PYTHON_INCLUDES})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=fast;-Wall;-Wextra;-Wno-psabi>")
add_link_options($<$<LINK_LANGUAGE:CXX>:-pthread>)

if(SANITIZE)
  add_compile_options(-g1 -fsanitize=${SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${SANITIZE})
endif()

function(compiles result source)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  set(CMAKE_REQUIRED_INCLUDES ${PYTHON_INCLUDES})
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  check_cxx_source_compiles("${source}" ${result})
endfunction()

function(defines result macro)
  compiles(${result} "#ifndef ${macro}\n#error\n#endif" ${ARGN})
endfunction()

# The sources are compiled as one unit, because pybind11's headers are most of each.
function(add_extension)
  compiles(HAS_TOOLCHAIN "#include <Python.h>\n#include <sys/mman.h>
    typedef float Floats __attribute__((vector_size(16)));
    float first(Floats a) { return (a > 0 ? a : -a)[0]; }")
  if(NOT HAS_TOOLCHAIN)
    message(FATAL_ERROR "GCC or Clang and Python.h are needed")
  endif()
  add_library(part MODULE ${ARGN})
  set_target_properties(part PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  if(APPLE)
    target_link_options(part PRIVATE -undefined dynamic_lookup)
  endif()
endfunction()

# A linker keeps the first copy of an inline function, so wider instruction sets must come last.
# One whose name ends in vnni differs only in frozen products, and one in bf16 has none of those.
function(add_instruction_set name switch)
  set(own kernels.cpp packed/kernels.cpp)
  if(name MATCHES "vnni$")
    set(own packed/kernels.cpp)
  elseif(name MATCHES "bf16$")
    set(own kernels.cpp)
  endif()
  add_library(${name} OBJECT ${own})
  target_compile_options(${name} PRIVATE -DRECURRA_ISA=${name} ${ARGN})
  target_compile_definitions(part PRIVATE RECURRA_WITH_${switch})
  target_link_libraries(part PRIVATE ${name})
endfunction()

# `wide` puts AVX-512's shapes on baseline instructions, in AVX-512's place, and emulates VNNI.
function(add_kernels wide with_bfloat16)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_sources(part PRIVATE dispatch.cpp attention/plan.cpp cell/code.cpp cell/plan.cpp
                 core/scratch.cpp core/threads.cpp flex/code.cpp packed/matrix.cpp
                 recurrence/padding.cpp recurrence/plan.cpp recurrence/stack.cpp)
  add_instruction_set(baseline BASELINE)
  if(wide)
    add_instruction_set(wide WIDE -DRECURRA_WIDE)
    add_instruction_set(widevnni WIDE -DRECURRA_WIDE -DRECURRA_EMULATED_VNNI)
  endif()
  compiles(HAS_AVX2 "bool has() { return __builtin_cpu_supports(\"avx2\"); }" ${avx2})
  if(HAS_AVX2)
    add_instruction_set(avx2 AVX2 ${avx2})
    compiles(HAS_AVX2_VNNI "bool has() { return __builtin_cpu_supports(\"avxvnni\"); }" -mavxvnni)
    if(HAS_AVX2_VNNI)
      add_instruction_set(avx2vnni AVX2_VNNI ${avx2} -mavxvnni)
    endif()
  endif()
  if(HAS_AVX2 AND NOT wide)
    add_instruction_set(avx512 AVX512 ${avx512})
    add_instruction_set(avx512vnni AVX512_VNNI ${avx512} -mavx512vnni)
    compiles(HAS_BF16 "bool has() { return __builtin_cpu_supports(\"avx512bf16\"); }" -mavx512bf16)
    if(HAS_BF16 AND with_bfloat16)
      add_instruction_set(avx512bf16 BF16 ${avx512} -mavx512bf16 -DRECURRA_PAIRS)
    endif()
  endif()
endfunction()

if(PART MATCHES "^(cpu|driver|cuda)$")
  add_compile_options(-O2 -DNDEBUG)
  # These passes take a fifth of GCC's time, and gain nothing on explicit vector code.
  set(idle -fno-code-hoisting -fno-gcse -fno-rerun-cse-after-loop -fno-tree-pre -fno-tree-vrp
      -fno-ipa-icf -fno-ipa-modref -fno-ipa-vrp -fno-crossjumping -fno-cse-follow-jumps
      -fno-tree-tail-merge -fno-tree-slp-vectorize)
  # Collecting GCC's garbage less often saves a little more, for about 400 MB in each job.
  list(APPEND idle --param=ggc-min-heapsize=400000 --param=ggc-min-expand=400)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${idle}>")
  endif()
endif()

if(PART STREQUAL cpu)
  file(GLOB sources CONFIGURE_DEPENDS python/*.cpp)
  add_extension(${sources})
  add_kernels(OFF ON)

elseif(PART STREQUAL driver)
  # It finds the CUDA driver when it first launches, so building it needs no toolkit.
  if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
    message(FATAL_ERROR "Triton runs on Linux only")
  endif()
  file(GLOB sources CONFIGURE_DEPENDS launch/*.cpp)
  add_extension(${sources})
  target_link_libraries(part PRIVATE ${CMAKE_DL_LIBS})

elseif(PART STREQUAL cuda)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  set(CMAKE_CUDA_ARCHITECTURES 80-real)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1)
    message(FATAL_ERROR "st.async needs nvcc 12.1 or later")
  endif()
  add_extension(cuda/launch.cu cuda/module.cpp python/tensor.cpp)
  # Later cards compile the PTX of sm_90 when it is loaded.
  set_target_properties(part PROPERTIES CUDA_ARCHITECTURES "80-real;90" CUDA_STANDARD 17
                        CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
  set_source_files_properties(cuda/launch.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_compile_options(part PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--threads=2>")
  if(CMAKE_CXX_FLAGS MATCHES -Werror)
    target_compile_options(part PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
  endif()
  # The runtime's symbols stay private, so that they never meet those of torch's own.
  target_link_options(part PRIVATE LINKER:--exclude-libs=ALL)

elseif(PART STREQUAL emulator)
  # The CUDA extension on host threads. Only its kernels are instrumented.
  add_extension(cuda/module.cpp python/tensor.cpp)
  target_compile_options(part PRIVATE -fno-sanitize=all)
  add_library(kernels OBJECT cuda/launch.cu)
  set_source_files_properties(cuda/launch.cu PROPERTIES LANGUAGE CXX)
  target_compile_options(kernels PRIVATE -O1 -DRECURRA_EMULATED -fno-strict-aliasing -Wno-tsan)
  target_link_libraries(part PRIVATE kernels)

else()
  # Optimising instrumented kernels takes far longer than it saves in running them.
  add_compile_options(-O0 -Werror -DRECURRA_CHECK_MEMORY)
  file(GLOB sources CONFIGURE_DEPENDS tests/*.cpp)
  add_executable(part ${sources})
  defines(RUNS_AVX512 __AVX512VL__ -march=native)
  defines(RUNS_BF16 __AVX512BF16__ -march=native)
  if(RUNS_AVX512)
    add_kernels(OFF "${RUNS_BF16}")
  else()
    add_kernels(ON OFF)
  endif()
endif()

set_target_properties(part PROPERTIES OUTPUT_NAME ${OUTPUT} PREFIX "" SUFFIX "")
