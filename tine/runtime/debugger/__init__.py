"""Holds a replay at a step, a failure or a breakpoint, for a person or a program to look at."""
