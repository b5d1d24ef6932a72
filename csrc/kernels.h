// The kernels of one instruction set, and the choice among them.
#pragma once

#include <string>
#include <vector>

#include "attention/problem.h"
#include "cell/problem.h"
#include "decoder/problem.h"
#include "flex/problem.h"
#include "mix/problem.h"
#include "recurrence/problem.h"

namespace recurra {

struct Kernels {
  void (*recurrence_forward)(const Forward&);
  void (*recurrence_backward)(const Backward&);
  void (*attention_forward)(const AttentionForward&);
  void (*attention_backward)(const AttentionBackward&);
  Index (*flex_forward)(const flex::Forward&);
  void (*flex_backward)(const flex::Backward&);
  void (*decoder_forward)(const DecoderForward&);
  void (*decoder_backward)(const DecoderBackward&);
  void (*mix_forward)(const MixForward&);
  void (*mix_backward)(const MixBackward&);
  void (*scan)(const Scan&);
  void (*project)(const TokenProduct&);
  void (*weight_gradient)(const TokenProduct&);
};

// The instruction sets that this CPU runs, slowest first.
std::vector<std::string> instruction_sets();

// Throws std::invalid_argument unless `name` is one of instruction_sets().
void select_instruction_set(const std::string& name);
std::string selected_instruction_set();
const Kernels& selected_kernels();
// For the recurrent kernels, which may have a faster version for a dtype.
const Kernels& selected_kernels(Dtype dtype);

}  // namespace recurra
