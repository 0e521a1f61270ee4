// SplitMix64, as in ../../checksum.py.
#pragma once
#include "vector.h"

#define STEP 0x9e3779b97f4a7c15u

INLINE uint64_t mixed(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}
