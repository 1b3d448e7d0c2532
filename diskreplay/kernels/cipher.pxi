# The compiled kernel of `cipher.py`, which documents it.

def encipher(numbers, tables, int64_t low_bits):
    cdef Ints number = ints(numbers), entry = ints(tables), out = empty_like(number)
    require(0 <= low_bits < 62 and entry.array.ndim == 2)
    cdef int64_t width = <int64_t>1 << low_bits, rounds = entry.array.shape[0]
    require(entry.array.shape[1] == width)
    cdef int64_t* block = out.at
    cdef const int64_t* table
    cdef int64_t i, row, count, left = number.size
    with nogil:
        memcpy(block, number.at, left * sizeof(int64_t))
        while left:
            count = min(left, BLOCK)
            for row in range(rounds):
                table = entry.at + row * width
                for i in range(count):
                    block[i] = table[block[i] & (width - 1)] ^ (block[i] >> low_bits)
            block, left = block + count, left - count
    return out.array
