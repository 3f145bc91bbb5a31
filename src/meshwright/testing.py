"""Helpers for the tests of programs that use many devices."""

from meshwright.distributed.remote import on_processes, run_on_processes

__all__ = ["on_processes", "run_on_processes"]
