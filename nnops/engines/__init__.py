"""The engines, each of which turns a program into a function of arrays."""

from nnops.engines.base import Executable
from nnops.engines.choosing import choose_engine, compile_program

__all__ = ["Executable", "choose_engine", "compile_program"]
