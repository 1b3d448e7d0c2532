# Mapped memory, which `maps.py` documents. It has no twin: NumPy cannot survive a SIGBUS.

cdef extern from *:
    """
    #include <errno.h>
    #include <pthread.h>
    #include <setjmp.h>
    #include <signal.h>
    #include <sys/mman.h>
    #include <sys/shm.h>
    #include <unistd.h>

    /* Other libraries, such as torch in a loader's workers, set their own handlers for SIGBUS at
       any time. So ours is set only while some thread reads a mapped file. */
    static struct sigaction their_action;
    static int guarding_threads; /* Changed only under the GIL. */
    static __thread sigjmp_buf *volatile way_out;

    /* Ends the work that `survives` has called. */
    static void give_up(void) { siglongjmp(*way_out, 1); }

    static void on_bus_error(int number, siginfo_t *info, void *context) {
        if (way_out && info->si_code > 0) give_up();
        /* It is not ours. A fault happens again on return, and a sent signal is raised again. */
        sigaction(SIGBUS, &their_action, NULL);
        if (info->si_code <= 0) raise(SIGBUS);
    }

    static void mask_bus_errors(int how, sigset_t *old_mask) {
        sigset_t only;
        sigemptyset(&only);
        sigaddset(&only, SIGBUS);
        pthread_sigmask(how, &only, old_mask);
    }

    /* Returns whether the thread had blocked the signal, which would make a fault fatal. */
    static int begin_guard(void) {
        struct sigaction ours = {0}, old;
        sigset_t old_mask;
        ours.sa_sigaction = on_bus_error;
        ours.sa_flags = SA_SIGINFO | SA_NODEFER;
        sigaction(SIGBUS, &ours, &old);
        if (old.sa_sigaction != on_bus_error) their_action = old;
        guarding_threads += 1;
        mask_bus_errors(SIG_UNBLOCK, &old_mask);
        return sigismember(&old_mask, SIGBUS);
    }

    static void end_guard(int was_blocked) {
        struct sigaction old;
        if (was_blocked) mask_bus_errors(SIG_BLOCK, NULL);
        if (--guarding_threads) return;
        sigaction(SIGBUS, &their_action, &old);
        /* Another thread has set a handler meanwhile. */
        if (old.sa_sigaction != on_bus_error) sigaction(SIGBUS, &old, NULL);
    }

    /* Returns 0 if a SIGBUS ended the work. Call it between `begin_guard` and `end_guard`. */
    static int survives(void (*work)(void *), void *argument) {
        sigjmp_buf here;
        if (sigsetjmp(here, 0)) {
            way_out = NULL;
            return 0;
        }
        way_out = &here;
        work(argument);
        way_out = NULL;
        return 1;
    }

    #define HUGE_PAGE (2 << 20)
    #if defined(__linux__) && !defined(MADV_COLLAPSE)
    #define MADV_COLLAPSE 25 /* Older headers lack it, and older kernels refuse it. */
    #endif

    /* Huge pages need an address that is a multiple of their size. If another thread takes that
       address first, the segment is attached anywhere, and is read through small pages. */
    static void *attach_aligned(int id, size_t size) {
        char *room = mmap(NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
        if (room == MAP_FAILED) return room;
        munmap(room, size + HUGE_PAGE);
        uintptr_t rounded_up = ((uintptr_t)room + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
        void *start = shmat(id, (void *)rounded_up, 0);
        return start == MAP_FAILED ? shmat(id, NULL, 0) : start;
    }

    /* A segment of shared memory that goes with the last process that has it, however that ends. */
    static void *create_segment(size_t size) {
        int id = shmget(IPC_PRIVATE, size, 0600), error;
        if (id < 0) return MAP_FAILED;
        void *start = attach_aligned(id, size);
        error = errno;
        shmctl(id, IPC_RMID, NULL);
        errno = error;
        return start;
    }

    /* The owner is checked after attaching, when the id can no longer pass to another segment. */
    static void *attach_segment(int id, size_t size) {
        struct shmid_ds status;
        void *start = attach_aligned(id, size);
        if (start == MAP_FAILED) return start;
        if (!shmctl(id, IPC_STAT, &status) && status.shm_segsz == size
            && status.shm_perm.cuid == geteuid() && status.shm_perm.uid == geteuid()
            && (status.shm_perm.mode & 0777) == 0600) return start;
        shmdt(start);
        errno = EACCES;
        return MAP_FAILED;
    }

    static void touch(const char *byte) { (void)*(const volatile char *)byte; }

    static void move_to_huge_pages(char *start, size_t size) {
    #ifdef MADV_COLLAPSE
        for (; size >= HUGE_PAGE; start += HUGE_PAGE, size -= HUGE_PAGE) {
            touch(start); /* Linux refuses a range that has no page at all. */
            if (madvise(start, HUGE_PAGE, MADV_COLLAPSE)) return;
        }
    #endif
    }
    """
    void give_up() noexcept nogil
    int begin_guard()
    void end_guard(int was_blocked)
    bint survives(void (*work)(void*) noexcept nogil, void* argument) noexcept nogil
    void* create_segment(size_t size)
    void* attach_segment(int id, size_t size)
    int shmdt(const void* start)
    void touch(const char* byte) noexcept nogil
    void move_to_huge_pages(char* start, size_t size) noexcept nogil

cdef enum:
    # The smallest page that any system has.
    PAGE = 4096
    CHECKSUM_BYTES = 4
    # An entry of `MappedChunks` is the place of a chunk's rows in memory, followed by these flags.
    IS_CHECKED = 1
    WAS_USED = 2
    IS_IN_FILE = 4
    FLAG_BITS = 3


@cython.final
cdef class Mapping:
    # `start` lies `lead` bytes after the start of its page.
    cdef char* start
    cdef int64_t lead
    cdef readonly int64_t size
    cdef readonly bint is_file, is_shared

    @staticmethod
    def of_file(int descriptor, int64_t offset, int64_t size):
        cdef Mapping mapping = new_mapping(size, offset % sysconf(_SC_PAGESIZE))
        require(offset >= 0)
        mapping.is_file = True
        return mapping.at(mmap(
            NULL, mapping.lead + size, PROT_READ, MAP_SHARED, descriptor, offset - mapping.lead
        ))

    @staticmethod
    def private(int64_t size):
        cdef Mapping mapping = new_mapping(size, 0)
        return mapping.at(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0))

    @staticmethod
    def create_shared(int64_t size, bytes label not None):
        cdef Mapping mapping = new_mapping(size, 0)
        require(len(label) <= size)
        mapping.is_shared = True
        mapping.at(create_segment(size))
        memcpy(mapping.start, <char*>label, len(label))
        return mapping

    @staticmethod
    def attach_shared(int id, int64_t size, bytes label not None):
        cdef Mapping mapping = new_mapping(size, 0)
        require(len(label) <= size)
        mapping.is_shared = True
        mapping.at(attach_segment(id, size))
        return None if memcmp(mapping.start, <char*>label, len(label)) else mapping

    def load(self):
        cdef int was_blocked = begin_guard()
        cdef bint is_whole
        with nogil:
            is_whole = survives(touch_pages, <void*>self)
        end_guard(was_blocked)
        return is_whole

    def use_huge_pages(self):
        require(self.is_shared)
        with nogil:
            move_to_huge_pages(self.start, self.size)

    cdef Mapping at(self, void* page):
        if page == MAP_FAILED:
            raise OSError(errno, os.strerror(errno))
        self.start = <char*>page + self.lead
        return self

    def __dealloc__(self):
        if self.start and self.is_shared:
            shmdt(self.start)
        elif self.start:
            munmap(self.start - self.lead, self.lead + self.size)


cdef Mapping new_mapping(int64_t size, int64_t lead):
    cdef Mapping mapping = Mapping.__new__(Mapping)
    require(0 < size < 1LL << 60)
    mapping.size, mapping.lead = size, lead
    return mapping


cdef void touch_pages(void* mapping) noexcept nogil:
    cdef int64_t offset = 0
    while offset < (<Mapping>mapping).size:
        touch((<Mapping>mapping).start + offset)
        offset += PAGE


cdef inline char* rows_at(uint64_t entry) noexcept nogil:
    return <char*><uintptr_t>(entry >> FLAG_BITS)


cdef bint has_its_checksum(const char* rows, int64_t size) noexcept nogil:
    cdef uint32_t checksum = <uint32_t>xxh64(<const unsigned char*>rows, size)
    return not memcmp(&checksum, rows + size, CHECKSUM_BYTES)


cdef inline bint seems_written(const char* rows, int64_t size) noexcept nogil:
    """False for new shared memory, whose chunks would otherwise be hashed for each missing row.

    A chunk whose checksum really is 0 is only a miss.
    """
    cdef uint32_t checksum
    memcpy(&checksum, rows + size, CHECKSUM_BYTES)
    return checksum != 0


cdef bint may_be_cut_off(const char* byte) noexcept nogil:
    """Whether the page has only zeros from here on, as it has after the end of a truncated file."""
    while not byte[0]:
        byte += 1
        if <uintptr_t>byte % PAGE == 0:
            return True
    return False


@cython.final
cdef class MappedChunks:
    # Python runs no signal handler inside these methods. So an entry never outlives its mapping.
    cdef Ints entries
    cdef dict ranges
    cdef int64_t chunk_bytes
    cdef readonly int64_t chunk_count, file_bytes, shared_bytes

    def __cinit__(self, int64_t chunk_bytes):
        require(chunk_bytes >= 32)  # See `xxh64`.
        self.entries, self.ranges, self.chunk_bytes = empty(0), {}, chunk_bytes

    def __len__(self):
        return len(self.ranges)

    def __contains__(self, first):
        return first in self.ranges

    def add(self, int64_t first, Mapping mapping not None, offsets):
        cdef Ints offset = ints(offsets), larger
        cdef int64_t i, stop = first + offset.size
        cdef np.npy_intp length = max(stop, self.entries.size * 3 // 2)
        require(0 <= first < stop and first not in self.ranges)
        for i in range(offset.size):
            require(offset.at[i] <= mapping.size - self.chunk_bytes - CHECKSUM_BYTES)
            require(offset.at[i] < 0 or first + i >= self.entries.size or not self.entries.at[first + i])
        if stop > self.entries.size:
            larger = view(np.PyArray_ZEROS(1, &length, np.NPY_INT64, 0))
            memcpy(larger.at, self.entries.at, self.entries.size * sizeof(int64_t))
            self.entries = larger
        self.ranges[first] = stop, mapping
        self.file_bytes += mapping.size * mapping.is_file
        self.shared_bytes += mapping.size * mapping.is_shared
        for i in range(offset.size):
            if offset.at[i] >= 0:
                self.entries.at[first + i] = (
                    <uint64_t><uintptr_t>(mapping.start + offset.at[i]) << FLAG_BITS
                    | WAS_USED | IS_IN_FILE * mapping.is_file
                )
                self.chunk_count += 1

    def remove(self, int64_t first, int64_t stop):
        for start in [start for start in self.ranges if first <= start < stop]:
            self.unmap(start)

    def remove_files(self):
        for start in [start for start in self.ranges if self.ranges[start][1].is_file]:
            self.unmap(start)

    cdef unmap(self, int64_t first):
        cdef int64_t chunk, stop
        cdef Mapping mapping
        stop, mapping = self.ranges.pop(first)
        for chunk in range(first, stop):
            if not outside(rows_at(self.entries.at[chunk]) - mapping.start, mapping.size):
                self.entries.at[chunk] = 0
                self.chunk_count -= 1
        self.file_bytes -= mapping.size * mapping.is_file
        self.shared_bytes -= mapping.size * mapping.is_shared

    cdef inline char* place_for(self, int64_t chunk) noexcept nogil:
        """Where `put` writes the chunk, or NULL."""
        if outside(chunk, self.entries.size) or self.entries.at[chunk] & IS_IN_FILE:
            return NULL
        return rows_at(self.entries.at[chunk])

    def without_place(self, chunks):
        cdef Ints chunk = ints(chunks), indexes = empty(chunk.size)
        cdef int64_t i, count = 0
        for i in range(chunk.size):
            indexes.at[count] = i
            count += self.place_for(chunk.at[i]) == NULL
        return indexes.array[:count]

    def put(self, chunks, np.ndarray source not None, rows):
        cdef Ints chunk = ints(chunks), row = ints(rows, chunk)
        cdef Rows decoded = rows_of(source, source)
        cdef int64_t i
        cdef int64_t* entries = self.entries.at
        cdef char* place
        cdef char* content
        cdef uint32_t checksum
        require(decoded.width == self.chunk_bytes)
        require_inside(row, decoded.count)
        with nogil:
            for i in range(chunk.size):
                place, content = self.place_for(chunk.at[i]), decoded.start + row.at[i] * decoded.width
                if place:
                    checksum = <uint32_t>xxh64(<unsigned char*>content, decoded.width)
                    memcpy(place, content, decoded.width)
                    memcpy(place + decoded.width, &checksum, CHECKSUM_BYTES)
                    entries[chunk.at[i]] |= IS_CHECKED

    def used_shares(self):
        cdef int64_t first, stop, chunk, used
        cdef Mapping mapping
        shares = {}
        for first, (stop, mapping) in self.ranges.items():
            if mapping.is_shared:
                used = 0
                for chunk in range(first, stop):
                    used += (self.entries.at[chunk] & WAS_USED) != 0
                shares[first] = <double>used / (stop - first)
        return shares

    def forget_uses(self):
        cdef int64_t chunk
        for chunk in range(self.entries.size):
            if self.entries.at[chunk]:
                self.entries.at[chunk] &= ~WAS_USED
