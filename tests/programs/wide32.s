# A 32-bit program that runs 256-bit code until it is killed. Read as 64-bit code, `inc ebx`
# is a prefix that makes the vector instruction invalid.
.intel_syntax noprefix
.globl _start
.type _start, @function
_start:
1:  inc ebx
    vpmulld ymm0, ymm0, ymm0
    jmp 1b
.size _start, . - _start
