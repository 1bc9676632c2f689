"""Loops as kernels of a GPU.

A loop is compiled as it is for the CPU, with the user's functions and all their guards, as far as LLVM's portable code.
`kernel` makes that the work of one thread, and LLVM turns it into PTX, the assembly language of NVIDIA's cards.
"""
