/* Labels for perfql, in C and C++, with gcc or clang. SPDX-License-Identifier: MIT OR Apache-2.0
 *
 *     PERF_LABEL(hot_begin);
 *     ...
 *     PERF_LABEL(hot_end);
 *
 * marks the region `a.out:hot_begin..hot_end`. A label emits no instruction, only an entry in the section .perf.label:
 * its 8-byte address, its name and a NUL. Memory accesses stay on their side of it, but the compiler may still move
 * arithmetic in registers across. PERF_KEEP(x) after the first label and before the second holds that in place.
 */
#ifndef PERF_LABEL_H
#define PERF_LABEL_H

/* "R" keeps the entry through --gc-sections. "?" drops it with a duplicate of an inline function. */
#define PERF_LABEL(name)                                                    \
    __asm__ __volatile__("901:\n"                                           \
                         ".pushsection .perf.label, \"awR?\", %%progbits\n" \
                         ".quad 901b\n"                                     \
                         ".asciz \"" #name "\"\n"                           \
                         ".popsection"                                      \
                         :                                                  \
                         :                                                  \
                         : "memory")

/* Makes the compiler have an integer or pointer variable in a register here, and forget what it knew about it. */
#define PERF_KEEP(variable) __asm__ __volatile__("" : "+r"(variable))

#endif
