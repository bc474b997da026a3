"""The kinds of adder: how a sum is accumulated."""
