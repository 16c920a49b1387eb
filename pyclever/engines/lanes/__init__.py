"""Networks lowered to the C++ core, which runs sixteen points to a vector."""
