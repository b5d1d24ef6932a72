// How an attention call is divided among threads.
#pragma once

#include "attention/problem.h"

namespace recurra {

// A task is one part of one head: a range of its queries or, for a single query, of its keys.
struct AttentionPlan {
  Index parts = 1;
  Index tasks = 1;
  Index workers = 1;
};

// How many threads the work is worth.
Index attention_workers(const Attention& problem, bool backward);
AttentionPlan plan_attention(const Attention& problem, bool backward);

}  // namespace recurra
