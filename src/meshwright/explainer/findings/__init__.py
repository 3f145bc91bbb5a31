"""Judging what was found: which events deserve the user's attention, and what to do about each.

A warning is for a cost that the user can remove and that matters beside the rest of the program.
What healthy programs also do is at most a note.
"""
