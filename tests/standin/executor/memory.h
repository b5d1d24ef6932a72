// Accesses to memory, with their checks: bounds, alignment and races.
//
// Races are tracked for pairs of bytes. A store of the value that is already there races with
// nothing, because Triton lets all the threads that hold an element store it.
#pragma once

#include "machine.h"

namespace standin {

const char* read_shared(const Step& step, u32 address, int size);
void write_shared(const Step& step, u32 address, int size, const void* data);

// For cp.async and wgmma.
void check_copy_target(const Step& step, u32 address, int size);
void write_copied(const Step& step, const AsyncCopy& copy);
const char* read_shared_async(const Step& step, u32 address, int size);

// Checks bounds and alignment only, as for an atomic.
char* locate_global(const Step& step, u64 address, int size, int alignment);
const char* read_global(const Step& step, u64 address, int size, int alignment);
void write_global(const Step& step, u64 address, int size, const void* data);

// The ordering between the blocks of a cooperative launch, through a flag at an address.
void release(const Step& step, u64 address);
void acquire(const Step& step, u64 address);

// Adds an instruction's accesses of `size` bytes to the counters, if they are wanted.
void count_shared(const Step& step, const u64* addresses, u32 lanes, int size);
void count_global(const Step& step, const u64* addresses, i64 offset);

}  // namespace standin
