// What each instruction does. warp.cpp says which goes where.
#pragma once

#include "machine.h"

namespace standin {

// integers.cpp
void integer_arithmetic(const Step& step);
void pack(const Step& step);
void unpack(const Step& step);

// floats.cpp
void float_arithmetic(const Step& step);
void compare(const Step& step);
void convert(const Step& step);

// transfers.cpp
void load_parameter(const Step& step);
void load(const Step& step);
void store(const Step& step);
void atomic_add(const Step& step);
void start_copy(const Step& step);
void finish_copies(const Step& step);

// collectives.cpp
void shuffle(const Step& step);
void reduce(const Step& step);
void load_matrices(const Step& step);
void store_matrices(const Step& step);

// tensor_cores.cpp
void mma(const Step& step);
void wgmma(const Step& step);

// warp.cpp
enum class Stop { kFinished, kAtBarrier, kSpinning };
Stop run_warp(Launch& launch, Block& block, int warp_id);

}  // namespace standin
