# cython: language_level=3
"""Sees a fatal signal while Python cannot run its handler. `watchdog.py` is its only user."""

cdef extern from *:
    """
    #include <errno.h>
    #include <pthread.h>
    #include <signal.h>
    #include <stdint.h>
    #include <unistd.h>

    static void (*python_handler)(int);
    static volatile pid_t relaying_process;
    static volatile int relay_descriptor;
    static volatile sig_atomic_t seconds_left;

    static void die_of(int number) {
        signal(number, SIG_DFL);
        kill(getpid(), number);
    }

    static void on_signal(int number) {
        /* A child that has only just been forked. Python would forget the signal. */
        if (getpid() != relaying_process) { die_of(number); return; }
        int saved_errno = errno;
        char byte = (char)number;
        if (write(relay_descriptor, &byte, 1)) {}
        errno = saved_errno;
        python_handler(number);
    }

    static void start_relaying(int number, int descriptor, int seconds) {
        struct sigaction action;
        sigaction(number, NULL, &action);
        relaying_process = getpid();
        relay_descriptor = descriptor;
        if (seconds_left < seconds) seconds_left = seconds;
        if (!python_handler) python_handler = action.sa_handler;
        /* It is ours already, or other C code has taken the signal. */
        if (action.sa_handler != python_handler) return;
        action.sa_handler = on_signal;
        sigaction(number, &action, NULL);
    }

    static void *count_down(void *number) {
        while (seconds_left > 0) if (!sleep(1)) seconds_left -= 1;
        die_of((int)(intptr_t)number);
        return NULL;
    }

    static int wait_for_signal(int descriptor) {
        char number = 0;
        pthread_t thread;
        while (read(descriptor, &number, 1) < 0 && errno == EINTR) {}
        if (number) pthread_create(&thread, NULL, count_down, (void *)(intptr_t)number);
        return number;
    }
    """
    int seconds_left
    void die_of(int number)
    void start_relaying(int number, int descriptor, int seconds)
    int wait_for_signal(int descriptor) nogil


def relay(int number, int descriptor, int seconds):
    start_relaying(number, descriptor, seconds)


def wait(int descriptor):
    cdef int number
    with nogil:
        number = wait_for_signal(descriptor)
    return number


def set_seconds_left(int seconds):
    global seconds_left
    seconds_left = seconds


def die(int number):
    die_of(number)
