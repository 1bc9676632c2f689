"""Users' functions as machine code.

This is the only part of the compiler that uses Numba's internals, and it is imported only when a job is worth
compiling. `allowed` lists what may be compiled, and is the place to add a construct.
"""
