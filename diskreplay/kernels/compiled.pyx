# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""The compiled kernels. Each included file has the twins of the Python file of the same name.

Each takes hold of its arrays, releases the GIL for long work, and checks every index before it uses
it. Random reads go a block at a time, first their addresses and then their values, so that they
overlap. Text is Python objects, which are left to the twins.
"""

import os

import numpy

cimport cython
cimport numpy as np
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE
from cpython.pystate cimport PyThreadState
from libc.errno cimport EINTR, errno
from libc.math cimport INFINITY, isnan, log1p, nextafter
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcmp, memcpy, memmove, memset
from posix.mman cimport (
    MAP_ANON, MAP_FAILED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap
)
from posix.unistd cimport _SC_PAGESIZE, pread, sysconf

from diskreplay.kernels import plain

np.import_array()

cdef extern from *:
    """
    #if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
    #error "The kernels are for little-endian processors."
    #endif

    /* Without the empty `asm`, GCC drops the calls of a function that does nothing but prefetch. */
    static inline void prefetch(const void *place) {
        __builtin_prefetch(place);
        __asm__ volatile("");
    }
    """
    void prefetch(const void* place) noexcept nogil

cdef enum:
    BLOCK = 64
    FAN_OUT = 8
    MOST_LEVELS = 24
    CACHE_LINE = 64
    # Neighbouring ranges of a file are read in one call, since a call costs more than this gap.
    WIDEST_GAP = 2048
    LONGEST_SPAN = 65536
    FRAME_HEADER = 10
    # The bits that one pass of a radix sort takes.
    DIGIT = 10

cdef uint32_t ABSENT = 0xFFFFFFFF

include "arrays.pxi"
include "gil.pxi"
include "steps.pxi"
include "views.pxi"
include "rewards.pxi"
include "intervals.pxi"
include "episodes.pxi"
include "members.pxi"
include "files.pxi"
include "maps.pxi"
include "rows.pxi"
include "lanes.pxi"
include "eviction.pxi"
include "tree.pxi"
include "cipher.pxi"
include "video.pxi"
