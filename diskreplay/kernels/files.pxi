# The compiled kernels of `files.py`, which documents them.

cdef int64_t read_fully(int descriptor, char* out, int64_t count, int64_t offset) noexcept nogil:
    """How many bytes there were, or minus the error's number."""
    cdef int64_t got, done = 0
    while done < count:
        got = pread(descriptor, out + done, min(count - done, 1 << 30), offset + done)
        if got == 0:
            break
        if got < 0 and errno != EINTR:
            return -errno
        done += max(got, 0)
    return done


def read_ranges(descriptors, offsets, sizes, out, starts):
    cdef Ints file = ints(descriptors), offset = ints(offsets, file), length = ints(sizes, file)
    cdef Ints start = ints(starts, file), counts = empty(file.size), memory = empty(LONGEST_SPAN // 8)
    cdef np.ndarray buffer = exact(out, np.NPY_UINT8)
    cdef char* target = np.PyArray_BYTES(buffer)
    cdef char* span = <char*>memory.at
    cdef int64_t i, first = 0, last, end, skipped, got = 0
    require_inside(offset, 1LL << 62)
    require_inside(start, size(buffer) + 1)
    for i in range(file.size):
        require(0 <= length.at[i] <= size(buffer) - start.at[i])
    with nogil:
        while first < file.size and got >= 0:
            last, end = first, offset.at[first] + length.at[first]
            while (
                last + 1 < file.size
                and file.at[last + 1] == file.at[first]
                and 0 <= offset.at[last + 1] - end <= WIDEST_GAP
                and offset.at[last + 1] + length.at[last + 1] - offset.at[first] <= LONGEST_SPAN
            ):
                last += 1
                end = offset.at[last] + length.at[last]
            got = read_fully(
                file.at[first], span if last > first else target + start.at[first],
                end - offset.at[first], offset.at[first],
            )
            for i in range(first, last + 1):
                skipped = offset.at[i] - offset.at[first]
                counts.at[i] = max(min(length.at[i], got - skipped), 0)
                if last > first:
                    memcpy(target + start.at[i], span + skipped, counts.at[i])
            first = last + 1
    if got < 0:
        raise OSError(-got, os.strerror(-got))
    return counts.array


cdef uint64_t PRIME1 = 0x9E3779B185EBCA87ULL, PRIME2 = 0xC2B2AE3D27D4EB4FULL
cdef uint64_t PRIME3 = 0x165667B19E3779F9ULL, PRIME4 = 0x85EBCA77C2B2AE63ULL
cdef uint64_t PRIME5 = 0x27D4EB2F165667C5ULL


cdef inline uint64_t rotated(uint64_t word, int bits) noexcept nogil:
    return word << bits | word >> (64 - bits)


cdef inline uint64_t mixed(uint64_t state, uint64_t word) noexcept nogil:
    return rotated(state + word * PRIME2, 31) * PRIME1


cdef inline uint64_t merged(uint64_t state, uint64_t lane) noexcept nogil:
    return (state ^ mixed(0, lane)) * PRIME1 + PRIME4


cdef inline uint64_t word_at(const unsigned char* start, int width) noexcept nogil:
    cdef uint64_t word = 0
    memcpy(&word, start, width)
    return word


cdef uint64_t xxh64(const unsigned char* content, int64_t length) noexcept nogil:
    """The hash of which a zstd frame's checksum is the low half, for at least 32 bytes."""
    cdef uint64_t a = PRIME1 + PRIME2, b = PRIME2, c = 0, d = -PRIME1, state
    cdef const unsigned char* end = content + length
    while end - content >= 32:
        a, b = mixed(a, word_at(content, 8)), mixed(b, word_at(content + 8, 8))
        c, d = mixed(c, word_at(content + 16, 8)), mixed(d, word_at(content + 24, 8))
        content += 32
    state = rotated(a, 1) + rotated(b, 7) + rotated(c, 12) + rotated(d, 18)
    state = merged(merged(merged(merged(state, a), b), c), d) + length
    while end - content >= 8:
        state = rotated(state ^ mixed(0, word_at(content, 8)), 27) * PRIME1 + PRIME4
        content += 8
    if end - content >= 4:
        state = rotated(state ^ word_at(content, 4) * PRIME1, 23) * PRIME2 + PRIME3
        content += 4
    while content < end:
        state = rotated(state ^ content[0] * PRIME5, 11) * PRIME1
        content += 1
    state = (state ^ state >> 33) * PRIME2
    state = (state ^ state >> 29) * PRIME3
    return state ^ state >> 32


def raw_frames(chunks):
    cdef np.ndarray chunks_ = converted(chunks, np.NPY_UINT8)
    if chunks_.ndim != 2 or outside(chunks_.shape[1] - 256, 1 << 16):
        raise ValueError("expected rows of 256 to 65,791 bytes")
    cdef int64_t i, length = chunks_.shape[1]
    cdef np.npy_intp[2] shape = [chunks_.shape[0], FRAME_HEADER + length + 4]
    cdef np.ndarray frames = np.PyArray_EMPTY(2, shape, np.NPY_UINT8, 0)
    cdef unsigned char* content = <unsigned char*>np.PyArray_DATA(chunks_)
    cdef char* frame = np.PyArray_BYTES(frames)
    cdef uint64_t checksum, sizes = (length - 256) | (length << 3 | 1) << 16
    with nogil:
        for i in range(shape[0]):
            checksum = xxh64(content, length)
            memcpy(frame, b"\x28\xb5\x2f\xfd\x64", 5)
            memcpy(frame + 5, &sizes, 5)
            memcpy(frame + FRAME_HEADER, content, length)
            memcpy(frame + FRAME_HEADER + length, &checksum, 4)
            content, frame = content + length, frame + shape[1]
    return frames
