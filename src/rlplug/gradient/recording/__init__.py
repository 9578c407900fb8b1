"""Derives fast functions from plain PyTorch. Recording changes speed and rounding, never the result.

A function runs once while its tensor operations are noted. Python's part in it (TensorDicts, modules,
distributions, autograd) is thereby gone, and so is any work whose result is never used.
"""
