"""Calls itself to a given depth, and prints the CPU time of the returns."""

import sys
import time


def down(depth):
    if not depth:
        clock = time.thread_time  # @top
        return clock()
    return down(depth - 1)


sys.setrecursionlimit(int(sys.argv[1]) + 1000)
began = down(int(sys.argv[1]))
print("took", time.thread_time() - began)
