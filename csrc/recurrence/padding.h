// Padded batches with lengths. The time loops see the real tokens alone, as in a packed batch.
#pragma once

#include <vector>

#include "recurrence/problem.h"

namespace recurra {

// Owns what a Timeline points to.
class Ranking {
 public:
  // Each of the `batch` lengths lies between 0 and `steps`.
  Timeline rank(const Index* lengths, Index steps, Index batch);

 private:
  std::vector<Index> offsets_, order_, lengths_;
};

// These write what the time loops leave: zeros for the padding, and the state of empty sequences.
void pad(const Forward& problem);
void pad(const Backward& problem);

}  // namespace recurra
