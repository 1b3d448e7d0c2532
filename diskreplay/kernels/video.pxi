# The compiled kernels of `video.py`, which documents them.

cdef extern from *:
    """
    #include <stdint.h>

    #define PAIRS_AT_ONCE 256

    static inline __attribute__((always_inline)) uint8_t level(int16_t sum) {
        int16_t whole = sum >> 5;
        whole = whole < 0 ? 0 : whole;
        return whole > 255 ? 255 : whole;
    }

    /* Two lines of pixels share one line of colour. The compiler vectorizes both loops. */
    static inline __attribute__((always_inline)) void convert_lines(
        const uint8_t* restrict luma, int64_t stride, const uint8_t* restrict blue,
        const uint8_t* restrict red, int64_t pairs, uint8_t* restrict out
    ) {
        int16_t r[2 * PAIRS_AT_ONCE], g[2 * PAIRS_AT_ONCE], b[2 * PAIRS_AT_ONCE];
        for (int64_t start = 0; start < pairs; start += PAIRS_AT_ONCE) {
            int64_t count = pairs - start < PAIRS_AT_ONCE ? pairs - start : PAIRS_AT_ONCE;
            for (int64_t i = 0; i < count; i++) {
                int16_t u = blue[start + i] - 128, v = red[start + i] - 128;
                r[2 * i] = r[2 * i + 1] = (13075 * v - 148272) >> 8;
                g[2 * i] = g[2 * i + 1] = (-3209 * u - 6660 * v - 148272) >> 8;
                b[2 * i] = b[2 * i + 1] = (16525 * u - 148272) >> 8;
            }
            for (int64_t line = 0; line < 2; line++) {
                const uint8_t* restrict source = luma + line * stride + 2 * start;
                uint8_t* restrict target = out + 6 * (line * pairs + start);
                for (int64_t i = 0; i < 2 * count; i++) {
                    /* As source[i] * 9539 >> 8, but within 16 bits. */
                    int16_t light = source[i] * 37 + ((uint16_t)(source[i] * 67) >> 8);
                    target[3 * i] = level(light + r[i]);
                    target[3 * i + 1] = level(light + g[i]);
                    target[3 * i + 2] = level(light + b[i]);
                }
            }
        }
    }

    #if defined(__x86_64__)
    /* The instructions that every x86 processor has cannot interleave three channels. */
    __attribute__((target("avx2"))) static void convert_lines_avx2(
        const uint8_t* luma, int64_t stride, const uint8_t* blue, const uint8_t* red,
        int64_t pairs, uint8_t* out
    ) {
        convert_lines(luma, stride, blue, red, pairs, out);
    }
    #define lines_to_rgb(...) (__builtin_cpu_supports("avx2") \\
        ? convert_lines_avx2(__VA_ARGS__) : convert_lines(__VA_ARGS__))
    #else
    #define lines_to_rgb convert_lines
    #endif
    """
    void lines_to_rgb(
        const uint8_t* luma, int64_t stride, const uint8_t* blue, const uint8_t* red,
        int64_t pairs, uint8_t* out
    ) noexcept nogil


cdef np.ndarray plane(object given, int64_t rows, int64_t columns):
    cdef np.ndarray array = converted(given, np.NPY_UINT8)
    if array.ndim != 2 or array.shape[0] < rows or array.shape[1] < columns:
        raise ValueError("a plane is smaller than the frame")
    return array


def yuv_to_rgb(luma, blue, red, int height, int width):
    if height < 0 or width < 0:
        raise ValueError("a plane is smaller than the frame")
    cdef int64_t row, rows = (<int64_t>height + 1) // 2, pairs = (<int64_t>width + 1) // 2
    cdef np.ndarray luma_ = plane(luma, 2 * rows, 2 * pairs)
    cdef np.ndarray blue_ = plane(blue, rows, pairs), red_ = plane(red, rows, pairs)
    cdef np.npy_intp[3] shape = [2 * rows, 2 * pairs, 3]
    cdef np.ndarray frame = np.PyArray_EMPTY(3, shape, np.NPY_UINT8, 0)
    cdef uint8_t* y = <uint8_t*>np.PyArray_DATA(luma_)
    cdef uint8_t* u = <uint8_t*>np.PyArray_DATA(blue_)
    cdef uint8_t* v = <uint8_t*>np.PyArray_DATA(red_)
    cdef uint8_t* out = <uint8_t*>np.PyArray_DATA(frame)
    cdef int64_t y_stride = luma_.shape[1], u_stride = blue_.shape[1], v_stride = red_.shape[1]
    with nogil:
        for row in range(rows):
            lines_to_rgb(y, y_stride, u, v, pairs, out)
            y, u, v, out = y + 2 * y_stride, u + u_stride, v + v_stride, out + 12 * pairs
    return frame[:height, :width]
