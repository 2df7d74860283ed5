// FarmHash's Fingerprint64, with which TensorFlow hashes strings into buckets.
#pragma once

#include "loops.h"

static const uint64_t K0 = 0xC3A5C85C97CB3127, K1 = 0xB492B66FBE98F273, K2 = 0x9AE16A3B2F90404F;

static inline uint64_t fold(uint64_t value) { return value ^ value >> 47; }
static inline uint64_t rotate(uint64_t value, int by) { return value >> by | value << (64 - by); }

static inline uint64_t combine(uint64_t first, uint64_t second, uint64_t factor) {
    return fold((second ^ fold((first ^ second) * factor)) * factor) * factor;
}

HOT uint64_t up_to_16(const uint8_t *text, uint64_t size) {
    uint64_t factor = K2 + 2 * size;
    if (size >= 8) {
        uint64_t first = load64(text) + K2, last = load64(text + size - 8);
        return combine(rotate(last, 37) * factor + first, (rotate(first, 25) + last) * factor, factor);
    }
    if (size >= 4) return combine(size + ((uint64_t)load32(text) << 3), load32(text + size - 4), factor);
    if (size == 0) return K2;
    uint64_t front = text[0] + 256u * text[size / 2], back = size + 4u * text[size - 1];
    return fold(front * K2 ^ back * K0) * K2;
}

uint64_t above_16(const uint8_t *text, uint64_t size);

HOT uint64_t fingerprint(View text) {
    size_t size = size_of(text);
    return size <= 16 ? up_to_16(text.at, size) : above_16(text.at, size);
}
