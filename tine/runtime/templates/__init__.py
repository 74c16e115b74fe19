"""Running a program once up to where its executions part, and starting each of them from a copy of that process.

The process that is held is a template. The launcher's side is in `pool`, `alike` and `template`. The program's side is
in `holding`, `tripwires`, `process` and `stand_in`.
"""
