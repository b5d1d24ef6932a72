// What the C++ tests share. They exist to put the kernels under sanitizers and under thread pools
// that torch does not have; accuracy is tested from Python.
#pragma once

#include <string>

#include "core/view.h"

namespace recurra::tests {

void expect(bool condition, const std::string& what);

enum class Schedule {
  kConcurrent,  // a thread for each index
  kOneCall,     // as torch runs a nested loop
  kBackwards,   // one index after another, last first
  kStaggered,   // a thread for each index, some of them late
};

void use_pool(Schedule schedule, Index threads);

void test_teams();
void test_scratch();
void test_recurrence();
void test_attention();
void test_flex();
void test_mix();
void test_decoder();
void test_cell();
void test_cell_products();
void test_packed();

}  // namespace recurra::tests
