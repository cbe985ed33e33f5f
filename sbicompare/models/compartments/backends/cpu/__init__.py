"""The CPU back end. It advances a pool of 256 lanes in lockstep, in loops that LLVM vectorises."""
